"""One SQLite connection, on its own thread."""

import sqlite3
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import aiosqlite

from receiver.db.database import LOCK_TIMEOUT, Parameters, Row, Transaction, Work
from receiver.db.statements import statement
from receiver.errors import LedgerUnavailable, StatementFailed
from receiver.protocol.jsontext import parse

T = TypeVar("T")

_UNAVAILABLE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}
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


class Session(Transaction):
    """A connection as seen from its thread, where nothing has to be awaited."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self.connection = connection
        self._owner: int | None = None
        self._guarded = False
        self._has_users_work = False
        connection.set_authorizer(self._authorize)

    def transact(self, work: Work[T], begin: str, owner: int | None = None) -> T:
        """Run `work` from start to commit.

        It is a coroutine so that PostgreSQL can run the same code. Here it never suspends.
        """
        self._owner, self._has_users_work = owner, False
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
            if error_code(error) in _UNAVAILABLE:
                raise LedgerUnavailable(f"SQLite: {error}") from error
            if self._has_users_work and isinstance(error, sqlite3.IntegrityError):
                raise StatementFailed(f"the commit failed: {error}") from None
            raise
        finally:
            if self.connection.in_transaction:
                execute("ROLLBACK" + _OURS)
        return result

    async def run(self, name: str, /, **parameters: Any) -> list[Row]:
        query = statement(name, "sqlite")
        rows = self.connection.execute(query.sql, query.arguments(parameters)).fetchall()
        return [row for (packed,) in rows for row in parse(packed)] if query.packed else rows

    async def change(self, name: str, /, **parameters: Any) -> int:
        query = statement(name, "sqlite")
        return self.connection.execute(query.sql, query.arguments(parameters)).rowcount

    async def lock(self, keys: Collection[str]) -> None:
        """A writer has the whole file."""

    async def try_lock(self, keys: Collection[str]) -> Collection[str]:
        return keys

    async def live_owners(self) -> Collection[int]:
        return () if self._owner is None else (self._owner,)

    async def notify(self) -> None:
        """The dispatcher polls."""

    async def run_users(self, sql: str, parameters: Parameters) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT
        self.connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        try:
            with self.guard(sql):
                self.connection.execute(sql, parameters).fetchall()
        finally:
            self.connection.set_progress_handler(None, 0)

    @contextmanager
    def guard(self, sql: str) -> Iterator[None]:
        """Refuse what would end or alter the transaction, and blame errors on the statement."""
        self._guarded = self._has_users_work = True
        try:
            yield
        except (sqlite3.Error, ValueError, OverflowError) as error:
            code = error_code(error)
            if code in _UNAVAILABLE:
                raise
            cause = {
                sqlite3.SQLITE_AUTH: "transaction control, PRAGMA and ATTACH are refused",
                sqlite3.SQLITE_INTERRUPT: f"it ran for more than {LOCK_TIMEOUT:g} s",
            }.get(code, str(error))
            raise StatementFailed(f"{cause}, in: {sql.strip()[:200]}") from None
        finally:
            self._guarded = False

    def _authorize(self, action: int, name: str | None, value: str | None, *_: object) -> int:
        harmless = action == sqlite3.SQLITE_PRAGMA and name in _READ_BY_MODULES and value is None
        refused = self._guarded and action in _NOT_FOR_USERS and not harmless
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


class Connection(aiosqlite.Connection):
    """aiosqlite, but with one thread hop for a whole function and not for each statement."""

    def __init__(self, path: Path, mode: str) -> None:
        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(
                f"{path.as_uri()}?mode={mode}",
                uri=True,
                timeout=LOCK_TIMEOUT,
                isolation_level=None,
                cached_statements=256,
            )
            self._session = Session(connection)
            return connection

        super().__init__(connect, iter_chunk_size=64)
        self._thread.daemon = True  # a second Ctrl-C must not leave the process waiting for it

    async def call(self, function: Callable[[Session], T]) -> T:
        return cast(T, await self._execute(function, self._session))  # type: ignore[no-untyped-call]

    async def close(self) -> None:
        await super().close()
        self._thread.join(1)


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
