"""Copying a SQLite ledger into PostgreSQL. Both have the same tables, so rows go as they are."""

import sqlite3
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, cast

import aiosqlite

from receiver.db.database import LEDGER
from receiver.db.opening import open_database
from receiver.db.sqlite import Sqlite
from receiver.errors import ReceiverError, SetupError
from receiver.logs import log

if TYPE_CHECKING:
    from receiver.db.postgres import Postgres
    from receiver.db.postgres_transaction import PostgresConnection

_PAGE = 32  # rows in memory at once. One may hold a whole body.
_NO_HURRY = 24 * 3600  # seconds
# A replica that was started and given nothing has left rows only in these tables.
_BOOKKEEPING = {
    f"ledger_{name}"
    for name in ("agents", "apps", "counts", "dispatchers", "handlers", "names", "retention")
} | {"ledger_generated_tokens"}


async def migrate(source_path: Path, url: str) -> dict[str, int]:
    """Copy everything or nothing, and return the rows of each table. The source stays as it is.

    Runs that were running belong to no live dispatcher, so the first replica recovers them.
    """
    async with AsyncExitStack() as stack:
        old = await Sqlite.open(str(source_path), LEDGER, create=False, upgrade=False)
        stack.push_async_callback(old.close)
        _require_unused(old)
        new = cast("Postgres", await open_database(url))  # which makes the tables
        stack.push_async_callback(new.close)

        from receiver.db.postgres_transaction import DRIVER_ERRORS, OWNERS  # needs asyncpg

        if await new.values("live_owners", owners=LEDGER.application_id + OWNERS):
            raise SetupError(
                "a replica is running handlers or sending on the PostgreSQL ledger; stop it first"
            )
        target = await stack.enter_async_context(new.separate_connection())
        try:
            source = await stack.enter_async_context(
                aiosqlite.connect(f"{old.path.as_uri()}?mode=ro", uri=True, iter_chunk_size=_PAGE)
            )
            await target.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            copied = await _copy(source, target)
            await target.execute("UPDATE ledger_dispatchers SET lock_number = NULL")  # none lives
            if await old.read(old.is_copy):  # then so is the new one
                await target.execute("UPDATE ledger_mark SET name = ''")
            _require_unused(old)
            await target.execute("COMMIT", timeout=_NO_HURRY)
        except (*DRIVER_ERRORS, sqlite3.Error) as error:
            raise ReceiverError(f"the copy failed: {error}") from None
        return copied


def _require_unused(ledger: Sqlite) -> None:
    if ledger.has_owners():
        raise SetupError(
            f"a process is running handlers or sending on {ledger.path}; stop it first"
        )


async def _copy(source: aiosqlite.Connection, target: "PostgresConnection") -> dict[str, int]:
    tables = await _lock_empty_tables(target)
    version = await source.execute_fetchall("PRAGMA data_version")
    copied = {}
    for table in tables:
        async with source.execute(f"SELECT * FROM {table}") as rows:
            columns = [column[0] for column in rows.description]
            status = await target.copy_records_to_table(
                table, records=rows, columns=columns, schema_name=LEDGER.name, timeout=_NO_HURRY
            )
        copied[table] = int(status.removeprefix("COPY "))
        await target.execute(f"ANALYZE {table}", timeout=_NO_HURRY)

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
    if left := sorted({name for (name,) in present} - {*tables, "ledger_mark"}):
        log.warning("migrate.tables_left", tables=left, reason="only the ledger's own are copied")
    return copied


async def _lock_empty_tables(target: "PostgresConnection") -> list[str]:
    await target.execute(
        f"SET LOCAL search_path = {LEDGER.name}; SET LOCAL synchronous_commit = on;"
        "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
    )
    found = await target.fetch(
        "SELECT tablename FROM pg_tables WHERE schemaname = $1 AND tablename ~ '^ledger_'"
        " AND tablename NOT IN ('ledger_version', 'ledger_mark') ORDER BY tablename",
        LEDGER.name,
    )
    tables = [name for (name,) in found]
    await _require_empty(target, tables)  # before the lock, which would stall a ledger in use
    await target.execute(f"LOCK TABLE {', '.join(tables)}")
    await _require_empty(target, tables)
    for table in _BOOKKEEPING:
        await target.execute(f"DELETE FROM {table}")
    return tables


async def _require_empty(target: "PostgresConnection", tables: list[str]) -> None:
    for table in tables:
        if table not in _BOOKKEEPING and await target.fetchval(f"SELECT 1 FROM {table} LIMIT 1"):
            raise SetupError(
                f"the PostgreSQL ledger is not empty ({table} has rows), and ledgers cannot be "
                "merged; name another database"
            )
