"""Making, migrating and checking the ledger's tables on PostgreSQL."""

import asyncio

import asyncpg

from receiver.db.database import LEDGER, Schema, older_version_is_running
from receiver.db.postgres_transaction import (
    NO_HURRY,
    OWNERS,
    ROLES,
    USERS_PLANS,
    PostgresConnection,
    PostgresTransaction,
    is_damage,
    transact,
)
from receiver.errors import SetupError, StatementFailed

_MIGRATOR = 1


def program_name(schema: Schema, version: int | None = None) -> str:
    """The `application_name` of the sessions that use a format, by default the newest."""
    version = version or len(schema.scripts("postgresql"))
    if schema is LEDGER and version < 3:
        return "a2a-receiver"
    return f"{schema.name.replace('_', '-')}/{version}"


async def _is_in_older_use(tx: PostgresTransaction, version: int) -> bool:
    for _ in range(10):  # the session of a process that has just ended may linger
        await tx.connection.execute("SELECT pg_stat_clear_snapshot()")
        owners = await tx.values("live_owners", owners=tx.schema.application_id + OWNERS)
        if not owners and program_name(tx.schema, version) not in await tx.values("other_programs"):
            return False
        await asyncio.sleep(0.1)
    return True


def _wait_for_other_migrators(schema: Schema) -> str:
    lock = f"pg_advisory_xact_lock({schema.application_id + ROLES}, {_MIGRATOR})"
    return f"{USERS_PLANS} SET LOCAL lock_timeout = 0; SELECT {lock}"


async def migrate(
    connection: PostgresConnection, schema: Schema, *, create: bool, upgrade: bool
) -> None:
    tx = PostgresTransaction(connection, schema)

    async def missing() -> tuple[int, tuple[str, ...]]:
        tables = await tx.values("schema_tables", schema=schema.name)
        if tables and "ledger_version" not in tables:
            raise SetupError(f"the schema {schema.name} is not an a2a-receiver ledger")
        if not (tables or create):
            raise SetupError(
                "there is no ledger in that database. Check --ledger or the `ledger` setting"
            )
        query = f"SELECT version FROM {schema.name}.ledger_version"
        version = await connection.fetchval(query) if tables else 0
        return version, schema.missing(version, "postgresql", "the ledger", upgrade=upgrade)

    async def work(_: object) -> None:
        await connection.execute(_wait_for_other_migrators(schema), timeout=NO_HURRY)
        version, scripts = await missing()
        if not scripts:  # another replica was first
            return
        if version and await _is_in_older_use(tx, version):
            raise older_version_is_running("the ledger")
        if not await connection.fetchval("SELECT to_regnamespace($1) IS NOT NULL", schema.name):
            await connection.execute(f"CREATE SCHEMA {schema.name}")
        await connection.execute(
            f"""SET LOCAL search_path = {schema.name};
            {"".join(scripts)};
            CREATE TABLE IF NOT EXISTS ledger_version (version BIGINT NOT NULL);
            ALTER TABLE ledger_version REPLICA IDENTITY FULL;
            DELETE FROM ledger_version;
            INSERT INTO ledger_version VALUES ({version + len(scripts)})""",
            timeout=NO_HURRY,
        )

    if (encoding := await connection.fetchval("SHOW server_encoding")) != "UTF8":
        raise SetupError(
            f"the database's encoding is {encoding}, which cannot hold every update. "
            "Create one with ENCODING 'UTF8'"
        )
    _, scripts = await missing()
    if scripts:
        await transact(tx, work)


async def apply_users_schema(connection: PostgresConnection, schema: Schema, script: str) -> None:
    tx = PostgresTransaction(connection, schema)

    async def work(_: object) -> None:
        await connection.execute(_wait_for_other_migrators(schema), timeout=NO_HURRY)
        try:
            await connection.execute(script, timeout=NO_HURRY)
        except asyncpg.PostgresError as error:
            if connection.is_closed() or isinstance(error, asyncpg.InsufficientResourcesError):
                raise
            raise StatementFailed(str(error)) from None

    await transact(tx, work, "BEGIN")


async def find_damage(connection: PostgresConnection, schema: Schema) -> list[str]:
    """Read every value of every table, and verify the indexes if amcheck is installed."""
    tx = PostgresTransaction(connection, schema)
    checks = {
        table: f'SELECT sum(length(CAST(t AS TEXT))) FROM {schema.name}."{table}" t'
        for table in await tx.values("schema_tables", schema=schema.name)
    }
    for index, sql in await tx.run("index_checks", schema=schema.name):
        checks[index] = sql
    problems = []
    for name, sql in checks.items():
        try:
            await connection.execute(sql, timeout=NO_HURRY)
        except asyncpg.PostgresError as error:
            if not is_damage(error):
                raise
            problems.append(f"{name}: {error}")
    return problems
