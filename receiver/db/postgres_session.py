"""One transaction on PostgreSQL."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import asyncpg

from receiver.db.database import LOCK_TIMEOUT, Parameters, Row, Transaction
from receiver.db.statements import statement
from receiver.errors import StatementFailed

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

# Advisory locks with two keys are the ledger's own. A dispatcher holds (OWNERS, its number).
OWNERS, ROLES, LISTENERS = 0x41324152, 0x41324153, 0x41324154

# Every statement of the ledger follows an index from a short list. Left to itself, the planner
# would keep the whole-table plans that it made while the tables were small.
_PLANNER_OFF = ("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "enable_bitmapscan", "jit")
LEDGER_PLANS = "".join(f"SET {name} = off;" for name in _PLANNER_OFF)
USERS_PLANS = "".join(f"SET LOCAL {name} TO DEFAULT;" for name in _PLANNER_OFF)

_SKIPPED = r"""--[^\n]*|/\*.*?\*/"""
_QUOTED = r"""\b[eE]'(?:\\.|[^'])*'|'[^']*'|"[^"]*"|\$(?P<tag>[A-Za-z_]*)\$.*?\$(?P=tag)\$|::"""
_PLACEHOLDER = re.compile(
    rf"{_SKIPPED}|{_QUOTED}|(?P<mark>\?)|(?P<numbered>\$\d)|:(?P<name>[A-Za-z_]\w*)", re.DOTALL
)
_REFUSED = re.compile(
    r"(?:abort|attach|begin|commit|deallocate|discard|end|pragma|prepare|release|reset|rollback"
    r"|savepoint|set|start|unlisten)\b",
    re.IGNORECASE,
)


def is_outage(error: BaseException) -> bool:
    """Whether the connection is of no further use."""
    if isinstance(error, asyncpg.PostgresError):
        state = error.sqlstate or ""
        return state.startswith(("08", "57P")) or state in ("25006", "25P03")
    return isinstance(error, OSError | asyncpg.InternalClientError)


def is_passing(error: BaseException) -> bool:
    """Whether a full disk or another transaction is at fault. The connection is still good."""
    return isinstance(error, asyncpg.PostgresError) and (error.sqlstate or "").startswith(
        ("40", "53", "55P03", "57014", "58")
    )


def is_statements_fault(error: BaseException, connection: Connection) -> bool:
    """Whether to blame a user's statement. A connection error may be a foreign table's."""
    lost = is_outage(error) and getattr(error, "severity_en", None) != "ERROR"
    return not (lost or connection.is_closed() or isinstance(error, asyncpg.DiskFullError))


class Session(Transaction):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection
        self.has_users_work = False

    async def run(self, name: str, /, **parameters: Any) -> list[Row]:
        query = statement(name, "postgresql")
        return list(
            map(tuple, await self.connection.fetch(query.sql, *query.arguments(parameters)))
        )

    async def change(self, name: str, /, **parameters: Any) -> int:
        query = statement(name, "postgresql")
        status = await self.connection.execute(query.sql, *query.arguments(parameters))
        return int(status.rpartition(" ")[2])

    async def lock(self, keys: Collection[str]) -> None:
        # Advisory locks, since a task that is heard of for the first time has no row to lock.
        if keys:
            await self.run("lock", keys=sorted(map(_lock_number, keys)))

    async def try_lock(self, keys: Collection[str]) -> Collection[str]:
        taken = {row[0] for row in await self.run("try_lock", keys=list(map(_lock_number, keys)))}
        return [key for key in keys if _lock_number(key) in taken]

    async def live_owners(self) -> Collection[int]:
        return [row[0] for row in await self.run("live_owners", owners=OWNERS)]

    async def notify(self) -> None:
        await self.run("notify")

    async def run_users(self, sql: str, parameters: Parameters) -> None:
        where = f"in: {sql.strip()[:200]}"
        if _REFUSED.match(re.sub(_SKIPPED, " ", sql, flags=re.DOTALL).lstrip("; \t\r\n")):
            raise StatementFailed(
                f"transaction control, SET, PRAGMA and ATTACH are refused, {where}"
            )
        if not self.has_users_work:
            self.has_users_work = True
            await self.connection.execute(
                f"{USERS_PLANS} SET LOCAL statement_timeout = '{LOCK_TIMEOUT:g}s'"
            )
        try:
            numbered, arguments = _number_placeholders(sql, parameters)
            await self.connection.fetch(numbered, *arguments)
        except (asyncpg.PostgresError, asyncpg.InterfaceError, ValueError, KeyError) as error:
            if not is_statements_fault(error, self.connection):
                raise
            cause = f"no value for {error}" if isinstance(error, KeyError) else error
            raise StatementFailed(f"{cause}, {where}") from None


def _lock_number(key: str) -> int:
    return int(key[:15], 16)


def _number_placeholders(sql: str, parameters: Parameters) -> tuple[str, Sequence[Any]]:
    """Turn SQLite's `?` and `:name` into `$1`, so that one handler serves both databases."""
    if isinstance(parameters, Mapping):
        names: dict[str, int] = {}
        sql = _PLACEHOLDER.sub(
            lambda m: f"${names.setdefault(m['name'], len(names) + 1)}" if m["name"] else m[0], sql
        )
        return sql, [parameters[name] for name in names]
    if parameters and not any(match["numbered"] for match in _PLACEHOLDER.finditer(sql)):
        numbers = count(1)
        sql = _PLACEHOLDER.sub(lambda m: f"${next(numbers)}" if m["mark"] else m[0], sql)
    return sql, parameters
