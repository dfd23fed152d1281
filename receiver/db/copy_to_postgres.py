"""Copying a SQLite ledger into PostgreSQL. Both have the same tables, so rows go as they are."""

import sqlite3
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import aiosqlite

from receiver.db.database import SCHEMA
from receiver.db.opening import open_database
from receiver.errors import ReceiverError, SetupError
from receiver.logs import log

if TYPE_CHECKING:
    from receiver.db.postgres_session import Connection

_PAGE = 32  # rows in memory at once. One may hold a whole body.


async def migrate(source_path: Path, url: str) -> dict[str, int]:
    """Copy everything or nothing, and return the rows of each table. The source stays as it is.

    Runs that were running belong to no live dispatcher, so the first replica recovers them.
    """
    async with AsyncExitStack() as stack:
        ledger = await open_database(str(source_path), create=False)
        stack.push_async_callback(ledger.close)
        if await ledger.lead() is None:
            raise SetupError(f"a process is running handlers on {source_path}; stop it first")
        await (await open_database(url)).close()  # which makes the tables

        import asyncpg  # only now, since `open_database` says what to install

        uri = f"{source_path.expanduser().resolve().as_uri()}?mode=ro"
        try:
            source = await stack.enter_async_context(
                aiosqlite.connect(uri, uri=True, iter_chunk_size=_PAGE)
            )
            target = await asyncpg.connect(url)
            stack.callback(target.terminate)
            await target.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            copied = await _copy(source, target)
            await target.execute("COMMIT")
        except (asyncpg.PostgresError, asyncpg.InterfaceError, sqlite3.Error, OSError) as error:
            raise ReceiverError(f"the copy failed: {error}") from None
        return copied


async def _copy(source: aiosqlite.Connection, target: "Connection") -> dict[str, int]:
    tables = await _lock_empty_tables(target)
    version = await source.execute_fetchall("PRAGMA data_version")
    copied = {}
    for table in tables:
        async with source.execute(f"SELECT * FROM {table}") as rows:
            columns = [column[0] for column in rows.description]
            status = await target.copy_records_to_table(
                table, records=rows, columns=columns, schema_name=SCHEMA
            )
        copied[table] = int(status.removeprefix("COPY "))
        await target.execute(f"ANALYZE {table}")

    # Not max(number): a run id must not come to mean another run once its task is pruned.
    for table, last in await source.execute_fetchall("SELECT name, seq FROM sqlite_sequence"):
        if table in tables:
            await target.execute(f"ALTER TABLE {table} ALTER number RESTART WITH {last + 1}")

    if await source.execute_fetchall("PRAGMA data_version") != version:
        raise ReceiverError(
            "another process wrote to the ledger meanwhile, so nothing was copied; stop it first"
        )
    present = await source.execute_fetchall(
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
    )
    if left := sorted({name for (name,) in present} - set(tables)):
        log.warning("migrate.tables_left", tables=left, reason="only the ledger's own are copied")
    return copied


async def _lock_empty_tables(target: "Connection") -> list[str]:
    await target.execute(
        f"SET LOCAL search_path = {SCHEMA}; SET LOCAL synchronous_commit = on;"
        "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '10s'"
    )
    found = await target.fetch(
        "SELECT tablename FROM pg_tables WHERE schemaname = $1 AND tablename ~ '^ledger_'"
        " AND tablename <> 'ledger_version' ORDER BY tablename",
        SCHEMA,
    )
    tables = [name for (name,) in found]
    await _require_empty(target, tables)  # before the lock, which would stall a ledger in use
    await target.execute(f"LOCK TABLE {', '.join(tables)}")
    await _require_empty(target, tables)
    return tables


async def _require_empty(target: "Connection", tables: list[str]) -> None:
    for table in tables:
        # A replica that was started and given nothing has left only its name.
        if table != "ledger_dispatchers" and await target.fetchval(
            f"SELECT 1 FROM {table} LIMIT 1"
        ):
            raise SetupError(
                f"the PostgreSQL ledger is not empty ({table} has rows), and ledgers cannot be "
                "merged; name another database"
            )
