"""Noticing that a SQLite ledger's files were replaced: while it was open, or by an older copy."""

import os
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from receiver.db.database import Transaction, Work
from receiver.db.sqlite_transaction import DAMAGE_CODES, SqliteTransaction, error_code
from receiver.db.sqlite_upkeep import copy_compactly
from receiver.logs import log

T = TypeVar("T")

_MARK_INTERVAL = 1.0  # seconds. Counting every commit would add a page to each.


class Mark:
    """The ledger's name and a count of its writes, kept in it and again in a small file beside it.

    The file is written after the commit, so a crash can leave it behind the ledger but not ahead.
    A ledger is a copy if its file is ahead, or is missing although the ledger has been written to.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._next_at = 0.0

    async def is_copy(self, tx: Transaction) -> bool:
        # The file first, since another process may advance both meanwhile.
        noted_name, noted_writes = self._read()
        ((name, writes, journal_mode),) = await tx.run("read_mark")
        if journal_mode != "wal":  # as `receiver backup` of every version leaves it
            return True
        return bool(writes < noted_writes if name == noted_name else writes > 0)

    async def start(self, tx: Transaction) -> None:
        """Make the file agree with the ledger, durably, before a write is counted."""
        ((name, writes, _),) = await tx.run("read_mark")
        if self._read() != (name, writes):
            self._write(name, writes, sync=True)

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_at

    def transact(self, tx: SqliteTransaction, work: Work[T]) -> T:
        """Commit `work`, and count it."""

        async def counted(_: object) -> tuple[T, tuple[str, int]]:
            ((name, writes),) = await tx.run("advance_mark")
            return await work(tx), (name, writes)

        result, mark = tx.transact(counted)
        self._next_at = time.monotonic() + _MARK_INTERVAL
        with suppress(OSError):
            self._write(*mark)
        return result

    def close(self, tx: SqliteTransaction) -> None:
        """Count the commits since the last one that was counted."""
        self._write(*tx.transact(lambda _: tx.run("advance_mark"))[0])

    def _read(self) -> tuple[str, int]:
        try:
            name, writes = self._path.read_text("ascii").split()
            return name, int(writes)
        except (OSError, ValueError):
            return "", 0

    def _write(self, name: str, writes: int, *, sync: bool = False) -> None:
        # In place and at one length, so that it is never found empty.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
            file.write(f"{name} {writes:020}\n".encode())
            if sync:
                os.fsync(file.fileno())


class OpenFiles:
    """The files as they were when the ledger was opened.

    SQLite would go on committing to deleted files, which are gone once the process ends.
    """

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA schema_version").fetchall()  # a read opens the log
        has_log = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        endings = ("", "-wal", "-shm") if has_log else ("",)
        self._path = path
        self._opened = {f"{path}{ending}": os.stat(f"{path}{ending}") for ending in endings}
        self._name = str(path)
        self._size = self._opened[self._name].st_size
        self._has_shrunk = False
        self._is_overwritten = False
        self._is_rescued = False

    def missing(self) -> str | None:
        """The first of the files that is no longer under its name."""
        for name, opened in self._opened.items():
            try:
                found = os.stat(name)
            except OSError:
                return name
            if found.st_ino != opened.st_ino or found.st_dev != opened.st_dev:
                return name
            if name == self._name:
                self._has_shrunk |= found.st_size < self._size
                self._size = found.st_size
        self._is_rescued = False  # it may have been put back, and may go again
        return self._name if self._is_overwritten else None

    def has_shrunk(self) -> bool:
        """Whether `missing` has seen that since the last call.

        Only VACUUM does it, or copying another file over this one.
        """
        has_shrunk, self._has_shrunk = self._has_shrunk, False
        return has_shrunk

    def verify(self, connection: sqlite3.Connection) -> None:
        """Count the file as replaced if it does not fit its write-ahead log any more."""
        connection.execute("PRAGMA shrink_memory")  # forgets the cached pages
        try:
            self._is_overwritten = connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
        except sqlite3.Error as error:
            self._is_overwritten = error_code(error) in DAMAGE_CODES
        if self._is_overwritten:
            log.error("ledger.file_lost", path=str(self._path), reason="it was overwritten")

    def rescue(self, connection: sqlite3.Connection) -> None:
        """Save what was answered, which may now exist only in this process's open files."""
        if self._is_rescued or self._is_overwritten:
            return
        self._is_rescued = True
        copy = Path(f"{self._path}.rescued-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        try:
            copy_compactly(connection, copy, self._opened[str(self._path)].st_mode)
            # The old log must not be applied to another file that now has the ledger's name.
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except (sqlite3.Error, OSError) as error:
            log.error("ledger.file_lost", path=str(self._path), reason=f"no copy is saved: {error}")
        else:
            log.error("ledger.file_lost", path=str(self._path), saved_as=str(copy))


def file_lost(name: str) -> str:
    return (
        f"{name} was deleted or replaced while the ledger was open. Stop this process, put the "
        "ledger that you want in its place, and start it again"
    )
