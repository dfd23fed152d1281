"""Choosing the database from the `ledger` setting."""

from receiver.db.database import LEDGER, Database, Schema
from receiver.errors import SetupError
from receiver.settings.values import is_postgres


async def open_database(
    location: str, schema: Schema = LEDGER, *, create: bool = True, upgrade: bool = True
) -> Database:
    """`create` allows making the tables, and `upgrade` migrating those of an older format."""
    if is_postgres(location):
        try:
            from receiver.db.postgres import Postgres
        except ModuleNotFoundError as error:
            if error.name != "asyncpg":
                raise
            raise SetupError(
                "a PostgreSQL ledger needs its driver: install the extra a2a-receiver[postgres]"
            ) from None
        return await Postgres.open(location, schema, create, upgrade)
    if "://" in location or location == ":memory:":
        raise SetupError("the ledger must be the path of a SQLite file, or a postgresql:// URL")
    from receiver.db.sqlite import Sqlite

    return await Sqlite.open(location, schema, create, upgrade)
