"""What an operator does to runs. It goes page by page, so a running sidecar keeps answering."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.runs.model import (
    DISCARDABLE,
    RETRIABLE,
    RUNS_TOPIC,
    RoutedRow,
    RunId,
    RunState,
    Subscription,
)
from receiver.ledger.runs.transitions import Transitions
from receiver.ledger.store import Store

_PAGE = 250


class Selection(Struct, frozen=True, kw_only=True):
    """The runs that match everything that is given."""

    ids: Sequence[RunId] = ()
    state: RunState | None = None
    handler: str | None = None
    task_id: str | None = None
    source: str | None = None
    attempt: int | None = None
    unchanged_since: float | None = None  # a time, such as when the operator last saw the runs


class ChangedRuns(Struct, frozen=True, kw_only=True):
    changed: int
    skipped: dict[RunState, int]  # selected, but in a state that the change does not apply to
    missing: list[RunId]


class Backfilled(Struct, frozen=True, kw_only=True):
    runs: int
    pruned_tasks: int  # that the handler might have wanted, but whose updates are deleted


class _SelectedRow(Struct):
    task_number: int
    seq: int
    handler: str
    state: str
    task_key: str

    @property
    def id(self) -> RunId:
        return RunId(self.task_number, self.seq, self.handler)


class ManualChanges(Store):
    """Retries, discards and backfills runs, and pauses handlers."""

    async def retry(self, selection: Selection, force: bool = False) -> ChangedRuns:
        states = RETRIABLE | {RunState.SUCCEEDED} if force else RETRIABLE
        return await self._change_selected(selection, states, "retry")

    async def discard(self, selection: Selection) -> ChangedRuns:
        return await self._change_selected(selection, DISCARDABLE, "discard")

    async def pause(self, handler: str) -> None:
        """Start no more of the handler's attempts. Those under way go on."""
        await self._set_paused(handler, True)

    async def resume(self, handler: str) -> None:
        await self._set_paused(handler, False)

    async def backfill(self, subscription: Subscription, since: float | None = None) -> Backfilled:
        """Give a handler runs for the stored updates that it has none for."""
        added, task, seq, since = 0, 0, 0, since or 0.0
        while rows := await self._db.fetch(
            RoutedRow, "stored_updates", after_task=task, after_seq=seq, since=since, limit=_PAGE
        ):
            task, seq = rows[-1].task_number, rows[-1].seq
            if wanted := [row for row in rows if subscription.wants(row.route)]:
                runs = [(row.task_number, row.seq, subscription.name, 0.0) for row in wanted]
                added += await self._change(wanted, partial(Transitions.add_missing, runs=runs))
        [pruned] = await self._db.values(
            "count_pruned_tasks",
            since=since,
            source=subscription.source,
            topic=subscription.topic,
        )
        return Backfilled(runs=added, pruned_tasks=pruned)

    async def _set_paused(self, handler: str, paused: bool) -> None:
        async def work(tx: Transaction) -> None:
            await tx.run("set_paused", name=handler, paused=int(paused))
            tx.announce(RUNS_TOPIC)

        await self._db.write(work)

    async def _change_selected(
        self,
        selection: Selection,
        states: Collection[RunState],
        change: Literal["retry", "discard"],
    ) -> ChangedRuns:
        changed = 0
        skipped: Counter[RunState] = Counter()
        missing = set(selection.ids)
        async for rows in self._select(selection, states):
            missing -= {row.id for row in rows}
            skipped.update(RunState(row.state) for row in rows if row.state not in states)
            if wanted := [row for row in rows if row.state in states]:
                apply = partial(
                    Transitions.change_by_hand,
                    change=change,
                    runs=[(row.task_number, row.seq, row.handler, row.state) for row in wanted],
                    attempt=selection.attempt,
                    unchanged_since=selection.unchanged_since,
                )
                changed += await self._change(wanted, apply)
        return ChangedRuns(changed=changed, skipped=dict(skipped), missing=sorted(missing))

    async def _select(
        self, selection: Selection, states: Collection[RunState]
    ) -> AsyncIterator[Sequence[_SelectedRow]]:
        filters = {name: getattr(selection, name) for name in ("handler", "task_id", "source")}
        ids = sorted(set(selection.ids))
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            rows = await self._db.fetch(_SelectedRow, "runs_by_id", ids=page, **filters)
            yield [row for row in rows if selection.state in (None, row.state)]
        if ids:
            return
        # One task's runs, and the running ones, are few enough to report as left alone.
        wanted = list(RunState) if selection.task_id else [*states, RunState.RUNNING]
        if selection.state:
            wanted = [selection.state]
        after = RunId(0, 0, "")
        while rows := await self._db.fetch(
            _SelectedRow,
            "select_runs",
            after_task=after.task,
            after_seq=after.seq,
            after_handler=after.handler,
            states=wanted,
            limit=_PAGE,
            **filters,
        ):
            after = rows[-1].id
            yield rows

    async def _change(
        self,
        rows: Sequence[RoutedRow | _SelectedRow],
        apply: Callable[[Transitions], Awaitable[int]],
    ) -> int:
        task_keys = {row.task_key for row in rows}

        async def work(tx: Transaction) -> int:
            await tx.lock(task_keys)
            runs = Transitions(tx, self._clock.now())
            changed = await apply(runs)
            await runs.close()
            tx.announce(*task_keys)
            return changed

        return await self._db.write(work)
