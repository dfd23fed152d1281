"""Read-only views of the ledger, for the commands, the dashboard and the metrics.

Lists are paged by cursor, so that every read is short however large the ledger is.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial

from receiver.db.database import Transaction
from receiver.db.text import search_pattern
from receiver.ledger.reports.refused import recording_file
from receiver.ledger.reports.rows import (
    END,
    TASK_PROBLEMS,
    Page,
    RefusedRow,
    RunRow,
    Summary,
    TaskRow,
    Timeline,
    Traffic,
    numbered_page,
)
from receiver.ledger.reports.sends import SendReports
from receiver.ledger.reports.timeline import read_updates
from receiver.ledger.runs.model import RunId, RunState
from receiver.ledger.sends.model import SendState
from receiver.ledger.store import Store
from receiver.protocol.digest import task_key


class Reports(Store):
    @property
    def sends(self) -> SendReports:
        return SendReports(self._db, self._clock)

    async def summary(self) -> Summary:
        """The ledger in figures. Its cost grows with what is unfinished, not with the history."""
        return await self._db.read(partial(_read_summary, self._clock.now()))

    async def tasks(
        self,
        *,
        search: str | None = None,
        state: str | None = None,
        source: str | None = None,
        topic: str | None = None,
        problems: Collection[str] = (),
        silent: float | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[TaskRow]:
        """Tasks, newest first. `search` is any part of an id or a ref, in either case.

        `problems` are keys of `TASK_PROBLEMS`, and `silent` is the seconds since the last new
        update. Either one leaves out the tasks that have ended.
        """
        now = self._clock.now()
        rows = await self._tasks(
            "report_unfinished_task_page" if problems or silent is not None else "report_task_page",
            pattern=search_pattern(search, self._db.dialect) if search else None,
            state=state,
            source=source,
            topic=topic,
            silent_since=None if silent is None else now - silent,
            now=now,
            before=int(before or END),
            limit=limit + 1,
            **{name: int(name in problems) for name in TASK_PROBLEMS},
        )
        return numbered_page(rows, limit)

    async def find(self, task_id: str, sources: Iterable[str] | None = None) -> list[TaskRow]:
        """The tasks with this id in these sources. Without `sources`, it reads every task."""
        if sources is None:
            return await self._tasks("report_tasks_by_id", task_id=task_id)
        keys = [task_key(source, task_id) for source in sources]
        return await self._tasks("report_tasks_by_key", keys=keys)

    async def has_source(self, source: str) -> bool:
        """Whether a task, a send or a refused body has this source. It may read them all."""
        return bool(await self._db.values("report_has_source", source=source))

    async def timeline(
        self, source: str, task_id: str, *, after: int = 0, limit: int = 200
    ) -> Timeline | None:
        """A task's updates and notices in arrival order, with their runs and failed attempts."""
        found = await self.find(task_id, [source])
        return await self.timeline_at(found[0].number, after=after, limit=limit) if found else None

    async def timeline_at(
        self, number: int, *, after: int = 0, limit: int = 200
    ) -> Timeline | None:
        """The same by the task's number, which a message without a task has too."""

        async def read(tx: Transaction) -> Timeline | None:
            found = await tx.fetch(TaskRow, "report_tasks", numbers=[number], now=self._clock.now())
            if not found:
                return None
            updates = await read_updates(tx, found[0], after, limit)
            has_more = updates and updates[-1].seq < found[0].updates
            return Timeline(found[0], updates, updates[-1].seq if has_more else None)

        return await self._db.read(read)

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
        """Runs, those of the newest task first. `overdue`: those that could start and have not.

        `state` may list several states other than `succeeded`, with commas between them.
        """
        lowest, cursor = 0, RunId(task=END, seq=0, handler="")
        if task_id is not None:
            if not (tasks := await self.find(task_id, None if source is None else [source])):
                return Page([], None)
            lowest, cursor = tasks[-1].number, RunId(task=tasks[0].number + 1, seq=0, handler="")
        if before:
            cursor = RunId.parse(before)
        filters = {"handler": handler, "task_id": task_id, "source": source, "lowest": lowest}
        filters |= {"task": cursor.task, "seq": cursor.seq, "name": cursor.handler}
        state = state or ("pending,retrying" if overdue else None)

        async def read(tx: Transaction) -> list[RunRow]:
            page = partial(tx.run, now=self._clock.now(), limit=limit + 1, **filters)
            if state is None or state == RunState.SUCCEEDED:
                rows = await page("report_run_page", state=state)
            else:
                rows = []
                for each in set(state.split(",")):
                    rows += await page("report_run_page_in_state", state=each, overdue=int(overdue))
                if "," in state:
                    rows.sort(key=lambda row: (row[0], row[2], row[1]), reverse=True)
            ids = [RunId(*row) for row in rows[: limit + 1]]
            found = {run.id: run for run in await tx.fetch(RunRow, "report_runs", ids=ids)}
            return [found[str(run_id)] for run_id in ids]

        runs = await self._db.read(read)
        return Page(runs[:limit], runs[limit - 1].id if len(runs) > limit else None)

    async def run(self, run_id: RunId) -> RunRow | None:
        return next(iter(await self._db.fetch(RunRow, "report_runs", ids=[run_id])), None)

    async def count_runs(self, *, state: str, handler: str | None = None) -> dict[str, int]:
        """How many runs each handler has in a state other than `succeeded`."""
        counts = await self._db.rows("report_run_counts")
        return {
            name: runs for its, name, runs in counts if its == state and handler in (None, name)
        }

    async def refused(
        self,
        *,
        number: int | None = None,
        source: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[RefusedRow]:
        """The refused bodies that are kept, newest first."""
        filters = {"number": number, "source": source, "before": int(before or END)}
        rows = await self._db.fetch(RefusedRow, "report_refused", limit=limit + 1, **filters)
        return numbered_page(rows, limit)

    async def refused_file(self, number: int) -> tuple[str, bytes] | None:
        """The name and content of a payload file that replays a refused body, once it is mended."""
        rows = (await self.refused(number=number)).items
        bodies = await self._db.values("report_refused_body", number=number)
        return recording_file(rows[0], bytes(bodies[0])) if rows and bodies else None

    async def traffic(self, *, steps: int = 60, minutes: int = 1) -> list[Traffic]:
        """Deliveries in the last `steps` steps of `minutes` each, oldest first, without gaps."""
        last = int(self._clock.now() // 60)
        first = (last // minutes - steps + 1) * minutes
        rows = await self._db.rows("report_traffic", first=first, last=last, step=minutes)
        counts = Counter({(step, name): total for step, name, total in rows})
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

    async def _tasks(self, statement: str, **parameters: object) -> list[TaskRow]:
        """The tasks whose numbers a statement gives."""

        async def read(tx: Transaction) -> list[TaskRow]:
            numbers = await tx.values(statement, **parameters)
            return await tx.fetch(TaskRow, "report_tasks", numbers=numbers, now=self._clock.now())

        return await self._db.read(read)


async def _read_summary(now: float, tx: Transaction) -> Summary:
    totals = Counter({row[0]: row[1] for row in await tx.run("report_totals")})
    runs = dict.fromkeys(map(str, RunState), 0)
    handlers: dict[str, dict[str, int]] = {}
    for state, handler, count in await tx.run("report_run_counts"):
        runs[state] += count
        if state != RunState.DISCARDED:
            handlers.setdefault(handler, {})[state] = count
    runs[RunState.SUCCEEDED] = totals["runs"] - sum(runs.values())
    [(due_at, refused)] = await tx.run("report_problems", now=now)
    [(gone, overdue, unfollowed, questions)] = await tx.run("report_task_problems", now=now)
    sends = dict.fromkeys(map(str, SendState), 0)
    sends.update((state, count) for state, count in await tx.run("report_send_counts"))
    sends[SendState.SENT] = totals["sends"] - sum(sends.values())
    [queued_at] = await tx.values("report_oldest_queued")
    return Summary(
        tasks=totals["tasks"],
        updates=totals["updates"],
        runs=runs,
        handlers=handlers,
        oldest_due_age=None if due_at is None else max(0.0, now - due_at),
        refused=refused,
        sends=sends,
        oldest_queued_age=None if queued_at is None else max(0.0, now - queued_at),
        gone=gone,
        overdue=overdue,
        unfollowed=unfollowed,
        questions=questions,
    )
