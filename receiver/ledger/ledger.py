"""An open ledger, on either database. Its attributes are the only way to the stored rows."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from receiver.db.database import Database
from receiver.db.opening import open_database
from receiver.errors import SetupError, StatementFailed
from receiver.ledger.commit import Commits
from receiver.ledger.deliveries.entries import Entry, Receipt
from receiver.ledger.reports.export import Export
from receiver.ledger.reports.refused import Refused
from receiver.ledger.reports.reports import Reports
from receiver.ledger.runs.handlers import Subscriptions
from receiver.ledger.runs.manual import ManualChanges
from receiver.ledger.runs.model import Policy
from receiver.ledger.runs.recovery import Dispatchers
from receiver.ledger.sends.batches import Batches
from receiver.ledger.sends.enqueued import EnqueuedRows
from receiver.ledger.sends.outbox import Outbox
from receiver.ledger.sends.tokens import Tokens
from receiver.ledger.tasks.following import Following
from receiver.ledger.tasks.loading import Tasks
from receiver.ledger.tasks.reading import TaskResults
from receiver.ledger.upkeep.erase import Eraser
from receiver.ledger.upkeep.health import Health
from receiver.ledger.upkeep.integrity import Integrity
from receiver.ledger.upkeep.restore import Restores
from receiver.ledger.upkeep.retention import Retention
from receiver.util.clock import Clock


class Ledger:
    def __init__(self, db: Database, clock: Clock, policies: Sequence[Policy]) -> None:
        self.db = db
        self.runs = Subscriptions(db, clock)
        self.runs.own = tuple(policies)
        self.commits = Commits(db, clock, self.runs)
        self.clock = clock
        self.changes = db.changes
        self.roles = db.roles
        self.health = Health(db, self.commits.writer)
        self.tasks = Tasks(db)
        self.export = Export(db, self.tasks)
        self.following = Following(db, clock, self.commits.notify)
        self.manual = ManualChanges(db, clock)
        self.refused = Refused(db, clock)
        self.reports = Reports(db, clock)
        self.results = TaskResults(db, clock)
        self.eraser = Eraser(db, clock)
        self.integrity = Integrity(db, clock)
        self.restores = Restores(db, clock)
        db.on_restore = self.restores.hold_unfinished_work
        self.retention = Retention(db, clock)
        self.dispatchers = Dispatchers(db, clock)
        self.sends = Outbox(db, clock, self.commits.notify)
        self.enqueued = EnqueuedRows(db, clock, self.sends)
        self.batches = Batches(db, clock, self.commits.notify)
        self.tokens = Tokens(db, clock)

    def record(self, delivery: Entry) -> asyncio.Future[Receipt]:
        """Queue a delivery. The future resolves once it is on disk."""
        return self.commits.writer.submit(delivery, size=len(delivery.body))

    async def apply_schema(self, script: str) -> None:
        """Run the `schema` of a `Receiver`."""
        try:
            await self.db.apply_schema(script)
        except StatementFailed as error:
            raise SetupError(f"Receiver(schema=...) failed: {error}") from None

    async def flush(self) -> None:
        """Commit what is queued, and accept no more."""
        await self.sends.close()
        await self.commits.writer.close()
        await self.health.close()
        await self.dispatchers.leave()


@asynccontextmanager
async def open_ledger(
    location: str, clock: Clock, policies: Sequence[Policy] = (), *, create: bool = True
) -> AsyncIterator[Ledger]:
    async with AsyncExitStack() as stack:
        db = await open_database(location, create=create)
        stack.push_async_callback(db.close)
        ledger = Ledger(db, clock, policies)
        stack.push_async_callback(ledger.flush)
        yield ledger
