"""Noticing that a SQLite ledger's files were deleted or replaced while it is open.

SQLite would go on committing to the old files, which are gone once the process ends.
"""

import os
import sqlite3
import time
from pathlib import Path

from receiver.db.sqlite_transaction import DAMAGE_CODES, error_code
from receiver.db.sqlite_upkeep import copy_compactly
from receiver.errors import LedgerUnavailable
from receiver.logs import log


class OpenFiles:
    """The files as they were when the ledger was opened."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._opened = {name: os.stat(name) for name in (str(path), f"{path}-wal", f"{path}-shm")}
        self._size = self._opened[str(path)].st_size
        self._is_overwritten = False
        self._is_rescued = False

    def missing(self) -> str | None:
        """The first of the files that is no longer under its name."""
        for name, opened in self._opened.items():
            try:
                if not os.path.samestat(os.stat(name), opened):
                    return name
            except OSError:
                return name
        self._is_rescued = False  # it may have been put back, and may go again
        return str(self._path) if self._is_overwritten else None

    def has_shrunk(self) -> bool:
        """Since the last call. Only VACUUM does that, or copying another file over this one."""
        before = self._size
        try:
            self._size = self._path.stat().st_size
        except OSError:
            return False
        return self._size < before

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
            copy_compactly(connection, copy)
            # The old log must not be applied to another file that now has the ledger's name.
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except (sqlite3.Error, OSError) as error:
            log.error("ledger.file_lost", path=str(self._path), reason=f"no copy is saved: {error}")
        else:
            log.error("ledger.file_lost", path=str(self._path), saved_as=str(copy))


def file_lost(name: str) -> LedgerUnavailable:
    return LedgerUnavailable(
        f"{name} was deleted or replaced while the ledger was open. Stop this process, put the "
        "ledger that you want in its place, and start it again"
    )
