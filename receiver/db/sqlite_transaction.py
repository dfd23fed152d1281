"""A SQLite connection's transactions, and whose fault their errors are."""

import re
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from receiver.db.database import LOCK_TIMEOUT, Parameters, Row, Transaction, Work
from receiver.db.statements import statement
from receiver.db.text import from_stored
from receiver.errors import CommitUnknown, LedgerDamaged, LedgerUnavailable, StatementFailed

T = TypeVar("T")

DAMAGE_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
OUTAGE_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PROTOCOL,
}
# At start these mean a wrong path or permission. Later they are an outage like the others.
_NO_ACCESS_CODES = {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY}
_UNDECODABLE = re.compile(r"Could not decode to UTF-8 column '(\w*)")
_NOT_FOR_USERS = {
    sqlite3.SQLITE_ATTACH,
    sqlite3.SQLITE_DETACH,
    sqlite3.SQLITE_PRAGMA,
    sqlite3.SQLITE_SAVEPOINT,
    sqlite3.SQLITE_TRANSACTION,
}
_READ_BY_MODULES = ("data_version", "page_size")  # full-text and R-tree tables ask for these
# The authorizer sees a statement only when it is compiled. The comment keeps a user's COMMIT
# from finding ours in the cache.
_OURS = " /* ledger */"


def error_code(error: BaseException) -> int:
    return cast(int, getattr(error, "sqlite_errorcode", 0)) & 0xFF


def unavailable(error: sqlite3.Error, message: str) -> LedgerUnavailable:
    return (LedgerDamaged if error_code(error) in DAMAGE_CODES else LedgerUnavailable)(message)


def connect(path: Path, mode: str, timeout: float = LOCK_TIMEOUT) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri,
        timeout=timeout,
        uri=True,
        isolation_level=None,
        cached_statements=256,
        check_same_thread=False,
    )


class SqliteTransaction(Transaction):
    """A connection's transactions, one after another. On its thread, no await ever suspends."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self.connection = connection
        self._in_users_statement = False
        self._has_users_work = False
        connection.set_authorizer(self._authorize)

    def transact(self, work: Work[T], begin: str = "BEGIN IMMEDIATE") -> T:
        """Run `work` from start to commit.

        It is a coroutine so that PostgreSQL can run the same code. Here it never suspends.
        """
        self._has_users_work = False
        self.announced, self.announced_to_others = set(), set()
        execute = self.connection.execute
        try:
            execute(begin + _OURS)
            steps = work(self).__await__()
            try:
                next(steps)
            except StopIteration as done:
                result = cast(T, done.value)
            else:
                raise RuntimeError("a transaction awaited something other than its statements")
            execute("COMMIT" + _OURS)
        except sqlite3.Error as error:
            code = error_code(error)
            # Deferred constraints and full-text indexes do their work later than their statement.
            if self._has_users_work and code not in OUTAGE_CODES | _NO_ACCESS_CODES:
                raise StatementFailed(f"the commit failed: {error}") from None
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_FSYNC:
                raise CommitUnknown(f"SQLite: {error}") from error
            if code in OUTAGE_CODES | DAMAGE_CODES | _NO_ACCESS_CODES:
                raise unavailable(error, f"SQLite: {error}") from error
            raise
        finally:
            if self.connection.in_transaction:
                execute("ROLLBACK" + _OURS)
        return result

    async def run(self, name: str, /, **parameters: Any) -> list[Row]:
        query = statement(name, "sqlite")
        try:
            cursor = self.connection.execute(query.sql, query.arguments(parameters))
            rows = cursor.fetchall()
        except sqlite3.DatabaseError as error:
            if error_code(error) in DAMAGE_CODES and not self._has_users_work:
                raise LedgerDamaged(f"SQLite: {error}") from error
            if undecodable := _UNDECODABLE.match(str(error)):  # the rest quotes the stored text
                raise LedgerDamaged(
                    f"the ledger is damaged: a value of {undecodable[1]} is not UTF-8. "
                    "Run `receiver check`"
                ) from None
            raise
        return rows and from_stored([column[0] for column in cursor.description], rows)

    async def change(self, name: str, /, **parameters: Any) -> int:
        query = statement(name, "sqlite")
        return self.connection.execute(query.sql, query.arguments(parameters)).rowcount

    async def lock(self, keys: Collection[str]) -> None:
        """A writer has the whole file."""

    async def try_lock(self, keys: Collection[str]) -> Collection[str]:
        return keys

    async def run_users(self, sql: str, parameters: Parameters) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT
        self.connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        try:
            with self._running_users_statement(sql):
                self.connection.execute(sql, parameters).fetchall()
        finally:
            self.connection.set_progress_handler(None, 0)

    async def run_users_script(self, script: str) -> None:
        for sql in split_script(script):
            with self._running_users_statement(sql):
                self.connection.execute(sql).fetchall()

    @contextmanager
    def _running_users_statement(self, sql: str) -> Iterator[None]:
        """Refuse what would end or alter the transaction, and blame errors on the statement.

        That includes codes such as CORRUPT and FULL, which a statement can cause by itself. A
        disk that is really full shows at the commit, when the pages are written.
        """
        self._in_users_statement = self._has_users_work = True
        try:
            yield
        except (sqlite3.Error, ValueError, OverflowError, MemoryError) as error:
            cause = {
                sqlite3.SQLITE_AUTH: "transaction control, PRAGMA and ATTACH are refused",
                sqlite3.SQLITE_INTERRUPT: f"it ran for more than {LOCK_TIMEOUT:g} s",
            }.get(error_code(error), str(error) or "out of memory")
            raise StatementFailed(f"{cause}, in: {sql.strip()[:200]}") from None
        finally:
            self._in_users_statement = False

    def _authorize(self, action: int, name: str | None, value: str | None, *_: object) -> int:
        harmless = action == sqlite3.SQLITE_PRAGMA and name in _READ_BY_MODULES and value is None
        refused = self._in_users_statement and action in _NOT_FOR_USERS and not harmless
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


def use_wal(connection: sqlite3.Connection) -> None:
    if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
        raise sqlite3.OperationalError("its file system does not support SQLite's WAL mode")


def split_script(script: str) -> Iterator[str]:
    """The statements of a script. `executescript` would commit the open transaction."""
    pending = ""
    for piece in script.split(";"):
        pending += piece + ";"
        if sqlite3.complete_statement(pending):
            yield pending
            pending = ""
    if pending:
        yield pending
