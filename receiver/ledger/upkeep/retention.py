"""Pruning, in steps small enough that deliveries go on between them."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from receiver.db.database import Row, Transaction
from receiver.ledger.counts import count
from receiver.ledger.runs.transitions import delete_runs
from receiver.ledger.store import Store
from receiver.logs import log
from receiver.settings import Settings

_STEP = 200
_UNFINISHED, _ENDED, _PRUNED = range(3)  # ledger_tasks.stage
_SHORTEST_JUMP = 120.0  # seconds. Background pruning runs at least once a minute.


class Pruned(Struct, frozen=True):
    payloads: int  # tasks whose payloads went
    tasks: int  # tasks that are forgotten


class Retention(Store):
    """Deletes what is older than the retention periods."""

    async def prune(self, settings: Settings) -> Pruned:
        """Prune by the clock as it is. This is for someone who asks for it."""
        now = self._clock.now()
        await self._db.write(lambda tx: tx.run("note_pruning", clock_at=now, trusted_at=now))
        return await self._prune(settings, now)

    async def prune_forever(self, settings: Settings) -> None:
        while True:
            pruned = await self.prune_unattended(settings)
            if pruned.payloads or pruned.tasks:
                log.info("ledger.pruned", payloads=pruned.payloads, tasks=pruned.tasks)
            await asyncio.sleep(min(60.0, max(1.0, settings.keep_payloads / 10)))

    async def prune_unattended(self, settings: Settings) -> Pruned:
        """Prune by a time that follows a jump of the clock only gradually.

        Between two prunings, at most a tenth of `keep_payloads` counts as having passed. A clock
        that stays ahead, as after a long stop, is caught up with at twice its speed.
        """
        now = self._clock.now()
        longest_gap = max(_SHORTEST_JUMP, settings.keep_payloads / 10)

        async def advance(tx: Transaction) -> tuple[float, float]:
            found = await tx.run("last_pruning") or await tx.run("newest_task_time")
            clock_at, trusted_at = found[0] if found else (now, now)
            gap = max(0.0, now - clock_at)
            trusted = min(now, trusted_at + 2 * min(gap, longest_gap))
            # Never stored lower, so that a clock that was briefly behind delays nothing.
            await tx.run("note_pruning", clock_at=now, trusted_at=max(trusted, trusted_at))
            return trusted, gap

        trusted, gap = await self._db.write(advance)
        if gap > longest_gap and trusted < now:
            log.warning(
                "ledger.pruning_delayed",
                seconds=round(now - trusted),
                reason="the clock has jumped. If it is right, `receiver prune` catches up",
            )
        return await self._prune(settings, trusted)

    async def _prune(self, settings: Settings, now: float) -> Pruned:
        old_keys = now - settings.keep_keys
        payloads = await self._prune_stage(_ENDED, now - settings.keep_payloads, forget=False)
        tasks = await self._prune_stage(_PRUNED, old_keys, forget=True)
        tasks += await self._prune_stage(_UNFINISHED, old_keys, forget=True)
        for statement, before in {
            "prune_requests": now - settings.keep_payloads,
            "prune_sends": old_keys,
            "prune_batches": old_keys,
            "prune_unused_tokens": old_keys,
            "prune_traffic": old_keys,
        }.items():
            while await self._db.write(partial(_delete_some, statement, before)) == _STEP:
                pass
        return Pruned(payloads=payloads, tasks=tasks)

    async def _prune_stage(self, stage: int, before: float, *, forget: bool) -> int:
        pruned, time, number = 0, 0.0, 0
        while old := await self._db.rows(
            "old_tasks",
            stage=stage,
            before=before,
            after_time=time,
            after_number=number,
            limit=_STEP,
        ):
            time, number, _ = old[-1]
            step = partial(_prune_tasks, old, before, self._clock.now(), forget)
            pruned += await self._db.write(step)
        return pruned


async def delete_payloads(tx: Transaction, tasks: Sequence[int], now: float) -> Counter[str]:
    """Delete all of some tasks but what recognises duplicates. Returns the change of the totals.

    A run that is running stays.
    """
    totals = Counter(
        updates=-await tx.change("prune_updates", tasks=tasks),
        runs=-await delete_runs(tx, tasks),
    )
    for statement in ("prune_details", "mark_pruned"):
        await tx.run(statement, tasks=tasks, now=now)
    return totals


async def _delete_some(statement: str, before: float, tx: Transaction) -> int:
    deleted = await tx.change(statement, before=before, limit=_STEP)
    if statement == "prune_sends":
        await count(tx, Counter(sends=-deleted))
    return deleted


async def _prune_tasks(
    old: Sequence[Row], before: float, now: float, forget: bool, tx: Transaction
) -> int:
    await tx.lock([key for _, _, key in old])
    candidates = [number for _, number, _ in old]
    prunable = await tx.run("prunable_tasks", tasks=candidates, before=before)
    numbers = [number for number, _ in prunable]
    totals = await delete_payloads(tx, numbers, now)
    if forget:
        totals["tasks"] = -sum(is_task for _, is_task in prunable)
        for statement in ("prune_facts", "prune_sender_keys", "prune_tokens", "prune_tasks"):
            await tx.run(statement, tasks=numbers)
    await count(tx, totals)
    return len(numbers)
