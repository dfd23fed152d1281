"""Read-only views of the ledger, for the commands, the dashboard and the metrics.

Lists are paged by cursor, so that every read is short however large the ledger is.
"""

import re
from collections import defaultdict
from typing import Any

from receiver.db.database import Transaction
from receiver.db.text import escape, unescape
from receiver.ledger.report_rows import (
    Failure,
    Page,
    RefusedRow,
    RunRow,
    Summary,
    TaskRow,
    Timeline,
    TimelineRun,
    TimelineUpdate,
    Traffic,
)
from receiver.ledger.runs.model import RunId, RunState
from receiver.ledger.store import Store
from receiver.ledger.stored import read_update
from receiver.protocol.digest import task_key
from receiver.protocol.jsontext import parse

_END = 2**63 - 1
_LONGEST_SEARCH = 4096  # SQLite refuses a LIKE pattern of more than 50,000 bytes


class Reports(Store):
    """Read-only queries."""

    async def summary(self) -> Summary:
        """The ledger in figures. Its cost grows with the unfinished runs, not with the history."""
        now = self._clock.now()

        async def read(tx: Transaction) -> tuple[Any, Any, Any]:
            return (
                await tx.run("report_totals"),
                await tx.run("report_run_counts"),
                await tx.run("report_troubles", now=now),
            )

        total_rows, run_counts, [(due_at, refused, gone)] = await self._db.read(read)
        totals = defaultdict(int, total_rows)
        states = dict.fromkeys(map(str, RunState), 0)
        handlers: dict[str, dict[str, int]] = {}
        for state, handler, count in run_counts:
            states[state] += count
            if state != RunState.DISCARDED:
                handlers.setdefault(handler, {})[state] = count
        states[RunState.SUCCEEDED] = totals["runs"] - sum(states.values())
        age = None if due_at is None else max(0.0, now - due_at)
        return Summary(totals["tasks"], totals["updates"], states, handlers, age, refused, gone)

    async def tasks(
        self,
        *,
        search: str | None = None,
        state: str | None = None,
        source: str | None = None,
        gone: bool = False,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[TaskRow]:
        """Tasks, newest first. `search` is any part of an id or a ref, in either case."""
        pattern = None
        if search:
            pattern = "%" + re.sub("[!%_]", r"!\g<0>", escape(search[:_LONGEST_SEARCH])) + "%"
        rows = await self._db.query(
            "report_tasks",
            pattern=pattern,
            state=escape(state),
            source=escape(source),
            gone=int(gone),
            before=int(before or _END),
            limit=limit + 1,
        )
        items = [_task_row(row) for row in rows[:limit]]
        return Page(items, str(items[-1].number) if len(rows) > limit else None)

    async def sources_of(self, task_id: str) -> list[str]:
        """The sources that have a task with this id. It reads every task: try `timeline` first."""
        return [source for _, source in await self._find(None, task_id)]

    async def has_source(self, source: str) -> bool:
        """Whether a task or a refused body came from this source. It may read every task."""
        return bool(await self._db.query("report_has_source", source=escape(source)))

    async def timeline(
        self, source: str, task_id: str, *, after: int = 0, limit: int = 200
    ) -> Timeline | None:
        """A task's updates in arrival order, with their runs and failed attempts."""
        found = await self._find(source, task_id)
        return await self.timeline_at(found[0][0], after=after, limit=limit) if found else None

    async def timeline_at(
        self, number: int, *, after: int = 0, limit: int = 200
    ) -> Timeline | None:
        """The same by the task's number, which a message without a task has too."""

        async def read(tx: Transaction) -> tuple[Any, Any, Any, Any]:
            updates = await tx.run("report_updates", task=number, after=after, limit=limit)
            last = updates[-1][0] if updates else after
            return (
                await tx.run("report_task", task=number),
                updates,
                await tx.run("report_update_runs", task=number, after=after, last=last),
                await tx.run("report_update_failures", task=number, after=after, last=last),
            )

        task_rows, update_rows, run_rows, failure_rows = await self._db.read(read)
        if not task_rows:
            return None
        task = _task_row(task_rows[0])

        failures = defaultdict(list)
        for seq, handler, attempt, at, error, traceback in failure_rows:
            failures[seq, handler].append(
                Failure(attempt, at, unescape(error), unescape(traceback))
            )
        runs = defaultdict(list)
        for seq, handler, state, attempt, due_at, changed_at in run_rows:
            run_id, failed = str(RunId(number, seq, handler)), failures[seq, handler]
            runs[seq].append(
                TimelineRun(run_id, handler, state, attempt, due_at, changed_at, failed)
            )
        updates = [
            TimelineUpdate(
                seq=seq,
                id=update_id,
                kind=kind,
                state=state,
                stale=bool(stale),
                ambiguous=bool(ambiguous),
                duplicates=copies,
                received_at=at,
                text=read_update(task.source, update_id, stale, ambiguous, payload).text,
                payload=parse(payload),
                runs=runs[seq],
            )
            for seq, update_id, kind, state, stale, ambiguous, copies, at, payload in update_rows
        ]
        more = updates and updates[-1].seq < task.updates
        return Timeline(task, updates, updates[-1].seq if more else None)

    async def runs(
        self,
        *,
        state: str | None = None,
        handler: str | None = None,
        task_id: str | None = None,
        source: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[RunRow]:
        """Runs, those of the newest task first."""
        lowest, cursor = 0, RunId(_END, 0, "")
        if task_id is not None:
            numbers = [number for number, _ in await self._find(source, task_id)]
            if not numbers:
                return Page([], None)
            lowest, cursor = min(numbers), RunId(max(numbers) + 1, 0, "")
        if before:
            cursor = RunId.parse(before)
        rows = await self._db.query(
            "report_runs" if state in (None, RunState.SUCCEEDED) else "report_runs_in_state",
            state=escape(state),
            handler=escape(handler),
            task_id=escape(task_id),
            source=escape(source),
            lowest=lowest,
            task=cursor.task,
            seq=cursor.seq,
            name=escape(cursor.handler),
            limit=limit + 1,
        )
        items = [_run_row(row) for row in rows[:limit]]
        return Page(items, items[-1].id if len(rows) > limit else None)

    async def refused(
        self, *, source: str | None = None, before: str | None = None, limit: int = 50
    ) -> Page[RefusedRow]:
        """The refused bodies that are kept, newest first."""
        rows = await self._db.query(
            "report_refused", source=escape(source), before=int(before or _END), limit=limit + 1
        )
        items = [
            RefusedRow(number, sender, at, unescape(reason), unescape(key), unescape(ref), length)
            for number, sender, at, reason, key, ref, length in rows[:limit]
        ]
        return Page(items, str(items[-1].number) if len(rows) > limit else None)

    async def refused_body(self, number: int) -> bytes | None:
        """A refused body as it arrived, or None once newer ones have pushed it out."""
        rows = await self._db.query("report_refused_body", number=number)
        return bytes(rows[0][0]) if rows else None

    async def traffic(self, *, steps: int = 60, minutes: int = 1) -> list[Traffic]:
        """Deliveries in the last `steps` steps of `minutes` each, oldest first, without gaps."""
        last = int(self._clock.now() // 60)
        first = (last // minutes - steps + 1) * minutes
        rows = await self._db.query("report_traffic", first=first, last=last, step=minutes)
        counts = defaultdict(int, {(step, name): value for step, name, value in rows})
        return [
            Traffic(
                (first + step * minutes) * 60.0,
                counts[step, "accepted"],
                counts[step, "duplicate"],
                counts[step, "refused"],
            )
            for step in range(steps)
        ]

    async def size(self) -> int:
        """The bytes that the ledger takes."""
        [(length,)] = await self._db.query("report_size")
        return int(length)

    async def _find(self, source: str | None, task_id: str) -> list[Any]:
        if source is None:
            return await self._db.query("report_tasks_by_id", task_id=escape(task_id))
        return await self._db.query("report_task_by_key", key=task_key(source, task_id))


def _task_row(row: Any) -> TaskRow:
    number, source, task_id, context_id, ref, state, pruned_at, *times_and_updates = row
    texts = unescape(task_id), unescape(context_id), unescape(ref)
    return TaskRow(number, source, *texts, state, pruned_at is not None, *times_and_updates)


def _run_row(row: Any) -> RunRow:
    task, seq, handler, state, attempt, due_at, changed_at, source, task_id, update_id, error = row
    return RunRow(
        id=str(RunId(task, seq, handler)),
        handler=handler,
        state=state,
        attempt=attempt,
        due_at=due_at,
        changed_at=changed_at,
        source=source,
        task_id=unescape(task_id),
        update_id=update_id,
        error=unescape(error),
    )
