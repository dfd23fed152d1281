"""An open ledger, on either database."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from receiver.clock import Clock
from receiver.errors import LedgerUnavailable, SetupError
from receiver.ledger.database import Database, Transaction
from receiver.ledger.loading import TaskLoader
from receiver.ledger.runs import Subscription
from receiver.ledger.task_draft import read_memory
from receiver.ledger.writer import Writer
from receiver.protocol.digest import task_key
from receiver.protocol.identity.knowledge import Memory
from receiver.protocol.model import Task
from receiver.settings.values import is_postgres


class Ledger:
    def __init__(self, db: Database, clock: Clock, subscriptions: Sequence[Subscription]) -> None:
        self.db = db
        self.clock = clock
        self.writer = Writer(db, clock, subscriptions)
        self.tasks = TaskLoader(db)
        self._probing: asyncio.Task[str | None] | None = None

    async def load_task(self, source: str, task_id: str) -> Task | None:
        return await self.tasks.load(task_key(source, task_id))

    async def update_count(self, source: str, task_id: str) -> int:
        return (await self._memory(source, task_id)).seq

    async def current_status_seq(self, source: str, task_id: str) -> int | None:
        current = (await self._memory(source, task_id)).current
        return current.seq if current else None

    async def _memory(self, source: str, task_id: str) -> Memory:
        rows = await self.db.query("task_by_key", key=task_key(source, task_id))
        return read_memory(rows[0][5]) if rows else Memory()

    async def trouble(self) -> str | None:
        """Why a delivery could not be committed now, found by committing something."""
        # Callers share one probe, so that probes cannot queue up in front of deliveries.
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        return await asyncio.shield(self._probing)

    async def _probe(self) -> str | None:
        # A nearly full disk may take a small commit and no delivery, so after a failure the
        # probe has to be as large as one.
        size = 64 * 1024 if self.writer.trouble else 0

        async def probe(tx: Transaction) -> None:
            await tx.run("add_probe", padding="." * size)
            await tx.run("remove_probe")

        try:
            await self.db.write(probe)
        except LedgerUnavailable as error:
            return str(error)
        return None

    async def backup(self, path: str | Path) -> None:
        await self.db.backup(Path(path))

    async def flush(self) -> None:
        """Finish what is queued, and take no more."""
        await self.writer.close()
        if self._probing:
            await asyncio.wait([self._probing])


@asynccontextmanager
async def open_ledger(
    location: str, clock: Clock, subscriptions: Sequence[Subscription] = (), *, create: bool = True
) -> AsyncIterator[Ledger]:
    db = await open_database(location, create=create)
    try:
        ledger = Ledger(db, clock, subscriptions)
        try:
            yield ledger
        finally:
            await ledger.flush()
    finally:
        await db.close()


async def open_database(location: str, *, create: bool = True) -> Database:
    if is_postgres(location):
        try:
            from receiver.ledger.postgres import Postgres
        except ModuleNotFoundError as error:
            if error.name != "asyncpg":
                raise
            raise SetupError(
                "a PostgreSQL ledger needs its driver: install the extra a2a-receiver[postgres]"
            ) from None
        return await Postgres.open(location, create)
    if "://" in location or location == ":memory:":
        raise SetupError("the ledger must be the path of a SQLite file, or a postgresql:// URL")
    from receiver.ledger.sqlite import Sqlite

    return await Sqlite.open(location, create)
