"""An open ledger, on either database. Its attributes are the only way to the stored rows."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from receiver.clock import Clock
from receiver.db.database import Database
from receiver.db.opening import open_database
from receiver.ledger.deliveries.entries import Entry, Invalid, Receipt
from receiver.ledger.export import Export
from receiver.ledger.following import Following
from receiver.ledger.health import Health
from receiver.ledger.refused import Refused
from receiver.ledger.reports import Reports
from receiver.ledger.retention import Retention
from receiver.ledger.runs.manual import ManualChanges
from receiver.ledger.runs.model import Subscription
from receiver.ledger.sends import Sends
from receiver.ledger.tasks import Tasks
from receiver.ledger.tokens import Tokens
from receiver.ledger.writer import Writer


class Ledger:
    def __init__(self, db: Database, clock: Clock, subscriptions: Sequence[Subscription]) -> None:
        self.db = db
        self.writer = Writer(db, clock, subscriptions)
        self.clock = clock
        self.changes = db.changes
        self.roles = db.roles
        self.health = Health(db, self.writer)
        self.tasks = Tasks(db)
        self.export = Export(db, self.tasks)
        self.following = Following(db, clock)
        self.manual = ManualChanges(db, clock)
        self.refused = Refused(db, clock)
        self.reports = Reports(db, clock)
        self.retention = Retention(db, clock)
        self.sends = Sends(db, clock)
        self.tokens = Tokens(db, clock)

    def record(self, delivery: Entry | Invalid) -> asyncio.Future[Receipt]:
        """Queue a delivery. The future resolves once it is on disk."""
        return self.writer.record(delivery)

    async def backup(self, path: str | Path) -> None:
        await self.db.backup(Path(path))

    async def flush(self) -> None:
        """Commit what is queued, and accept no more."""
        await self.writer.close()
        await self.health.close()


@asynccontextmanager
async def open_ledger(
    location: str, clock: Clock, subscriptions: Sequence[Subscription] = (), *, create: bool = True
) -> AsyncIterator[Ledger]:
    async with AsyncExitStack() as stack:
        db = await open_database(location, create=create)
        stack.push_async_callback(db.close)
        ledger = Ledger(db, clock, subscriptions)
        stack.push_async_callback(ledger.flush)
        yield ledger
