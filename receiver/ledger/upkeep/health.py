"""Finding out whether the ledger can commit, for `/readyz`."""

import asyncio

from receiver.db.database import Database, Transaction
from receiver.errors import LedgerUnavailable
from receiver.ledger.writer import Writer


class Health:
    def __init__(self, db: Database, writer: Writer) -> None:
        self._db = db
        self._writer = writer
        self._probing: asyncio.Task[str | None] | None = None

    @property
    def last_error(self) -> str | None:
        """Why the last batch could not be committed. None if it was."""
        return self._writer.last_error

    async def probe(self) -> str | None:
        """Commit a test write. Returns the reason if that fails."""
        # Callers share one probe, so that probes cannot queue up in front of deliveries.
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        return await asyncio.shield(self._probing)

    async def close(self) -> None:
        if self._probing:
            await asyncio.wait([self._probing])

    async def _probe(self) -> str | None:
        # A nearly full disk may accept a small commit and still refuse a delivery. So after a
        # failure, the probe is as large as a delivery.
        size = 64 * 1024 if self.last_error else 0

        async def probe(tx: Transaction) -> None:
            await tx.run("add_probe", padding="." * size)
            await tx.run("remove_probe")

        try:
            await self._db.write(probe)
        except LedgerUnavailable as error:
            return str(error)
        return None
