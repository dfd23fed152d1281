"""Work on a SQLite ledger's whole file: checking, copying and rewriting it. All of it blocks."""

import os
import secrets
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from receiver.db.file_lock import FileLock
from receiver.db.sqlite_transaction import DAMAGE_CODES, connect, error_code
from receiver.errors import LedgerDamaged, LedgerUnavailable, ReceiverError, SetupError

LONG_WAIT = 30.0  # seconds that rare, long work waits for the write lock and for readers


def find_damage(path: Path) -> list[str]:
    try:
        with closing(connect(path, "ro")) as connection:
            found = [text for (text,) in connection.execute("PRAGMA integrity_check(20)")]
    except sqlite3.Error as error:
        if error_code(error) not in DAMAGE_CODES:
            raise LedgerUnavailable(f"SQLite: {error}") from None
        return [str(error)]
    lines = "\n".join(found).splitlines()
    return [line for line in lines if line != "ok" and not line.startswith("***")]


def back_up(path: Path, target: Path) -> None:
    if target.exists():
        raise SetupError(f"{target} exists; a backup overwrites nothing")
    if problems := find_damage(path):
        raise LedgerDamaged(
            f"{path} is damaged, so no backup was written: {problems[0]}. See `receiver check`"
        )
    try:
        with closing(connect(path, "ro")) as connection:
            copy_compactly(connection, target)
    except (sqlite3.Error, OSError) as error:
        raise ReceiverError(f"cannot write the backup {target}: {error}") from None


def copy_compactly(connection: sqlite3.Connection, target: Path) -> None:
    """Copy one moment of the database, without its free pages. The copy appears when complete."""
    partial = target.absolute().with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            connection.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(partial)])
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def rewrite(path: Path, write_lock: Path) -> None:
    """Rewrite the file from its rows and empty its log, so that no deleted byte is left.

    It has a connection of its own, so that this process's writes fail meanwhile and do not hang.
    """
    try:
        with closing(FileLock(write_lock)) as lock, closing(connect(path, "rw")) as connection:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")
            with lock.holding(LONG_WAIT):
                connection.execute("VACUUM")
            connection.execute("PRAGMA busy_timeout = 250")
            deadline = time.monotonic() + LONG_WAIT
            while time.monotonic() < deadline:
                with lock.holding(LONG_WAIT):
                    is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                if not is_busy:
                    return
                time.sleep(0.25)
    except (sqlite3.Error, OSError) as error:
        raise LedgerUnavailable(f"SQLite: {error}") from None
    raise LedgerUnavailable("another program keeps a read of the ledger open")
