"""What the ledger needs of a database. SQLite and PostgreSQL differ only behind this."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from receiver.db.changes import Changes
from receiver.db.statements import script_for
from receiver.db.text import Dialect
from receiver.errors import LedgerUnavailable, SetupError
from receiver.logs import log
from receiver.util.background import Roles

T = TypeVar("T")
R = TypeVar("R", bound=Struct)
Row = Sequence[Any]
Parameters = Sequence[Any] | Mapping[str, Any]

# Senders give up after 5 s, and a delivery may wait for the transaction before its own.
LOCK_TIMEOUT = 2.0


class Schema(Struct, frozen=True):
    """A set of tables with a file, or a PostgreSQL schema, of its own."""

    name: str  # of the PostgreSQL schema
    # Marks a SQLite file. On PostgreSQL, it and the next two numbers key the advisory locks.
    application_id: int
    migrations: Path  # a folder of files such as 0001_keys.sql and 0001_keys.postgresql.sql

    def scripts(self, dialect: Dialect) -> tuple[str, ...]:
        """The script that leads to each format. Files with one number are one script."""
        scripts: dict[str, str] = {}
        for path in sorted(self.migrations.glob("*.sql")):
            applies = path.suffixes[:-1] in ([], [f".{dialect}"])
            sql = script_for(dialect, path.read_text("utf-8")) if applies else ""
            scripts[path.name[:4]] = scripts.get(path.name[:4], "") + sql
        return tuple(scripts.values())

    def missing(
        self, version: int, dialect: Dialect, name: str, *, upgrade: bool = True
    ) -> tuple[str, ...]:
        """The scripts that the ledger `name` lacks. Raises if it cannot, or may not, have them."""
        scripts = self.scripts(dialect)
        if version > len(scripts):
            raise SetupError(
                f"{name} was written by a newer a2a-receiver: its format is {version}, and this "
                f"version reads up to {len(scripts)}. Upgrade a2a-receiver."
            )
        if 0 < version < len(scripts) and not upgrade:
            raise SetupError(
                f"{name} has format {version}, and this version needs format {len(scripts)}. "
                "Nothing was changed. To upgrade it, stop the older version, run `receiver "
                "backup FILE`, and start `receiver serve` or your app"
            )
        return scripts[version:]


LEDGER = Schema("a2a_receiver", 0x41324152, Path(__file__).with_name("migrations"))  # "A2AR"


class Transaction(ABC):
    def __init__(self) -> None:
        self.announced: set[str] = set()
        self.announced_to_others: set[str] = set()

    @abstractmethod
    async def run(self, name: str, /, **parameters: Any) -> list[Row]:
        """Run a named statement."""

    async def fetch(self, row_type: type[R], name: str, /, **parameters: Any) -> list[R]:
        """Run a named statement whose columns are named and ordered as `row_type`'s fields."""
        return [row_type(*row) for row in await self.run(name, **parameters)]

    async def values(self, name: str, /, **parameters: Any) -> list[Any]:
        """Run a named statement that has one column."""
        return [value for (value,) in await self.run(name, **parameters)]

    @abstractmethod
    async def change(self, name: str, /, **parameters: Any) -> int:
        """Run a named statement, and return how many rows it changed."""

    def announce(self, *topics: str, here: bool = True) -> None:
        """Wake the subscribers of `Changes` after the commit. `here` includes this process's."""
        self.announced_to_others.update(topics)
        if here:
            self.announced.update(topics)

    @abstractmethod
    async def lock(self, keys: Collection[str]) -> None:
        """Wait for these keys' locks. Call it once, so that all are taken in one order."""

    @abstractmethod
    async def try_lock(self, keys: Collection[str]) -> Collection[str]:
        """Take the locks that are free, and return their keys."""

    @abstractmethod
    async def run_users(self, sql: str, parameters: Parameters) -> None:
        """Run a statement of `write_on_success`, or raise `StatementFailed`."""


Work = Callable[[Transaction], Awaitable[T]]


class Database(ABC):
    """Transactions raise `LedgerUnavailable` for trouble that is not the work's own fault."""

    dialect: ClassVar[Dialect]
    shared: ClassVar[bool]  # whether processes on several machines may use it

    # Names this process on its runs and sends. None before `register_owner`, and once it is lost.
    owner: int | None = None

    roles: Roles

    # Committed once for a restored copy, before anything else is written to it.
    on_restore: Work[None] | None = None

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.changes = Changes(self._listen)
        self._closed = False

    def _require_open(self) -> None:
        if self._closed:
            raise LedgerUnavailable("the ledger is closed")

    @abstractmethod
    async def _listen(self) -> None:
        """Pass other processes' announcements to `changes`, until cancelled."""

    @abstractmethod
    async def write(self, work: Work[T]) -> T:
        """Run `work` and commit it durably. It may await nothing but its transaction."""

    @abstractmethod
    async def read(self, work: Work[T]) -> T:
        """Run `work` on one snapshot of the ledger."""

    async def fetch(self, row_type: type[R], name: str, /, **parameters: Any) -> list[R]:
        return await self.read(lambda tx: tx.fetch(row_type, name, **parameters))

    async def rows(self, name: str, /, **parameters: Any) -> list[Row]:
        return await self.read(lambda tx: tx.run(name, **parameters))

    async def values(self, name: str, /, **parameters: Any) -> list[Any]:
        return await self.read(lambda tx: tx.values(name, **parameters))

    @abstractmethod
    async def register_owner(self) -> int:
        """Set `owner` unless it is set, and take the lock that shows it to be alive."""

    @abstractmethod
    async def live_owners(self, owners: Collection[int]) -> set[int]:
        """Those of these owners that still hold their locks."""

    @abstractmethod
    async def apply_schema(self, script: str) -> None:
        """Run the user's `schema`, or raise `StatementFailed`."""

    @abstractmethod
    async def find_damage(self) -> list[str]:
        """Read all the tables and indexes, and return what the database finds wrong with them."""

    @abstractmethod
    async def remove_deleted_bytes(self) -> None:
        """Take what was ever deleted or overwritten out of the files, where that is possible."""

    @abstractmethod
    async def is_copy(self, tx: Transaction) -> bool:
        """Whether this is a restored copy for which `on_restore` is still to be committed."""

    async def _settle_restore(self, tx: Transaction) -> None:
        """If this is a restored copy, do `on_restore`, and mark it as a ledger of its own."""
        if not (self.on_restore and await self.is_copy(tx)):
            return
        await tx.lock(["ledger_mark"])
        if await self.is_copy(tx):  # unless another replica was first
            await self.on_restore(tx)
            await tx.run("renew_mark")
            log.warning(
                "ledger.restored",
                reason="this is a restored copy, so work may have been done since. Unfinished "
                "sends are unsure, and at_most_once runs of unfinished tasks are held",
            )

    @abstractmethod
    async def close(self) -> None: ...


def older_version_is_running(name: str) -> LedgerUnavailable:
    return LedgerUnavailable(
        f"{name} needs an upgrade, but an older a2a-receiver or another program has it open. "
        "Nothing was changed. Stop the older one first"
    )
