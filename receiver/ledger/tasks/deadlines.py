"""The deadlines of unfinished tasks."""

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.store import Store


class Deadline(Struct, frozen=True):
    key: str
    task_id: str
    due_at: float


class DeadlineStore(Store):
    async def earliest(self, source: str, limit: int) -> list[Deadline]:
        """The deadlines that have not fired yet, including those that have passed."""
        return await self._db.fetch(Deadline, "next_deadlines", source=source, limit=limit)

    async def mark_overdue(self, key: str, tx: Transaction) -> bool:
        """True at most once for a task, however many processes try."""
        return bool(await tx.change("mark_overdue", key=key, now=self._clock.now()))
