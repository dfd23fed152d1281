"""The ledger in a SQLite file."""

import asyncio
import os
import secrets
import sqlite3
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Self, TypeVar

from receiver.db.database import LOCK_TIMEOUT, Database, Transaction, Work, missing_migrations
from receiver.db.file_lock import FileLock, FileRoles
from receiver.db.sqlite_connection import Connection, Session, error_code, split_script
from receiver.db.sqlite_wakeups import PipeWakeups
from receiver.errors import LedgerUnavailable, ReceiverError, SetupError

T = TypeVar("T")

_APPLICATION_ID = 0x41324152  # "A2AR"
_READERS = 3
_WRITER_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # without it, a sync on macOS stops at the drive's cache
    "foreign_keys = ON",
    "temp_store = MEMORY",
    "cache_size = -16000",
    "journal_size_limit = 33554432",
)


class Sqlite(Database):
    """Any number of processes may write, one at a time. One of them dispatches."""

    dialect = "sqlite"
    shared = False
    poll_interval = 0.25
    roles: FileRoles

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._resources = AsyncExitStack()
        self.roles = self._resources.enter_context(closing(FileRoles(Path(f"{path}-locks"))))
        self._wakeups = PipeWakeups(Path(f"{path}-locks"), Path(f"{path}-wal"), self.changes)
        self._idle_readers: list[Connection] = []
        self._readers = asyncio.Semaphore(_READERS)

    @classmethod
    async def open(cls, location: str, create: bool) -> Self:
        self = cls(Path(location).expanduser().resolve())
        try:
            await self._open(create)
        except BaseException as error:
            await self.close()
            if isinstance(error, OSError | sqlite3.Error):
                raise SetupError(f"cannot open the ledger {self.path}: {error}") from None
            raise
        return self

    async def _open(self, create: bool) -> None:
        # Look before anything is made or changed, since it may be somebody else's file.
        is_current = self.path.exists() and not await asyncio.to_thread(self._inspect)
        if not self.path.exists():
            if not create:
                raise SetupError(f"there is no ledger at {self.path}; name one with --ledger")
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write_lock, self._dispatch_lock = (
            self._resources.enter_context(closing(FileLock(Path(f"{self.path}-{name}.lock"))))
            for name in ("write", "dispatch")
        )
        self._writer = Connection(self.path, "rwc")
        await self._writer
        self._resources.push_async_callback(self._close_writer)
        if not is_current:
            await self._locked(self._migrate, patience=30)
        for pragma in _WRITER_PRAGMAS:
            await self._writer.execute_fetchall(f"PRAGMA {pragma}")
        ((journal_mode,),) = await self._writer.execute_fetchall("PRAGMA journal_mode")
        if journal_mode != "wal":
            await self._locked(_use_wal)  # a restored backup

    def _inspect(self) -> tuple[str, ...]:
        uri = f"{self.path.as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True, timeout=30)) as connection:
            return self._missing_migrations(connection)[1]

    def _missing_migrations(self, connection: sqlite3.Connection) -> tuple[int, tuple[str, ...]]:
        foreign = SetupError(f"{self.path} is not an a2a-receiver ledger; name another file")
        try:
            application, version, tables = connection.execute(
                "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()
        except sqlite3.DatabaseError as error:
            if error_code(error) == sqlite3.SQLITE_NOTADB:
                raise foreign from None
            raise
        if application != _APPLICATION_ID and (application or version or tables):
            raise foreign
        return version, missing_migrations(version, "sqlite", str(self.path))

    def _migrate(self, session: Session) -> None:
        connection = session.connection

        async def work(_: Transaction) -> None:
            version, scripts = self._missing_migrations(connection)
            for script in scripts:
                for sql in split_script(script):
                    connection.execute(sql)
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {version + len(scripts)}")

        _use_wal(session)
        session.transact(work, "BEGIN IMMEDIATE")

    async def _locked(self, function: Callable[[Session], T], patience: float = LOCK_TIMEOUT) -> T:
        """Call `function` while no other connection writes or checkpoints.

        SQLite's own lock does not cover checkpoints, and before 3.51.3 a commit during another
        connection's checkpoint can corrupt the file.
        """

        def locked(session: Session) -> T:
            if not self._write_lock.acquire(patience):
                raise LedgerUnavailable("another process holds the ledger's write lock")
            try:
                return function(session)
            finally:
                self._write_lock.release()

        self._require_open()
        return await self._writer.call(locked)

    async def write(self, work: Work[T]) -> T:
        loop = asyncio.get_running_loop()

        def commit(session: Session) -> T:
            result = session.transact(work, "BEGIN IMMEDIATE", self.owner)
            # Started from this thread, because the caller may have been cancelled meanwhile.
            if session.announced_to_others:
                topics = session.announced, session.announced_to_others
                loop.call_soon_threadsafe(self._announce, *topics)
            return result

        return await self._locked(commit)

    def _announce(self, here: set[str], to_others: set[str]) -> None:
        self._wakeups.send(to_others)
        self.changes.deliver(here)

    async def _listen(self) -> None:
        await self._wakeups.listen()

    async def read(self, work: Work[T]) -> T:
        async with self._readers:
            self._require_open()
            reader = self._idle_readers.pop() if self._idle_readers else await self._new_reader()
            try:
                return await reader.call(
                    lambda session: session.transact(work, "BEGIN", self.owner)
                )
            finally:
                self._idle_readers.append(reader)

    async def _new_reader(self) -> Connection:
        reader = Connection(self.path, "ro")  # which never checkpoints, not even on closing
        self._resources.push_async_callback(reader.close)
        try:
            await reader
        except sqlite3.Error as error:
            raise LedgerUnavailable(f"SQLite: {error}") from error
        return reader

    async def register_owner(self) -> int:
        while self.owner is None:
            owner = secrets.randbits(31)
            if await self.roles.hold(_owner_role(owner)):
                self.owner = owner
                self._resources.callback(self.roles.remove, _owner_role(owner))
        return self.owner

    async def live_owners(self, owners: Collection[int]) -> set[int]:
        alive = {owner for owner in owners if self.roles.is_held(_owner_role(owner))}
        for dead in set(owners) - alive:
            self.roles.remove(_owner_role(dead))
        return alive

    async def lead(self) -> int | None:
        if self.owner is None and self._dispatch_lock.acquire():
            self.owner = secrets.randbits(31)
        return self.owner

    async def apply_schema(self, script: str) -> None:
        def apply(session: Session) -> None:
            async def work(_: Transaction) -> None:
                for sql in split_script(script):
                    with session.guard(sql):
                        session.connection.execute(sql).fetchall()

            session.transact(work, "BEGIN IMMEDIATE")

        await self._locked(apply, patience=30)

    async def backup(self, path: Path) -> None:
        if path.exists():
            raise SetupError(f"{path} exists; a backup overwrites nothing")
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")

        def copy(session: Session) -> None:
            with closing(sqlite3.connect(partial)) as target:
                session.connection.backup(target)  # in one step, so of one moment
                target.execute("PRAGMA journal_mode = DELETE")
            os.replace(partial, path)

        reader = await self._new_reader()
        try:
            await reader.call(copy)
        except (sqlite3.Error, OSError) as error:
            raise ReceiverError(f"cannot write the backup {path}: {error}") from None
        finally:
            await reader.close()
            partial.unlink(missing_ok=True)

    async def _close_writer(self) -> None:
        # The last connection checkpoints as it closes. If the lock stays taken, this is not
        # the last one. Closing the lock's file frees it.
        await self._writer.call(lambda _: self._write_lock.acquire(LOCK_TIMEOUT))
        await self._writer.close()

    async def close(self) -> None:
        self._closed = True
        async with self._resources:
            await self.changes.close()
            for _ in range(_READERS):  # wait for the reads under way
                await self._resources.enter_async_context(self._readers)
        self.owner = None


def _owner_role(owner: int) -> str:
    return f"dispatcher-{owner}"


def _use_wal(session: Session) -> None:
    if session.connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
        raise sqlite3.OperationalError("its file system does not support SQLite's WAL mode")
