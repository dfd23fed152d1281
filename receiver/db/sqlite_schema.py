"""Recognising a SQLite ledger, and making or migrating its tables."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from receiver.db.database import Schema, missing_migrations
from receiver.db.sqlite_transaction import SqliteTransaction, connect, error_code
from receiver.errors import SetupError

_OLDEST_SQLITE = (3, 35)  # which brought RETURNING


def require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found = ".".join(map(str, sqlite3.sqlite_version_info))
        raise SetupError(
            f"this Python has SQLite {found}, and a ledger needs 3.35 or newer. Use a Python that "
            "brings its own, such as uv's, conda's or the python Docker image, or keep the ledger "
            "in PostgreSQL"
        )


def is_current(path: Path, schema: Schema) -> bool:
    """Whether the file needs no migration. It only reads, since it may be somebody else's file."""
    with closing(connect(path, "ro", timeout=30)) as connection:
        _, scripts = _missing_migrations(connection, path, schema)
    return not scripts


def migrate(tx: SqliteTransaction, path: Path, schema: Schema) -> None:
    async def work(_: object) -> None:
        version, scripts = _missing_migrations(tx.connection, path, schema)
        for script in scripts:
            for sql in _split_script(script):
                tx.connection.execute(sql)
        tx.connection.execute(f"PRAGMA application_id = {schema.application_id}")
        tx.connection.execute(f"PRAGMA user_version = {version + len(scripts)}")

    use_wal(tx)
    tx.transact(work, "BEGIN IMMEDIATE")


def apply_users_schema(tx: SqliteTransaction, script: str) -> None:
    async def work(_: object) -> None:
        for sql in _split_script(script):
            with tx.running_users_statement(sql):
                tx.connection.execute(sql).fetchall()

    tx.transact(work, "BEGIN IMMEDIATE")


def use_wal(tx: SqliteTransaction) -> None:
    if tx.connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
        raise sqlite3.OperationalError("its file system does not support SQLite's WAL mode")


def _missing_migrations(
    connection: sqlite3.Connection, path: Path, schema: Schema
) -> tuple[int, tuple[str, ...]]:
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
    return version, missing_migrations(schema, version, "sqlite", str(path))


def _split_script(script: str) -> Iterator[str]:
    """The statements of a script. `executescript` would commit the open transaction."""
    pending = ""
    for piece in script.split(";"):
        pending += piece + ";"
        if sqlite3.complete_statement(pending):
            yield pending
            pending = ""
    if pending:
        yield pending
