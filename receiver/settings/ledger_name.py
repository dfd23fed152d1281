"""The name after which a ledger's spool and generated token are named."""

import os
import re
from urllib.parse import unquote

from receiver.protocol.digest import digest
from receiver.settings.values import is_postgres

_URL = re.compile(
    r"\w+://(?:(?P<user>[^/?:]*)[^/?]*@)?(?P<host>[^/?]*)/?(?P<dbname>[^?]*)\??(?P<query>.*)", re.S
)


def ledger_name(ledger: str) -> str:
    """A SQLite ledger's path. For PostgreSQL, a name such as `receiver-shop-1a2b3c4d`.

    Only what says where the database is counts, so a new password keeps the name.
    """
    if not is_postgres(ledger) or (url := _URL.match(ledger)) is None:
        return ledger
    given = url.groupdict() | dict(pair.partition("=")[::2] for pair in url["query"].split("&"))

    def value(parameter: str, variable: str) -> str:
        return unquote(given.get(parameter) or "") or os.environ.get(variable, "")

    database = value("dbname", "PGDATABASE") or value("user", "PGUSER")
    server = [value(each, f"PG{each.upper()}") for each in ("host", "hostaddr", "port", "service")]
    readable = re.sub(r"\W", "_", database[:40], flags=re.ASCII)
    return f"receiver-{readable}-{digest(database, server)[:8]}"
