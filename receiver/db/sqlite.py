"""The ledger in a SQLite file."""

import asyncio
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import Self, TypeVar

from receiver.db import sqlite_upkeep
from receiver.db.database import LOCK_TIMEOUT, Database, Schema, Transaction, Work
from receiver.db.file_lock import FileLock, FileRoles
from receiver.db.sqlite_files import Mark, OpenFiles, file_lost
from receiver.db.sqlite_thread import SqliteThread
from receiver.db.sqlite_transaction import (
    DAMAGE_CODES,
    OUTAGE_CODES,
    SqliteTransaction,
    error_code,
    unavailable,
    use_wal,
)
from receiver.db.sqlite_wakeups import PipeWakeups
from receiver.errors import CommitUnknown, LedgerUnavailable, SetupError
from receiver.settings.file_errors import file_error

T = TypeVar("T")

_READERS = 3
_WRITER_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # without it, a sync on macOS stops at the drive's cache
    "foreign_keys = ON",
    "temp_store = MEMORY",
    "cache_size = -16000",
    "wal_autocheckpoint = 4000",  # pages. A page that many commits change is copied less often
    "journal_size_limit = 33554432",
)
_OWNER_ROLE = "dispatcher-"  # followed by the owner's number

# The open ledgers, each with the id of the process that opened it. A forked child inherits this.
_opened_by: dict["Sqlite", int] = {}


class Sqlite(Database):
    """Any number of processes on one machine may write, one at a time."""

    dialect = "sqlite"
    shared = False
    roles: FileRoles

    def __init__(self, path: Path, schema: Schema) -> None:
        super().__init__(schema)
        self.path = path
        self._write_lock_path = Path(f"{path}-write.lock")
        self._resources = AsyncExitStack()
        locks = Path(f"{path}-locks")
        self.roles = self._resources.enter_context(closing(FileRoles(locks)))
        self._wakeups = PipeWakeups(locks, Path(f"{path}-wal"), self.changes)
        self._idle_readers: list[SqliteThread] = []
        self._readers = asyncio.Semaphore(_READERS)
        self._mark = Mark(Path(f"{path}-mark"))
        self._has_written = False

    @classmethod
    async def open(cls, location: str, schema: Schema, create: bool, upgrade: bool) -> Self:
        self = cls(Path(location).expanduser().resolve(), schema)
        try:
            await self._open(create, upgrade)
        except BaseException as error:
            await self.close()
            message = f"cannot open the ledger {self.path}: {error}"
            if isinstance(error, OSError):
                raise file_error(error, message) from None
            if not isinstance(error, sqlite3.Error):
                raise
            if error_code(error) in OUTAGE_CODES | DAMAGE_CODES:
                raise unavailable(error, message) from None
            raise SetupError(message) from None
        return self

    async def _open(self, create: bool, upgrade: bool) -> None:
        # SQLite keeps a table of the locks that its process holds, and a child inherits the table
        # but not the locks.
        if any(
            db.path == self.path and pid != os.getpid() for db, pid in _opened_by.copy().items()
        ):
            raise SetupError(
                "this process was forked while its parent was using the ledger, and SQLite would "
                "then take no locks here. Start it with multiprocessing's method 'spawn'"
            )
        _opened_by[self] = os.getpid()
        self._resources.callback(_opened_by.pop, self)
        version = await asyncio.to_thread(sqlite_upkeep.read_format, self.path, self.schema)
        if not (version or create):
            raise SetupError(sqlite_upkeep.no_ledger_at(self.path))
        scripts = self.schema.missing(version, "sqlite", str(self.path), upgrade=upgrade)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write_lock = self._resources.enter_context(closing(FileLock(self._write_lock_path)))
        if scripts:
            await asyncio.to_thread(sqlite_upkeep.migrate, self.path, self.schema, self._write_lock)
        self._writer = SqliteThread(self.path, "rw")
        self._resources.push_async_callback(self._close_writer)
        await self._writer.call(self._configure)

    def _configure(self, tx: SqliteTransaction) -> None:
        for pragma in _WRITER_PRAGMAS:
            tx.connection.execute(f"PRAGMA {pragma}").fetchall()
        self._files = OpenFiles(self.path, tx.connection)

    async def write(self, work: Work[T]) -> T:
        def commit(tx: SqliteTransaction) -> T:
            if not self._has_written:
                self._prepare_to_write(tx)
            is_due = self.on_restore and self._mark.is_due()
            result = self._mark.transact(tx, work) if is_due else tx.transact(work)
            self._has_written = True
            # Started from this thread, because the caller may have been cancelled meanwhile.
            if tx.announced_to_others:
                topics = tx.announced, tx.announced_to_others
                self._writer.call_on_loop(lambda: self._announce(*topics))
            return result

        self._require_open()
        await self._require_files()
        result = await self._locked(commit)
        await self._require_files(CommitUnknown)  # a rescued copy may have it
        return result

    def _prepare_to_write(self, tx: SqliteTransaction) -> None:
        """Not at the opening, since looking at a backup must not change it."""
        try:
            if self.on_restore:
                tx.transact(self._settle_restore)
                tx.transact(self._mark.start, "BEGIN")
            use_wal(tx.connection)
            self._files = OpenFiles(self.path, tx.connection)
        except (sqlite3.OperationalError, OSError) as error:
            raise LedgerUnavailable(f"SQLite: {error}") from None

    async def is_copy(self, tx: Transaction) -> bool:
        return await self._mark.is_copy(tx)

    async def read(self, work: Work[T]) -> T:
        async with self._readers:
            self._require_open()
            reader = self._idle_readers.pop() if self._idle_readers else self._new_reader()
            try:
                return await reader.call(lambda tx: tx.transact(work, "BEGIN"))
            finally:
                self._idle_readers.append(reader)

    async def register_owner(self) -> int:
        while self.owner is None:
            owner = secrets.randbits(31)
            if await self.roles.hold(f"{_OWNER_ROLE}{owner}"):
                self.owner = owner
                self._resources.callback(self.roles.remove, f"{_OWNER_ROLE}{owner}")
        return self.owner

    async def live_owners(self, owners: Collection[int]) -> set[int]:
        alive = {owner for owner in owners if self.roles.is_held(f"{_OWNER_ROLE}{owner}")}
        for dead in set(owners) - alive:
            self.roles.remove(f"{_OWNER_ROLE}{dead}")
        return alive

    def has_owners(self) -> bool:
        """Whether any process runs handlers or sends on this ledger."""
        return any(self.roles.is_held(name) for name in self.roles.names(_OWNER_ROLE))

    async def apply_schema(self, script: str) -> None:
        def apply(tx: SqliteTransaction) -> None:
            tx.transact(lambda _: tx.run_users_script(script))

        await self._locked(apply, sqlite_upkeep.LONG_WAIT)

    async def find_damage(self) -> list[str]:
        await self._require_files()
        return await asyncio.to_thread(sqlite_upkeep.find_damage, self.path)

    async def remove_deleted_bytes(self) -> None:
        await self._require_files()
        await asyncio.to_thread(sqlite_upkeep.rewrite, self.path, self._write_lock_path)
        self._files.missing()
        self._files.has_shrunk()  # as it should have

    async def close(self) -> None:
        self._closed = True
        async with self._resources:
            await self.changes.close()
            for _ in range(_READERS):  # wait for the reads under way
                await self._resources.enter_async_context(self._readers)
        self.owner = None

    async def _locked(
        self, function: Callable[[SqliteTransaction], T], timeout: float = LOCK_TIMEOUT
    ) -> T:
        """Call `function` on the writer's thread, while no other connection writes or checkpoints.

        SQLite's own lock does not cover checkpoints, and before 3.51.3 a commit during another
        connection's checkpoint can corrupt the file.
        """
        deadline = time.monotonic() + timeout  # waiting behind this process's own writes counts

        def locked(tx: SqliteTransaction) -> T:
            with self._write_lock.holding(max(deadline - time.monotonic(), timeout / 8)):
                return function(tx)

        self._require_open()
        return await self._writer.call(locked)

    async def _require_files(self, failure: type[LedgerUnavailable] = LedgerUnavailable) -> None:
        """Raise if what is committed now would be gone after a restart."""
        missing = self._files.missing()
        if not missing and self._files.has_shrunk() and not self._closed:
            await self._writer.call(lambda tx: self._files.verify(tx.connection))
            missing = self._files.missing()
        if missing:
            if self._has_written:
                await self._locked(lambda tx: self._files.rescue(tx.connection))
            raise failure(file_lost(missing))

    def _new_reader(self) -> SqliteThread:
        if missing := self._files.missing():
            raise LedgerUnavailable(file_lost(missing))
        try:
            reader = SqliteThread(self.path, "ro")  # which never checkpoints, not even on closing
        except sqlite3.Error as error:
            raise LedgerUnavailable(f"SQLite: {error}") from error
        self._resources.push_async_callback(reader.close)
        return reader

    def _announce(self, here: set[str], to_others: set[str]) -> None:
        self._wakeups.send(to_others)
        self.changes.deliver(here)

    async def _listen(self) -> None:
        await self._wakeups.listen()

    async def _close_writer(self) -> None:
        # The last connection checkpoints as it closes. If the lock stays taken, this is not
        # the last one. Closing the lock's file frees it.
        def finish(tx: SqliteTransaction) -> None:
            is_locked = self._write_lock.acquire(LOCK_TIMEOUT)
            if self._has_written and self._files.missing():
                self._files.rescue(tx.connection)
            elif self._has_written and self.on_restore and is_locked:
                with suppress(LedgerUnavailable, OSError):
                    self._mark.close(tx)

        await self._writer.call(finish)
        await self._writer.close()
