"""One transaction on PostgreSQL, and whose fault its errors are."""

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import asyncpg

from receiver.db.changes import encode_topics
from receiver.db.database import LOCK_TIMEOUT, Parameters, Row, Schema, Transaction, Work
from receiver.db.statements import statement
from receiver.db.text import from_stored
from receiver.errors import CommitUnknown, LedgerDamaged, LedgerUnavailable, StatementFailed

T = TypeVar("T")

if TYPE_CHECKING:
    PostgresConnection = asyncpg.Connection[asyncpg.Record]
else:
    PostgresConnection = asyncpg.Connection

# Advisory locks with two keys are our own. The first is the schema's application id plus one of:
OWNERS, ROLES, LISTENERS = range(3)
NO_HURRY = 3600  # seconds for a statement that reads or changes whole tables
_LONGEST_NOTIFICATION = 7900  # PostgreSQL takes less than 8,000 bytes

DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
)
_POOLER_ERRORS = (asyncpg.DuplicatePreparedStatementError, asyncpg.InvalidSQLStatementNameError)

# Every statement of the ledger follows an index from a short list. Left to itself, the planner
# would keep the whole-table plans that it made while the tables were small.
_PLANNER_OFF = ("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "enable_bitmapscan", "jit")
LEDGER_PLANS = "".join(f"SET {name} = off;" for name in _PLANNER_OFF)
USERS_PLANS = "".join(f"SET LOCAL {name} TO DEFAULT;" for name in _PLANNER_OFF)

_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
_DIGEST = re.compile("[0-9a-f]{32,}")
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


class PostgresTransaction(Transaction):
    def __init__(
        self, connection: PostgresConnection, schema: Schema, timeout: float | None = None
    ) -> None:
        super().__init__()
        self._timeout = timeout  # None: the connection's own
        self.schema = schema
        self.connection = connection
        self.has_users_work = False

    async def run(self, name: str, /, **parameters: Any) -> list[Row]:
        query = statement(name, "postgresql")
        records = await self.connection.fetch(
            query.sql, *query.arguments(parameters), timeout=self._timeout
        )
        return from_stored(list(records[0].keys()), list(map(tuple, records))) if records else []

    async def change(self, name: str, /, **parameters: Any) -> int:
        query = statement(name, "postgresql")
        status = await self.connection.execute(
            query.sql, *query.arguments(parameters), timeout=self._timeout
        )
        return int(status.rpartition(" ")[2])

    async def lock(self, keys: Collection[str]) -> None:
        # Advisory locks, since a task that is heard of for the first time has no row to lock.
        if keys:
            await self.run("lock", keys=sorted(map(_lock_number, keys)))

    async def try_lock(self, keys: Collection[str]) -> Collection[str]:
        taken = {row[0] for row in await self.run("try_lock", keys=list(map(_lock_number, keys)))}
        return [key for key in keys if _lock_number(key) in taken]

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
            if _is_connection_lost(error, self.connection):
                raise
            cause = f"no value for {error}" if isinstance(error, KeyError) else error
            raise StatementFailed(f"{cause}, {where}") from None


async def transact(tx: PostgresTransaction, work: Work[T], begin: str = _BEGIN_WRITE) -> T:
    """Run `work` from `begin` to the commit."""
    connection = tx.connection
    is_committing = False
    with translating_errors(connection):
        try:
            await connection.execute(begin)
            result = await work(tx)
            is_committing = True
            await connection.execute(
                _notify_statement(tx.schema, tx.announced_to_others) + "COMMIT"
            )
        except BaseException as error:
            if _is_connection_lost(error, connection):
                if is_committing and begin == _BEGIN_WRITE and isinstance(error, DRIVER_ERRORS):
                    connection.terminate()
                    raise CommitUnknown(f"PostgreSQL: {str(error) or 'no answer'}") from error
                raise
            await _roll_back(connection)
            # Deferred constraints and triggers run at the commit. Before it, a statement of the
            # ledger's can fail because a user's has changed the transaction.
            is_servers = isinstance(error, asyncpg.PostgresError)
            if tx.has_users_work and is_servers and (is_committing or not _is_temporary(error)):
                raise StatementFailed(f"the commit failed: {error}") from None
            raise
    return result


def _notify_statement(schema: Schema, topics: Collection[str]) -> str:
    """SQL to send in front of COMMIT, in the same round trip.

    A commit that notifies takes a lock on the whole server. So each listener holds a shared
    advisory lock, and a writer notifies only when it finds that another session holds that lock.
    """
    if not topics:
        return ""
    payloads = [text := encode_topics(topics)]
    if len(text) > _LONGEST_NOTIFICATION:
        payloads = textwrap.wrap(text, _LONGEST_NOTIFICATION, break_on_hyphens=False)
    calls = ", ".join(f"pg_notify('{schema.name}_changes', '{each}')" for each in payloads)
    listeners = schema.application_id + LISTENERS
    return f"SELECT {calls} WHERE NOT pg_try_advisory_xact_lock({listeners}, 0);"


@contextmanager
def translating_errors(connection: PostgresConnection) -> Iterator[None]:
    """Raise LedgerUnavailable for the driver's errors that are not the statement's own fault."""
    try:
        yield
    except DRIVER_ERRORS as error:
        message = f"PostgreSQL: {str(error) or 'no answer'}"
        # A server that has become a standby is of no more use than one that has gone.
        is_standby = isinstance(error, asyncpg.ReadOnlySQLTransactionError)
        if is_standby or _is_connection_lost(error, connection):
            connection.terminate()  # whether it committed is unknown, so give up its locks
        elif isinstance(error, _POOLER_ERRORS):
            message += "; a pooler must be in session mode"
        elif is_damage(error):
            raise LedgerDamaged(message) from error
        elif not _is_temporary(error):
            raise
        raise LedgerUnavailable(message) from error


def is_damage(error: BaseException) -> bool:
    return _has_state(error, "XX001", "XX002")


def _is_temporary(error: BaseException) -> bool:
    """Whether a full disk or another transaction is at fault. The connection is still good."""
    return _has_state(error, "08", "40", "53", "55P03", "57", "58")


def _is_connection_lost(error: BaseException, connection: PostgresConnection) -> bool:
    if connection.is_closed() or isinstance(error, OSError | asyncpg.InternalClientError):
        return True
    # With the severity ERROR the session goes on: the connection that failed may be a foreign
    # table's, or a user's function may have raised the code.
    is_fatal = getattr(error, "severity_en", None) != "ERROR"
    return is_fatal and _has_state(error, "08", "57P", "25P03")


def _has_state(error: BaseException, *prefixes: str) -> bool:
    return isinstance(error, asyncpg.PostgresError) and (error.sqlstate or "").startswith(prefixes)


async def _roll_back(connection: PostgresConnection) -> None:
    try:
        await connection.execute("ROLLBACK")
    except BaseException:
        connection.terminate()
        raise


def _lock_number(key: str) -> int:
    digest = key if _DIGEST.fullmatch(key) else sha256(key.encode(errors="replace")).hexdigest()
    return int(digest[:15], 16)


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
