"""Running totals, so that nobody has to count a million rows."""

import secrets
from collections.abc import Mapping

from receiver.db.database import Transaction

_SHARD = secrets.randbelow(256)


async def count(
    tx: Transaction, totals: Mapping[str, int], traffic: Mapping[str, int] = {}, now: float = 0
) -> None:
    """Call it last: on PostgreSQL, another replica may be waiting for these rows."""
    rows = [(0, name, value) for name, value in totals.items() if value]
    rows += [(int(now // 60), name, value) for name, value in traffic.items() if value]
    if rows:
        await tx.run("add_counts", counts=sorted(rows), shard=_SHARD)
