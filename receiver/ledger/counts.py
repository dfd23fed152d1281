"""Running totals, so that reports need not count the rows."""

import secrets
from collections.abc import Mapping

from receiver.db.database import Transaction

_SHARD = secrets.randbelow(
    256
)  # replicas add to different rows, so they seldom wait for each other


async def count(
    tx: Transaction, totals: Mapping[str, int], traffic: Mapping[str, int] = {}, now: float = 0
) -> None:
    """Call this last in a transaction, since it locks rows that another replica may need."""
    rows = [(0, name, value) for name, value in totals.items() if value]
    rows += [(int(now // 60), name, value) for name, value in traffic.items() if value]
    if rows:
        await tx.run("add_counts", counts=sorted(rows), shard=_SHARD)
