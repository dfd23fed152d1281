"""The ledger in a PostgreSQL schema."""

import asyncio
import secrets
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import asyncpg

from receiver.db.database import (
    LOCK_TIMEOUT,
    SCHEMA,
    Database,
    Transaction,
    Work,
    missing_migrations,
)
from receiver.db.postgres_session import (
    LEDGER_PLANS,
    OWNERS,
    ROLES,
    USERS_PLANS,
    Connection,
    Session,
    is_outage,
    is_passing,
    is_statements_fault,
)
from receiver.db.postgres_wakeups import listen_on, notify_statement
from receiver.errors import LedgerUnavailable, SetupError, StatementFailed
from receiver.forks import keep_from_children

T = TypeVar("T")

_READERS = 4
_MIGRATOR = 1
_SILENCE = 10  # seconds without an answer, after which a connection counts as lost
_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_POOLED = (asyncpg.DuplicatePreparedStatementError, asyncpg.InvalidSQLStatementNameError)
# Our schema goes last in the search path, so a user's unqualified tables stay where they were.
# The keepalives let the server free the locks of a replica whose machine has vanished.
_SESSION = f"""
    SELECT set_config('search_path',
        concat_ws(', ', nullif(nullif(current_setting('search_path'), ''), '""'), '{SCHEMA}'),
        false);
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout';
    SET lock_timeout = '{LOCK_TIMEOUT:g}s';
    SET idle_in_transaction_session_timeout = '{_SILENCE}s';
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    {LEDGER_PLANS}
"""
_UNHURRIED = (
    f"{USERS_PLANS} SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock({ROLES}, {_MIGRATOR})"
)


class Postgres(Database):
    """Every replica writes and dispatches.

    The connection that writes also holds the locks that show a replica to be alive. So a replica
    that others take for dead cannot commit under its old name.
    """

    dialect = "postgresql"
    shared = True
    poll_interval = 1.0

    def __init__(self, url: str) -> None:
        super().__init__()
        self.roles = self
        self._url = url
        self._writer: Connection | None = None
        self._writing = asyncio.Lock()
        self._held_roles: set[str] = set()
        self._idle_readers: list[Connection] = []
        self._readers = asyncio.Semaphore(_READERS)

    @classmethod
    async def open(cls, url: str, create: bool) -> Self:
        self = cls(url)
        try:
            await self._migrate(create)
        except BaseException as error:
            await self.close()
            if isinstance(error, (LedgerUnavailable, *_ERRORS)):
                raise SetupError(f"cannot open the ledger: {error}") from None
            raise
        return self

    async def _migrate(self, create: bool) -> None:
        connection = await self._connected_writer()
        if (encoding := await connection.fetchval("SHOW server_encoding")) != "UTF8":
            raise SetupError(
                f"the database's encoding is {encoding}, which cannot hold every update. "
                "Create one with ENCODING 'UTF8'"
            )

        async def missing() -> tuple[int, tuple[str, ...]]:
            ((tables, versioned),) = await Session(connection).run("schema_tables", schema=SCHEMA)
            if tables and not versioned:
                raise SetupError(f"the schema {SCHEMA} is not an a2a-receiver ledger")
            if not (tables or create):
                raise SetupError("there is no ledger in that database; name one with --ledger")
            query = f"SELECT version FROM {SCHEMA}.ledger_version"
            version = await connection.fetchval(query) if tables else 0
            return version, missing_migrations(version, "postgresql", "the ledger")

        async def work(_: Transaction) -> None:
            await connection.execute(_UNHURRIED, timeout=3600)
            version, scripts = await missing()  # another replica may have been first
            if not await connection.fetchval("SELECT to_regnamespace($1) IS NOT NULL", SCHEMA):
                await connection.execute(f"CREATE SCHEMA {SCHEMA}")
            await connection.execute(
                f"""SET LOCAL search_path = {SCHEMA};
                {"".join(scripts)};
                CREATE TABLE IF NOT EXISTS ledger_version (version BIGINT NOT NULL);
                DELETE FROM ledger_version;
                INSERT INTO ledger_version VALUES ({version + len(scripts)})""",
                timeout=3600,
            )

        if (await missing())[1]:
            await self._write(work)

    async def _connect(self) -> Connection:
        self._require_open()
        try:
            connection = await asyncpg.connect(
                self._url,
                timeout=LOCK_TIMEOUT * 2,
                command_timeout=_SILENCE,
                server_settings={"application_name": "a2a-receiver"},
            )
        except ValueError:  # its text may quote the password
            raise SetupError("the ledger's PostgreSQL URL is malformed") from None
        except _ERRORS as error:
            raise LedgerUnavailable(f"PostgreSQL: {str(error) or 'no answer'}") from None
        try:
            with _translated(connection):
                await connection.execute(_SESSION)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _connected_writer(self) -> Connection:
        if self._writer is None or self._writer.is_closed():
            self._lost(self._writer)
            self._writer = await self._connect()
            self._writer.add_termination_listener(self._lost)
            transport = self._writer._transport  # type: ignore[attr-defined]
            keep_from_children(transport.get_extra_info("socket").fileno())
        return self._writer

    def _lost(self, connection: object) -> None:
        if connection is self._writer:
            self.owner, self._held_roles = None, set()
            self._changed()
            self.changes.deliver_all()

    def _changed(self) -> None:
        if self.on_change:
            self.on_change()

    async def write(self, work: Work[T]) -> T:
        # anyio cancels a ROLLBACK too, which would cost the connection and interrupt every run.
        return await asyncio.shield(self._write(work))

    async def _write(self, work: Work[T]) -> T:
        try:
            async with asyncio.timeout(LOCK_TIMEOUT * 2):
                await self._writing.acquire()
        except TimeoutError:
            raise LedgerUnavailable("PostgreSQL: an earlier transaction has not ended") from None
        try:
            connection = await self._connected_writer()
            session = Session(connection)
            result = await _transact(session, work, "BEGIN ISOLATION LEVEL READ COMMITTED")
        finally:
            self._writing.release()
        self.changes.deliver(session.announced)
        return result

    async def _listen(self) -> None:
        listening: Connection | None = None
        while True:
            with suppress(LedgerUnavailable):
                # Shielded, since a cancelled statement would cost the connection.
                listening = await asyncio.shield(self._keep_listening(listening))
            await asyncio.sleep(1)

    async def _keep_listening(self, listening: Connection | None) -> Connection:
        async with self._writing:
            connection = await self._connected_writer()
            with _translated(connection):
                if connection is not listening:
                    await listen_on(connection, self.changes)
                else:
                    await connection.execute("SELECT 1")  # notices a server that has vanished
            return connection

    async def read(self, work: Work[T]) -> T:
        async with self._readers:
            self._idle_readers = [each for each in self._idle_readers if not each.is_closed()]
            reader = self._idle_readers.pop() if self._idle_readers else await self._connect()
            try:
                begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
                return await _transact(Session(reader), work, begin)
            finally:
                self._idle_readers.append(reader)
                if self._closed:
                    reader.terminate()

    async def register_owner(self) -> int:
        while (owner := await self.lead()) is None:
            pass  # another replica has drawn the same number
        return owner

    async def live_owners(self, owners: Collection[int]) -> set[int]:
        return set(owners).intersection(await self.values("live_owners", owners=OWNERS))

    async def lead(self) -> int | None:
        if self.owner is None:
            async with self._writing:
                connection = await self._connected_writer()
                own_pid = connection.get_server_pid()

                def notified(_: object, pid: int, *__: object) -> None:
                    if pid != own_pid:
                        self._changed()

                owner = secrets.randbits(31)
                with _translated(connection):
                    await connection.add_listener(SCHEMA, notified)
                    if await _hold(connection, OWNERS, owner):
                        self.owner = owner
        return self.owner

    async def hold(self, name: str) -> bool:
        if name not in self._held_roles:
            async with self._writing:
                connection = await self._connected_writer()
                with _translated(connection):
                    # Checked again, since PostgreSQL counts how often a session takes a lock.
                    if name in self._held_roles or await _hold(connection, ROLES, _role(name)):
                        self._held_roles.add(name)
        return name in self._held_roles

    async def release(self, name: str) -> None:
        async with self._writing:
            if name in self._held_roles and self._writer:
                self._held_roles.remove(name)
                with suppress(LedgerUnavailable), _translated(self._writer):
                    unlock = "SELECT pg_advisory_unlock($1, $2)"
                    await self._writer.execute(unlock, ROLES, _role(name))

    async def apply_schema(self, script: str) -> None:
        # On a connection of its own, where nothing that the script sets can last.
        connection = await self._connect()

        async def work(_: Transaction) -> None:
            await connection.execute(_UNHURRIED, timeout=3600)
            try:
                await connection.execute(script, timeout=3600)
            except asyncpg.PostgresError as error:
                raise StatementFailed(str(error)) from None

        try:
            await _transact(Session(connection), work, "BEGIN")
        finally:
            await _close(connection)

    async def backup(self, path: Path) -> None:
        raise SetupError(
            f"back up a PostgreSQL ledger with: pg_dump --schema={SCHEMA} --format=custom "
            f"--file={path} URL (leave out --schema to include the tables of write_on_success)"
        )

    async def close(self) -> None:
        self.on_change, self._closed = None, True
        await self.changes.close()
        async with self._writing:  # after the writes whose callers were cancelled
            for connection in (*self._idle_readers, self._writer):
                if connection is not None:
                    await _close(connection)
        self.owner = None


def _role(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


async def _hold(connection: Connection, kind: int, number: int) -> bool:
    return bool(await connection.fetchval("SELECT pg_try_advisory_lock($1, $2)", kind, number))


async def _close(connection: Connection) -> None:
    with suppress(*_ERRORS):
        await connection.close(timeout=LOCK_TIMEOUT)
    connection.terminate()


async def _transact(session: Session, work: Work[T], begin: str) -> T:
    connection = session.connection
    with _translated(connection):
        try:
            await connection.execute(begin)
            result = await work(session)
        except BaseException as error:
            if not is_outage(error):
                await _roll_back(connection)
            raise
        try:
            await connection.execute(notify_statement(session.announced_to_others) + "COMMIT")
        except asyncio.CancelledError:
            await _roll_back(connection)
            raise
        except asyncpg.PostgresError as error:
            if session.has_users_work and is_statements_fault(error, connection):
                raise StatementFailed(f"the commit failed: {error}") from None
            raise
        return result


async def _roll_back(connection: Connection) -> None:
    try:
        await connection.execute("ROLLBACK")
    except BaseException:
        connection.terminate()
        raise


@contextmanager
def _translated(connection: Connection) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        if is_outage(error) or connection.is_closed():
            connection.terminate()  # whether it committed is unknown, so give up its locks
        elif isinstance(error, _POOLED):
            raise LedgerUnavailable(
                f"PostgreSQL: {error}; a pooler must be in session mode"
            ) from error
        elif not is_passing(error):
            raise
        raise LedgerUnavailable(f"PostgreSQL: {str(error) or 'no answer'}") from error
