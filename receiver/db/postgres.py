"""The ledger in a PostgreSQL schema."""

import asyncio
import secrets
import zlib
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Self, TypeVar

from receiver.db import postgres_schema
from receiver.db.changes import decode_topics
from receiver.db.database import LOCK_TIMEOUT, Database, Schema, Transaction, Work
from receiver.db.postgres_server import PostgresServer, WrongConnectionSetting, close_connection
from receiver.db.postgres_transaction import (
    DRIVER_ERRORS,
    LISTENERS,
    NO_HURRY,
    OWNERS,
    ROLES,
    PostgresConnection,
    PostgresTransaction,
    transact,
    translating_errors,
)
from receiver.errors import LedgerUnavailable, SetupError

T = TypeVar("T")

_READERS = 4
_PING_INTERVAL = 1.0


class Postgres(Database):
    """Every replica writes and dispatches.

    The connection that writes also holds the locks that show a replica to be alive. So a replica
    that others take for dead cannot commit under its old name.
    """

    dialect = "postgresql"
    shared = True

    def __init__(self, url: str, schema: Schema) -> None:
        super().__init__(schema)
        self._owners = schema.application_id + OWNERS
        self._roles = schema.application_id + ROLES
        self.roles = self
        self._server = PostgresServer(url, schema.name, postgres_schema.program_name(schema))
        self._writer: PostgresConnection | None = None
        self._writing = asyncio.Lock()
        self._has_written_on: PostgresConnection | None = None
        self._listening_on: PostgresConnection | None = None
        self._held_roles: set[str] = set()
        self._idle_readers: list[PostgresConnection] = []
        self._readers = asyncio.Semaphore(_READERS)

    @classmethod
    async def open(cls, url: str, schema: Schema, create: bool, upgrade: bool) -> Self:
        self = cls(url, schema)
        try:
            connection = await self._server.connect()
            self._use_for_writing(connection)
            with translating_errors(connection):
                await postgres_schema.migrate(connection, schema, create=create, upgrade=upgrade)
        except BaseException as error:
            await self.close()
            if isinstance(error, (WrongConnectionSetting, *DRIVER_ERRORS)):
                raise SetupError(f"cannot open the ledger: {error}") from None
            if isinstance(error, LedgerUnavailable):
                raise type(error)(f"cannot open the ledger: {error}") from None
            raise
        return self

    async def write(self, work: Work[T]) -> T:
        async def commit() -> T:
            async with self._writer_connection() as connection:
                # For each new connection, since the ledger may be restored during an outage.
                if connection is not self._has_written_on:
                    unhurried = PostgresTransaction(connection, self.schema, NO_HURRY)
                    await transact(unhurried, self._settle_restore)
                    self._has_written_on = connection
                tx = PostgresTransaction(connection, self.schema)
                result = await transact(tx, work)
            self.changes.deliver(tx.announced)
            return result

        # anyio cancels a ROLLBACK too, which would cost the connection and interrupt every run.
        return await asyncio.shield(commit())

    async def read(self, work: Work[T]) -> T:
        async with self._readers:
            self._idle_readers = [each for each in self._idle_readers if not each.is_closed()]
            reader = self._idle_readers.pop() if self._idle_readers else await self._connect()
            try:
                with self._server.watching(reader):
                    begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
                    return await transact(PostgresTransaction(reader, self.schema), work, begin)
            finally:
                self._idle_readers.append(reader)
                if self._closed or reader.is_closed():
                    self._drop_idle_readers()

    async def register_owner(self) -> int:
        while self.owner is None:
            async with self._writer_connection() as connection:
                owner = secrets.randbits(31)
                if self.owner is None and await _try_lock(connection, self._owners, owner):
                    self.owner = owner
        return self.owner

    async def live_owners(self, owners: Collection[int]) -> set[int]:
        return set(owners).intersection(await self.values("live_owners", owners=self._owners))

    async def hold(self, name: str) -> bool:
        if name not in self._held_roles:
            async with self._writer_connection() as connection:
                # Checked again, since PostgreSQL counts how often a session takes a lock.
                if name in self._held_roles or await _try_lock(
                    connection, self._roles, _role(name)
                ):
                    self._held_roles.add(name)
        return name in self._held_roles

    async def release(self, name: str) -> None:
        async with self._writing:
            if name in self._held_roles and self._writer:
                self._held_roles.remove(name)
                with suppress(LedgerUnavailable), translating_errors(self._writer):
                    unlock = "SELECT pg_advisory_unlock($1, $2)"
                    await self._writer.execute(unlock, self._roles, _role(name))

    async def apply_schema(self, script: str) -> None:
        # On a connection of its own, so that nothing that the script sets can last.
        async with self.separate_connection() as connection:
            await postgres_schema.apply_users_schema(connection, self.schema, script)

    async def find_damage(self) -> list[str]:
        async with self.separate_connection() as connection:
            return await postgres_schema.find_damage(connection, self.schema)

    async def remove_deleted_bytes(self) -> None:
        """Old row versions and the write-ahead log are the server's to remove."""

    async def is_copy(self, tx: Transaction) -> bool:
        return any(await tx.values("is_copy"))

    async def close(self) -> None:
        self._closed = True
        await self.changes.close()
        async with self._writing:  # after the writes whose callers were cancelled
            await self._server.close()
            connections = [*self._idle_readers, *([self._writer] if self._writer else [])]
            self._writer, self._idle_readers = None, []
            await asyncio.gather(*map(close_connection, connections))
        self.owner = None

    @asynccontextmanager
    async def separate_connection(self) -> AsyncIterator[PostgresConnection]:
        """A connection for long work, which ends with the block."""
        self._require_open()
        connection = await self._server.connect()
        try:
            with translating_errors(connection):
                yield connection
        finally:
            await close_connection(connection)

    async def _listen(self) -> None:
        while True:
            # Shielded, since a cancelled statement would cost the connection.
            await asyncio.shield(self._keep_listening())
            await asyncio.sleep(_PING_INTERVAL)

    async def _keep_listening(self) -> None:
        with suppress(LedgerUnavailable):
            async with self._writer_connection() as connection:
                if connection is self._listening_on:
                    await connection.execute("SELECT 1")  # notices a server that has vanished
                else:
                    await self._listen_on(connection)

    async def _listen_on(self, connection: PostgresConnection) -> None:
        own_pid = connection.get_server_pid()

        def notified(_connection: object, pid: int, _channel: str, payload: object) -> None:
            if pid != own_pid:
                self.changes.deliver(decode_topics(str(payload)))

        await connection.add_listener(f"{self.schema.name}_changes", notified)
        # This waits for the commits that found no listener, so deliver_all comes after them.
        listeners = self.schema.application_id + LISTENERS
        await connection.execute(f"SELECT pg_advisory_lock_shared({listeners}, 0)")
        self._listening_on = connection
        self.changes.deliver_all()

    async def _connect(self) -> PostgresConnection:
        self._require_open()
        return await self._server.connect_quickly()

    @asynccontextmanager
    async def _writer_connection(self) -> AsyncIterator[PostgresConnection]:
        """The connection that writes, for one caller at a time."""
        # Before the lock too, so that callers do not wait for a missing server one after another.
        await self._connected_writer()
        try:
            async with asyncio.timeout(LOCK_TIMEOUT * 2):
                await self._writing.acquire()
        except TimeoutError:
            raise LedgerUnavailable("PostgreSQL: an earlier transaction has not ended") from None
        try:
            if self._writer is None or self._writer.is_closed():
                raise LedgerUnavailable("PostgreSQL: the connection was lost")
            with self._server.watching(self._writer), translating_errors(self._writer):
                yield self._writer
        finally:
            self._writing.release()

    async def _connected_writer(self) -> None:
        if self._writer and self._writer.is_closed():
            self._writer_lost(self._writer)
        if self._writer is None:
            connection = await self._connect()
            if self._writer is None and not self._closed:
                self._use_for_writing(connection)
            else:  # another caller was first
                await close_connection(connection)

    def _use_for_writing(self, connection: PostgresConnection) -> None:
        self._writer = connection
        connection.add_termination_listener(self._writer_lost)

    def _writer_lost(self, connection: object) -> None:
        if connection is self._writer:
            self._writer, self.owner, self._held_roles = None, None, set()
            self._drop_idle_readers()
            self.changes.deliver_all()

    def _drop_idle_readers(self) -> None:
        """They lead to a server that has gone, or that may have become a standby."""
        while self._idle_readers:
            self._idle_readers.pop().terminate()


def _role(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


async def _try_lock(connection: PostgresConnection, kind: int, number: int) -> bool:
    return bool(await connection.fetchval("SELECT pg_try_advisory_lock($1, $2)", kind, number))
