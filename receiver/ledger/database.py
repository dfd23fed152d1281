"""What the ledger needs of a database. SQLite and PostgreSQL differ only behind this."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from receiver.errors import LedgerUnavailable, SetupError
from receiver.ledger.statements import Dialect, migrations

T = TypeVar("T")
Row = Sequence[Any]
Parameters = Sequence[Any] | Mapping[str, Any]

# Senders give up after 5 s, and a delivery may wait for the transaction before its own.
PATIENCE = 2.0
SCHEMA = "a2a_receiver"  # where the tables are on PostgreSQL


class Transaction(Protocol):
    async def run(self, name: str, /, **parameters: Any) -> list[Row]:
        """Run a named statement."""

    async def change(self, name: str, /, **parameters: Any) -> int:
        """Run a named statement, and return how many rows it changed."""

    async def lock(self, keys: Collection[str]) -> None:
        """Wait for these digests' locks. Call it once, so that all are taken in one order."""

    async def try_lock(self, keys: Collection[str]) -> Collection[str]:
        """Take the locks that are free, and return their keys."""

    async def run_users(self, sql: str, parameters: Parameters) -> None:
        """Run a statement of `write_on_success`, or raise `StatementFailed`."""

    async def live_owners(self) -> Collection[int]:
        """The dispatchers that are alive."""

    async def notify(self) -> None:
        """Tell the other dispatchers, on commit, that runs are waiting."""


Work = Callable[[Transaction], Awaitable[T]]


class Database(ABC):
    """Transactions raise `LedgerUnavailable` for trouble that is not the work's own fault."""

    dialect: ClassVar[Dialect]
    shared: ClassVar[bool]  # whether several processes dispatch at once
    poll_interval: ClassVar[float]  # how often to look for other processes' changes

    # Names this process as a dispatcher. None before `lead`, and once the right is lost.
    owner: int | None = None
    # Called when another process has left work, and when `owner` is lost.
    on_change: Callable[[], None] | None = None

    _closed = False

    def _require_open(self) -> None:
        if self._closed:
            raise LedgerUnavailable("the ledger is closed")

    @abstractmethod
    async def write(self, work: Work[T]) -> T:
        """Run `work` and commit it durably. It may await nothing but its transaction."""

    @abstractmethod
    async def read(self, work: Work[T]) -> T:
        """Run `work` on one snapshot of the ledger."""

    async def query(self, name: str, /, **parameters: Any) -> list[Row]:
        return await self.read(lambda tx: tx.run(name, **parameters))

    @abstractmethod
    async def lead(self) -> int | None:
        """Try to become a dispatcher, and return `owner`."""

    @abstractmethod
    async def maintain(self) -> bool:
        """Try to become, or stay, the one process that prunes and reconciles."""

    @abstractmethod
    async def apply_schema(self, script: str) -> None:
        """Run the user's `schema`, or raise `StatementFailed`."""

    @abstractmethod
    async def backup(self, path: Path) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


def missing_migrations(version: int, dialect: Dialect, name: str) -> tuple[str, ...]:
    scripts = migrations(dialect)
    if version > len(scripts):
        raise SetupError(
            f"{name} was written by a newer a2a-receiver: its format is {version}, and this "
            f"version reads up to {len(scripts)}. Upgrade a2a-receiver."
        )
    return scripts[version:]
