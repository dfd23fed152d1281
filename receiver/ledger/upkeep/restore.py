"""What a restored copy does about the work that the original may have done since the backup."""

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.runs.transitions import hold_after_restore
from receiver.ledger.sends.outbox import doubt_restored_sends
from receiver.ledger.store import Store


class Restored(Struct, frozen=True):
    at: float | None  # when it was taken into use. None: nothing has been written to it yet


class Restores(Store):
    async def last(self) -> Restored | None:
        """None if this ledger was never restored."""

        async def read(tx: Transaction) -> Restored | None:
            if await self._db.is_copy(tx):
                return Restored(at=None)
            (at,) = await tx.values("last_restore")
            return None if at is None else Restored(at=at)

        return await self._db.read(read)

    async def hold_unfinished_work(self, tx: Transaction) -> None:
        await hold_after_restore(tx)
        await doubt_restored_sends(tx, self._clock.now())
        await tx.run("note_restore", now=self._clock.now())
