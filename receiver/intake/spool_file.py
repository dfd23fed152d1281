"""The spool on disk: a small SQLite database, whichever database the ledger is.

SQLite syncs each transaction, rolls back one that a crash has torn, and lets several processes
share the file. Everything here blocks, and runs in the spool's thread.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from receiver.db.statements import statement
from receiver.errors import ReceiverError
from receiver.intake.push import Push

_PAGE_SIZE = 4096
_APPLICATION_ID = 0x61327370  # "a2sp"
_LOCK_TIMEOUT = 5.0
_READ_ENTRIES = 64  # one read takes no more entries, and stops once it has this many bytes
_READ_BYTES = 16 * 2**20

_decode_push = msgspec.msgpack.Decoder(Push).decode


class SpoolError(ReceiverError):
    """The spool's file cannot be read or written."""


class SpoolFull(SpoolError):
    """A push does not fit into the spool."""


class Totals(Struct):
    entries: int = 0
    bytes: int = 0
    unchecked_bytes: int = 0  # of pushes whose only credential is yet to be checked


class Spooled(Struct, frozen=True):
    number: int
    task_key: str
    push: Push


def has_entries(path: str) -> bool:
    """Whether any process has left a push there. It takes one `stat`, and no lock."""
    try:
        return os.stat(path).st_size > _PAGE_SIZE
    except OSError:
        return False


class SpoolTransaction:
    def __init__(self, connection: sqlite3.Connection, owners: tuple[str, ...]) -> None:
        self._connection = connection
        for name in ("spool_create_pushes", "spool_create_index", "spool_create_totals"):
            self._run(name)
        self.totals = Totals(*self._run("spool_totals").fetchone())
        self._changed = False
        if owners:
            self._run("spool_create_owner", name=owners[0])
            if (owner := self._run("spool_owner").fetchone()[0]) not in owners:
                raise sqlite3.DatabaseError(
                    f"it holds pushes of another ledger, {owner}. Give each ledger its own `spool`"
                )

    def add(self, push: Push, task_key: str, limit: int) -> None:
        """Add a push, or raise `SpoolFull`."""
        encoded = msgspec.msgpack.encode(push)
        if self.totals.bytes + len(encoded) > limit:
            raise SpoolFull("the spool is full (max_spool_bytes)")
        # Anyone can send a push that cannot be checked. Those must leave room for others.
        unchecked = push.is_unchecked
        if unchecked and self.totals.unchecked_bytes + len(encoded) > limit // 2:
            raise SpoolFull("the spool has no more room for senders that cannot be checked now")
        row = {"id": push.id, "task_key": task_key, "unchecked": unchecked, "push": encoded}
        if self._run("spool_add", **row).rowcount:
            self._count(+1, len(encoded), unchecked=unchecked)

    def remove(self, ids: list[str]) -> None:
        for push_id in ids:
            for size, unchecked in self._run("spool_remove", id=push_id).fetchall():
                self._count(-1, size, unchecked=unchecked)

    def read(self, name: str, /, **parameters: Any) -> list[Spooled]:
        """The first of the pushes that a statement selects."""
        found, size = [], 0
        with closing(self._run(name, limit=_READ_ENTRIES, **parameters)) as rows:
            for number, task_key, encoded in rows:
                found.append(Spooled(number, task_key, _decode_push(encoded)))
                if (size := size + len(encoded)) > _READ_BYTES:
                    break
        return found

    def commit(self) -> None:
        if not self.totals.entries:
            for table in ("spooled", "totals", "owner"):  # so that the file shrinks to one page
                self._connection.execute(f"DROP TABLE IF EXISTS {table}")
        elif self._changed:
            self._run("spool_set_totals", **msgspec.structs.asdict(self.totals))
        self._connection.execute("COMMIT")

    def _count(self, sign: int, size: int, *, unchecked: bool) -> None:
        self._changed = True
        self.totals.entries += sign
        self.totals.bytes += sign * size
        if unchecked:
            self.totals.unchecked_bytes += sign * size

    def _run(self, name: str, /, **parameters: Any) -> sqlite3.Cursor:
        query = statement(name, "sqlite")
        return self._connection.execute(query.sql, query.arguments(parameters))


@contextmanager
def transaction(path: Path, owners: tuple[str, ...]) -> Iterator[SpoolTransaction]:
    """Open the spool, creating it if need be. What the block changes is synced at its end."""
    try:
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        with closing(sqlite3.connect(path, _LOCK_TIMEOUT, isolation_level=None)) as connection:
            _begin(connection)
            spool = SpoolTransaction(connection, owners)
            yield spool
            spool.commit()
    except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
        raise SpoolError(f"cannot use the spool {path}: {error}") from None


def _begin(connection: sqlite3.Connection) -> None:
    def pragma(text: str) -> Any:
        return next(connection.execute(f"PRAGMA {text}"), [None])[0]

    pragma("synchronous = EXTRA")  # also syncs the folder, when the journal is deleted
    pragma("fullfsync = ON")
    pragma("secure_delete = ON")
    if pragma("page_count") == 0:
        pragma(f"page_size = {_PAGE_SIZE}")
        pragma("auto_vacuum = FULL")
    connection.execute("BEGIN IMMEDIATE")
    if pragma("application_id") != _APPLICATION_ID:
        if pragma("page_count") > 1:
            raise sqlite3.DatabaseError("it is another kind of database")
        pragma(f"application_id = {_APPLICATION_ID}")
