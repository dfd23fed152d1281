"""Pruning, in steps small enough that deliveries go on between them."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from receiver.db.database import Row, Transaction
from receiver.ledger.counts import count
from receiver.ledger.store import Store
from receiver.settings import Settings

_STEP = 200
_UNFINISHED, _ENDED, _PRUNED = range(3)
_KEYS = ("prune_facts", "prune_sender_keys", "prune_tokens", "prune_tasks")


class Pruned(Struct, frozen=True):
    payloads: int  # tasks whose payloads went
    tasks: int  # tasks that are forgotten


class Retention(Store):
    """Deletes what is older than the retention periods."""

    async def prune(self, settings: Settings) -> Pruned:
        now = self._clock.now()
        old_keys = now - settings.keep_keys
        payloads = await self._sweep(_ENDED, now - settings.keep_payloads, forget=False)
        tasks = await self._sweep(_PRUNED, old_keys, forget=True)
        tasks += await self._sweep(_UNFINISHED, old_keys, forget=True)
        for statement in ("prune_unused_tokens", "prune_sends", "prune_traffic"):
            while await self._db.write(partial(_expire, statement, old_keys)) == _STEP:
                pass
        return Pruned(payloads, tasks)

    async def _sweep(self, stage: int, before: float, *, forget: bool) -> int:
        pruned, time, number = 0, 0.0, 0
        while rows := await self._db.query(
            "old_tasks",
            stage=stage,
            before=before,
            after_time=time,
            after_number=number,
            limit=_STEP,
        ):
            time, number, _ = rows[-1]
            pruned += await self._db.write(partial(_step, rows, before, self._clock.now(), forget))
        return pruned


async def _expire(statement: str, before: float, tx: Transaction) -> int:
    return await tx.change(statement, before=before, limit=_STEP)


async def _step(
    old: Sequence[Row], before: float, now: float, forget: bool, tx: Transaction
) -> int:
    await tx.lock([key for _, _, key in old])
    rows = await tx.run("prunable_tasks", tasks=[number for _, number, _ in old], before=before)
    tasks = [number for number, _ in rows]
    totals = {
        "updates": -await tx.change("prune_updates", tasks=tasks),
        "runs": -await tx.change("prune_runs", tasks=tasks),
        "tasks": -sum(is_task for _, is_task in rows) if forget else 0,
    }
    for statement in ("prune_details", "prune_failures", *(_KEYS if forget else ["mark_pruned"])):
        await tx.run(statement, tasks=tasks, now=now)
    await count(tx, totals)
    return len(tasks)
