"""Work on a whole SQLite file: recognising, migrating, checking, copying and rewriting it.

Each function blocks, and has a connection of its own.
"""

import os
import secrets
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from receiver.db.database import LEDGER, Schema, older_version_is_running
from receiver.db.file_lock import FileLock
from receiver.db.sqlite_transaction import DAMAGE_CODES, connect, error_code, split_script, use_wal
from receiver.errors import LedgerDamaged, LedgerUnavailable, ReceiverError, SetupError

LONG_WAIT = 30.0  # seconds that rare, long work waits for the write lock and for readers
_OLDEST_SQLITE = (3, 35)  # which brought RETURNING


def read_format(path: Path, schema: Schema) -> int:
    """0 if there is no ledger yet. It only reads, since the file may be somebody else's."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise SetupError(
            f"this Python has SQLite {'.'.join(map(str, sqlite3.sqlite_version_info))}, and a "
            "ledger needs 3.35 or newer. Use a Python that brings its own, such as uv's, conda's "
            "or the python Docker image, or keep the ledger in PostgreSQL"
        )
    if path.is_dir():
        raise SetupError(f"cannot open the ledger {path}: it is a folder. Name a file")
    if not path.exists():
        return 0
    mode = "rw" if Path(f"{path}-journal").exists() else "ro"  # a crash left work to undo
    with closing(connect(path, mode, LONG_WAIT)) as connection:
        return _format(connection, path, schema)


def _format(connection: sqlite3.Connection, path: Path, schema: Schema) -> int:
    foreign = SetupError(f"{path} is not an a2a-receiver ledger; name another file")
    try:
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.DatabaseError as error:
        if error_code(error) == sqlite3.SQLITE_NOTADB:
            raise foreign from None
        raise
    if application != schema.application_id and (application or version or tables):
        raise foreign
    return int(version)


def migrate(path: Path, schema: Schema, write_lock: FileLock) -> None:
    """Make or migrate the tables, while no other connection has the file open."""
    with write_lock.holding(LONG_WAIT), closing(connect(path, "rwc", timeout=1)) as connection:
        version = _format(connection, path, schema)
        if not (scripts := schema.missing(version, "sqlite", str(path))):
            return  # another process was first
        if version:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        else:
            connection.execute(f"PRAGMA busy_timeout = {LONG_WAIT * 1000:.0f}")
            use_wal(connection)
        try:
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if error_code(error) == sqlite3.SQLITE_BUSY:
                raise older_version_is_running(str(path)) from None
            raise
        for sql in split_script("".join(scripts)):
            connection.execute(sql)
        connection.execute(f"PRAGMA application_id = {schema.application_id}")
        connection.execute(f"PRAGMA user_version = {version + len(scripts)}")
        connection.execute("COMMIT")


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
    """Copy a ledger of any format, and leave it as it is."""
    path = path.expanduser().resolve()
    try:
        if not read_format(path, LEDGER):
            raise SetupError(no_ledger_at(path))
        if target.exists():
            raise SetupError(f"{target} exists; a backup overwrites nothing")
        if problems := find_damage(path):
            raise LedgerDamaged(
                f"{path} is damaged, so no backup was written: {problems[0]}. See `receiver check`"
            )
        with closing(connect(path, "ro")) as connection:
            copy_compactly(connection, target, path.stat().st_mode)
    except (sqlite3.Error, OSError) as error:
        raise ReceiverError(f"cannot write the backup {target}: {error}") from None


def no_ledger_at(path: Path) -> str:
    return (
        f"there is no ledger at {path}. Check the current folder, or name the ledger with "
        "--ledger or the `ledger` setting"
    )


def copy_compactly(connection: sqlite3.Connection, target: Path, mode: int) -> None:
    """Copy one moment of the database, without its free pages. The copy appears when complete.

    It has the permissions `mode`, and no write-ahead log, which shows it to be a copy.
    """
    mode = mode & 0o666 | 0o600
    partial = target.absolute().with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            connection.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(partial)])
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def rewrite(path: Path, write_lock: Path) -> None:
    """Rewrite the file from its rows and empty its log, so that no deleted byte is left."""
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
