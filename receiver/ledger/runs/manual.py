"""What an operator does to runs. It goes page by page, so a running sidecar keeps answering."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

from msgspec import Struct

from receiver.db.database import Row, Transaction
from receiver.db.text import escape
from receiver.ledger.counts import count
from receiver.ledger.runs.model import DISCARDABLE, RETRIABLE, RunId, RunState, Subscription
from receiver.ledger.runs.scheduling import schedule
from receiver.ledger.store import Store

_PAGE = 250


class Selection(Struct, frozen=True, kw_only=True):
    """The runs that match everything that is given."""

    ids: Sequence[RunId] = ()
    state: RunState | None = None
    handler: str | None = None
    task_id: str | None = None
    source: str | None = None


class Mended(Struct, frozen=True):
    changed: int
    skipped: dict[RunState, int]  # selected, but in a state that the change does not apply to
    missing: list[RunId]


class ManualChanges(Store):
    """Retries, discards and backfills runs."""

    async def retry(self, selection: Selection, force: bool = False) -> Mended:
        states = RETRIABLE | {RunState.SUCCEEDED} if force else RETRIABLE
        return await self._mend(selection, states, "retry_runs")

    async def discard(self, selection: Selection) -> Mended:
        return await self._mend(selection, DISCARDABLE, "discard_runs")

    async def backfill(self, subscription: Subscription, since: float | None = None) -> int:
        """Give a handler runs for the stored updates that it has none for. Returns how many."""
        added, task, seq = 0, 0, 0
        while rows := await self._db.query(
            "backfill_candidates", after_task=task, after_seq=seq, since=since or 0.0, limit=_PAGE
        ):
            task, seq = rows[-1][:2]
            if wanted := [row for row in rows if subscription.matches(*row[3:])]:
                keys, updates = {row[2] for row in wanted}, [row[:2] for row in wanted]
                added += await self._change(
                    keys, "backfill_runs", adds=True, updates=updates, handler=subscription.name
                )
        return added

    async def _mend(
        self, selection: Selection, states: Collection[RunState], statement: str
    ) -> Mended:
        changed = 0
        skipped: Counter[RunState] = Counter()
        missing = set(selection.ids)
        async for rows in self._select(selection, states):
            missing -= {RunId(*row[:3]) for row in rows}
            skipped.update(RunState(row[3]) for row in rows if row[3] not in states)
            if wanted := [row for row in rows if row[3] in states]:
                changed += await self._change({row[4] for row in wanted}, statement, runs=wanted)
        return Mended(changed, dict(skipped), sorted(missing))

    async def _select(
        self, selection: Selection, states: Collection[RunState]
    ) -> AsyncIterator[Sequence[Row]]:
        filters = {
            name: escape(getattr(selection, name)) for name in ("handler", "task_id", "source")
        }
        ids = sorted(set(selection.ids))
        for start in range(0, len(ids), _PAGE):
            rows = await self._db.query("runs_by_id", ids=ids[start : start + _PAGE], **filters)
            yield [row for row in rows if selection.state in (None, row[3])]
        if ids:
            return
        # One task's runs, and the running ones, are few enough to say that they were left alone.
        wanted = list(RunState) if selection.task_id else [*states, RunState.RUNNING]
        if selection.state:
            wanted = [selection.state]
        task, seq, handler = 0, 0, ""
        while rows := await self._db.query(
            "select_runs",
            after_task=task,
            after_seq=seq,
            after_handler=handler,
            states=wanted,
            limit=_PAGE,
            **filters,
        ):
            task, seq, handler = rows[-1][:3]
            yield rows

    async def _change(
        self, task_keys: Collection[str], statement: str, adds: bool = False, **given: Any
    ) -> int:
        async def work(tx: Transaction) -> int:
            now = self._clock.now()
            await tx.lock(task_keys)
            rows = await tx.run(statement, now=now, **given)
            lines = {(task, handler) for task, handler in rows}
            await tx.run("unready_pending", lines=list(lines))
            await schedule(tx, lines, now)
            await count(tx, {"runs": len(rows) * adds})
            return len(rows)

        return await self._db.write(work)
