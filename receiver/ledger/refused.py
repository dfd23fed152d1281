"""Deleting refused bodies that have been dealt with."""

from collections.abc import Collection

from receiver.db.database import Transaction
from receiver.db.text import escape
from receiver.ledger.store import Store


class Refused(Store):
    """Deletes refused bodies."""

    async def clear(self, numbers: Collection[int], source: str | None) -> set[int]:
        """Delete those with these numbers, or all if none is given. Returns the numbers deleted."""

        async def work(tx: Transaction) -> set[int]:
            name = escape(source)
            if numbers:
                rows = await tx.run("clear_refused_by_number", numbers=list(numbers), source=name)
            else:
                rows = await tx.run("clear_refused", source=name)
            return {number for (number,) in rows}

        return await self._db.write(work)
