"""Read-only views of the ledger, for the commands, the dashboard and the metrics.

Lists are paged by cursor, so that every read is short however large the ledger is.
"""

from collections import defaultdict
from functools import partial

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.db.text import search_pattern
from receiver.ledger.reports.refused import recording_file
from receiver.ledger.reports.rows import (
    Page,
    RefusedRow,
    RunRow,
    Summary,
    TaskRow,
    Timeline,
    Traffic,
)
from receiver.ledger.reports.timeline import read_timeline, readable_task
from receiver.ledger.runs.model import RunId, RunState
from receiver.ledger.store import Store
from receiver.protocol.digest import task_key

_END = 2**63 - 1


class _Total(Struct):
    name: str
    total: int


class _RunCount(Struct):
    state: str
    handler: str
    runs: int


class _Problems(Struct):
    oldest_due_at: float | None
    refused: int
    gone: int


class _TaskNumber(Struct):
    number: int
    source: str


class _StoredRun(Struct):
    task: int
    seq: int
    handler: str
    state: str
    attempt: int
    due_at: float
    changed_at: float
    source: str
    task_id: str | None
    update_id: str | None
    error: str | None


class _TrafficCount(Struct):
    step: int
    name: str
    total: int


class Reports(Store):
    async def summary(self) -> Summary:
        """The ledger in figures. Its cost grows with the unfinished runs, not with the history."""
        return await self._db.read(partial(_read_summary, self._clock.now()))

    async def tasks(
        self,
        *,
        search: str | None = None,
        state: str | None = None,
        source: str | None = None,
        topic: str | None = None,
        gone: bool = False,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[TaskRow]:
        """Tasks, newest first. `search` is any part of an id or a ref, in either case."""
        rows = await self._db.fetch(
            TaskRow,
            "report_tasks",
            pattern=search_pattern(search, self._db.dialect) if search else None,
            state=state,
            source=source,
            topic=topic,
            gone=int(gone),
            before=int(before or _END),
            limit=limit + 1,
        )
        items = [readable_task(row) for row in rows[:limit]]
        return Page(items, str(items[-1].number) if len(rows) > limit else None)

    async def sources_of(self, task_id: str) -> list[str]:
        """The sources that have a task with this id. It reads every task: try `timeline` first."""
        return [task.source for task in await self._find(None, task_id)]

    async def has_source(self, source: str) -> bool:
        """Whether a task or a refused body came from this source. It may read every task."""
        return bool(await self._db.values("report_has_source", source=source))

    async def timeline(
        self, source: str, task_id: str, *, after: int = 0, limit: int = 200
    ) -> Timeline | None:
        """A task's updates and notices in arrival order, with their runs and failed attempts."""
        found = await self._find(source, task_id)
        return await self.timeline_at(found[0].number, after=after, limit=limit) if found else None

    async def timeline_at(
        self, number: int, *, after: int = 0, limit: int = 200
    ) -> Timeline | None:
        """The same by the task's number, which a message without a task has too."""
        return await self._db.read(lambda tx: read_timeline(tx, number, after, limit))

    async def runs(
        self,
        *,
        state: str | None = None,
        handler: str | None = None,
        task_id: str | None = None,
        source: str | None = None,
        overdue: bool = False,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[RunRow]:
        """Runs, those of the newest task first. `overdue`: those that could start and have not."""
        lowest, cursor = 0, RunId(task=_END, seq=0, handler="")
        if task_id is not None:
            numbers = [task.number for task in await self._find(source, task_id)]
            if not numbers:
                return Page([], None)
            lowest, cursor = min(numbers), RunId(task=max(numbers) + 1, seq=0, handler="")
        if before:
            cursor = RunId.parse(before)
        name = "report_runs" if state in (None, RunState.SUCCEEDED) else "report_runs_in_state"
        name = "report_overdue_runs" if overdue else name
        filters = {"state": state, "handler": handler, "task_id": task_id, "source": source}
        runs = await self._runs(name, cursor, lowest, limit + 1, **filters)
        return Page(runs[:limit], runs[limit - 1].id if len(runs) > limit else None)

    async def run(self, run_id: RunId) -> RunRow | None:
        """One run, or None."""
        just_after = RunId(task=run_id.task, seq=run_id.seq + 1, handler="")
        found = await self._runs("report_runs", just_after, run_id.task, 1, handler=run_id.handler)
        return found[0] if found and found[0].id == str(run_id) else None

    async def count_runs(self, *, state: str, handler: str | None = None) -> dict[str, int]:
        """How many runs each handler has in a state other than `succeeded`."""
        return {
            count.handler: count.runs
            for count in await self._db.fetch(_RunCount, "report_run_counts")
            if count.state == state and handler in (None, count.handler)
        }

    async def refused(
        self, *, source: str | None = None, before: str | None = None, limit: int = 50
    ) -> Page[RefusedRow]:
        """The refused bodies that are kept, newest first."""
        rows = await self._db.fetch(
            RefusedRow,
            "report_refused",
            source=source,
            before=int(before or _END),
            limit=limit + 1,
        )
        items = rows[:limit]
        return Page(items, str(items[-1].number) if len(rows) > limit else None)

    async def refused_body(self, number: int) -> bytes | None:
        """A refused body as it arrived, or None once newer ones have pushed it out."""
        bodies = await self._db.values("report_refused_body", number=number)
        return bytes(bodies[0]) if bodies else None

    async def refused_file(self, number: int) -> tuple[str, bytes] | None:
        """The name and content of a payload file that replays a refused body, once it is mended."""
        page = await self.refused(before=str(min(number + 1, _END)), limit=1)
        body = await self.refused_body(number)
        if body is None or [row.number for row in page.items] != [number]:
            return None
        return recording_file(page.items[0], body)

    async def traffic(self, *, steps: int = 60, minutes: int = 1) -> list[Traffic]:
        """Deliveries in the last `steps` steps of `minutes` each, oldest first, without gaps."""
        last = int(self._clock.now() // 60)
        first = (last // minutes - steps + 1) * minutes
        rows = await self._db.fetch(
            _TrafficCount, "report_traffic", first=first, last=last, step=minutes
        )
        counts = defaultdict(int, {(row.step, row.name): row.total for row in rows})
        return [
            Traffic(
                start=(first + step * minutes) * 60.0,
                accepted=counts[step, "accepted"],
                duplicate=counts[step, "duplicate"],
                refused=counts[step, "refused"],
            )
            for step in range(steps)
        ]

    async def size(self) -> int:
        """The bytes that the ledger takes."""
        [size] = await self._db.values("report_size")
        return int(size)

    async def _runs(
        self, statement: str, before: RunId, lowest_task: int, limit: int, **filters: str | None
    ) -> list[RunRow]:
        rows = await self._db.fetch(
            _StoredRun,
            statement,
            lowest=lowest_task,
            task=before.task,
            seq=before.seq,
            name=before.handler,
            now=self._clock.now(),
            limit=limit,
            **{key: filters.get(key) for key in ("state", "handler", "task_id", "source")},
        )
        return [_run_row(row) for row in rows]

    async def _find(self, source: str | None, task_id: str) -> list[_TaskNumber]:
        if source is None:
            return await self._db.fetch(_TaskNumber, "report_tasks_by_id", task_id=task_id)
        return await self._db.fetch(
            _TaskNumber, "report_task_by_key", key=task_key(source, task_id)
        )


async def _read_summary(now: float, tx: Transaction) -> Summary:
    totals = defaultdict(
        int, {row.name: row.total for row in await tx.fetch(_Total, "report_totals")}
    )
    states = dict.fromkeys(map(str, RunState), 0)
    handlers: dict[str, dict[str, int]] = {}
    for count in await tx.fetch(_RunCount, "report_run_counts"):
        states[count.state] += count.runs
        if count.state != RunState.DISCARDED:
            handlers.setdefault(count.handler, {})[count.state] = count.runs
    states[RunState.SUCCEEDED] = totals["runs"] - sum(states.values())
    [problems] = await tx.fetch(_Problems, "report_problems", now=now)
    due_at = problems.oldest_due_at
    return Summary(
        tasks=totals["tasks"],
        updates=totals["updates"],
        runs=states,
        handlers=handlers,
        oldest_due_age=None if due_at is None else max(0.0, now - due_at),
        refused=problems.refused,
        gone=problems.gone,
    )


def _run_row(run: _StoredRun) -> RunRow:
    return RunRow(
        id=str(RunId(task=run.task, seq=run.seq, handler=run.handler)),
        handler=run.handler,
        state=run.state,
        attempt=run.attempt,
        due_at=run.due_at,
        changed_at=run.changed_at,
        source=run.source,
        task_id=run.task_id,
        update_id=run.update_id,
        error=run.error,
    )
