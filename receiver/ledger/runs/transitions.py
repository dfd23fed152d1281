"""Every change of a run's state. Nothing but this module and its SQL writes `ledger_runs`.

    (none)             -> pending     add, add_for_topic, add_missing, notify
    pending, retrying  -> running     store, for the runs that claiming.py has chosen
    running            -> any other   finish
    retrying, failed   -> retrying    redeliver
    any but running    -> pending, retrying or discarded, by an operator: change_by_hand
    any but running    -> (none)      delete_runs

Each method notes the queues that it has touched, and `store` marks their first runs as `ready`.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from receiver.db.database import Row, Transaction
from receiver.ledger.counts import count
from receiver.ledger.runs.handlers import Subscribers, read_subscribers
from receiver.ledger.runs.model import (
    NEEDS_OPERATOR,
    RUNS_TOPIC,
    UNFINISHED,
    NewRun,
    OpenRun,
    Outcome,
    Policy,
    Route,
    RunState,
    UpdateRow,
)
from receiver.ledger.runs.notices import failure_notice, store_notice
from receiver.ledger.runs.plan import ClaimRequest, Queues
from receiver.ledger.sends.model import NewSend
from receiver.ledger.sends.outbox import queue_sends
from receiver.ledger.tasks.notice import Notice

_FAILURES_KEPT = 50
# Deliveries wait while users' statements run. So after this many seconds, a transaction leaves
# the remaining outcomes to the next one.
_STATEMENTS_BUDGET = 0.25
_CLOCK_SKEW = 2.0  # seconds by which replicas' clocks may differ

_UpdateId = tuple[int, int]  # a task's number and a seq


class Transitions:
    """The changes that one transaction makes to runs. The caller locks their tasks.

    It ends with `close`, or with `claiming.claim`, which also starts attempts.
    """

    def __init__(self, tx: Transaction, now: float, own: tuple[Policy, ...] = ()) -> None:
        self.tx = tx
        self.now = now
        self.totals: defaultdict[str, int] = defaultdict(int)
        self._own = own
        self._subscribers: Subscribers | None = None
        self._new: list[NewRun] = []
        self._touched: set[tuple[int, str]] = set()  # queues, by task number and handler

    @property
    def has_touched_queues(self) -> bool:
        return bool(self._touched)

    async def subscribers(self) -> Subscribers:
        if self._subscribers is None:
            self._subscribers = await read_subscribers(self.tx, self._own)
        return self._subscribers

    def add(self, update: UpdateRow, not_before: float | None = None) -> None:
        """Give a new update a run for each of its subscribers, which must have been read."""
        assert self._subscribers
        task, due_at = update.task_number, max(self.now, not_before or 0)
        for handler in self._subscribers.handlers_for(update.route):
            run = NewRun(task, update.seq, handler, due_at, int(due_at > self.now), update=update)
            self._new.append(run)
            self._touched.add((task, handler))
            self.totals["runs"] += 1

    async def add_for_topic(
        self, task: int, source: str, topic: str | None, held: Mapping[int, float]
    ) -> None:
        """Add the runs that a task's stored updates lack because they came before its topic.

        `held` says, by seq, until when an update's runs wait.
        """
        handlers_for, runs = (await self.subscribers()).handlers_for, []
        for seq, kind, state, stale in await self.tx.run("stored_routes", task=task):
            without = handlers_for(Route(source, None, kind, state, bool(stale)))
            for handler in handlers_for(Route(source, topic, kind, state, bool(stale))):
                if handler not in without:
                    runs.append((task, seq, handler, held.get(seq, 0.0)))
        if runs:
            await self.add_missing(runs)

    async def add_missing(self, runs: Iterable[tuple[int, int, str, float]]) -> int:
        """Add runs, as (task, seq, handler, not before), for stored updates that lack them."""
        rows = [(*run, max(self.now, not_before)) for *run, not_before in runs]
        added = await self.tx.run("add_missing_runs", runs=rows, now=self.now)
        self.totals["runs"] += len(added)
        return await self._reopened(added)

    async def notify(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            if row := await store_notice(self.tx, notice, await self.subscribers(), self.now):
                self.totals["updates"] += 1
                self.add(row)

    async def release(self, task: int, at: float | None = None) -> None:
        """Let the runs that wait for a task's result start now, or at a time before theirs."""
        if at is None:
            handlers = await self.tx.values("release_runs", task=task, now=self.now)
        else:
            handlers = await self.tx.values("hasten_runs", task=task, due_at=at)
        self._touched.update((task, handler) for handler in handlers)

    async def redeliver(self, updates: Collection[_UpdateId]) -> dict[_UpdateId, str]:
        """Give the failed and retrying runs of these updates an attempt now.

        Returns what the answer to each duplicate says of its runs.
        """
        states: defaultdict[_UpdateId, set[str]] = defaultdict(set)
        for new in self._new:
            states[new.task_number, new.seq].add(new.state)
        woken = []
        stored = await self.tx.run("runs_of_updates", updates=list(updates))
        for task, seq, handler, state in stored:
            states[task, seq].add(state)
            if state in (RunState.RETRYING, RunState.FAILED):
                woken.append((task, seq, handler))
                self._touched.add((task, handler))
        if woken:
            await self.tx.run("wake_runs", runs=woken, now=self.now)
        return {update: _summary(states[update]) for update in updates}

    async def change_by_hand(
        self,
        change: Literal["retry", "discard"],
        runs: Sequence[tuple[int, int, str, str]],
        attempt: int | None,
        unchanged_since: float | None,
    ) -> int:
        """Change those runs, as (task, seq, handler, state), that are as the operator saw them."""
        changed = await self.tx.run(
            f"{change}_runs",
            runs=runs,
            attempt=attempt,
            unchanged_since=math.inf if unchanged_since is None else unchanged_since,
            now=self.now,
        )
        return await self._reopened(changed)

    async def finish(self, outcomes: Sequence[Outcome]) -> list[bool]:
        """Store outcomes, with their `write_on_success` statements, errors and failure notices.

        Returns a flag for each outcome that was tried, which is False if a recovery has taken
        over its run. If the statements are slow, the last outcomes are not tried.
        """
        if any(outcome.writes for outcome in outcomes):
            stored, deadline = [], time.monotonic() + _STATEMENTS_BUDGET
            for outcome in outcomes:
                stored += await self._end_attempts([outcome])
                writes = outcome.writes if stored[-1] else ()
                if sends := [each for each in writes if isinstance(each, NewSend)]:
                    await queue_sends(self.tx, sends, self.now)
                for each in writes:
                    if not isinstance(each, NewSend):
                        await self.tx.run_users(*each)
                if time.monotonic() > deadline:
                    break
        else:
            stored = await self._end_attempts(outcomes)
        finished = [each for each, is_stored in zip(outcomes, stored, strict=False) if is_stored]
        self.tx.announce(*[each.attempt.task_key for each in finished])
        if failed := [each for each in finished if each.error is not None]:
            await self._keep_errors(failed)
            await self.notify(
                failure_notice(each)
                for each in failed
                # The failure of an `on_failure` handler raises no further one.
                if each.state in NEEDS_OPERATOR and each.attempt.kind != "failure"
            )
        return stored

    async def queues(self, more_tasks: Iterable[int] = ()) -> Queues:
        """The queues of the tasks that were touched, and of some more."""
        tasks = {task for task, _ in self._touched}.union(more_tasks)
        tasks -= {run.task_number for run in self._new if run.seq == 1}  # which have no rows yet
        stored = []
        if tasks:
            handlers = {*(await self.subscribers()).newest, *[name for _, name in self._touched]}
            stored = await self.tx.fetch(
                OpenRun, "open_runs", tasks=list(tasks), handlers=list(handlers)
            )
        return Queues([*stored, *self._new])

    async def store(
        self,
        queues: Queues,
        starting: Mapping[int, OpenRun] = {},
        request: ClaimRequest | None = None,
    ) -> None:
        """Write the new runs, mark the first of each queue, and start runs, by task number."""
        added: list[Row] = []
        marked: list[Row] = []
        started: list[Row] = []
        for run in queues.runs:
            key = (run.task_number, run.seq, run.handler)
            if request and starting.get(run.task_number) is run:
                policy = request.policies[run.handler]
                terms = (request.owner, policy.max_attempts, int(policy.at_most_once))
                if isinstance(run, NewRun):
                    added.append((*key, 0, run.due_at, "running", 1, 0, *terms))
                else:
                    started.append((*key, *terms))
                continue
            ready = int(queues.is_ready(run))
            if isinstance(run, NewRun):
                no_terms = (None, None, None)
                added.append((*key, run.deferred, run.due_at, "pending", 0, ready, *no_terms))
            elif ready != run.ready:
                marked.append((*key, ready))
        for name, rows in (("add_runs", added), ("set_ready", marked), ("start_attempts", started)):
            if rows:
                await self.tx.run(name, runs=rows, now=self.now)

    async def close(self, totals: bool = True) -> None:
        """Store the changes and wake the dispatchers. With `totals`, also add to the counts."""
        queues = await self.queues()
        await self.store(queues)
        if queues.candidates:
            self.tx.announce(RUNS_TOPIC)
        if totals:
            await count(self.tx, self.totals)

    async def _reopened(self, queues: Sequence[Row]) -> int:
        """These queues have a run that may be before the one that was their first."""
        if distinct := {(task, handler) for task, handler in queues}:
            await self.tx.run("unready_pending", queues=list(distinct))
            self._touched |= distinct
        return len(queues)

    async def _end_attempts(self, outcomes: Sequence[Outcome]) -> list[bool]:
        rows = [
            (
                each.attempt.run.task,
                each.attempt.run.seq,
                each.attempt.run.handler,
                each.attempt.number,
                each.attempt.owner,
                each.state,
                each.used,
                each.due_at,
                each.interruptions,
                int(each.isolated),
            )
            for each in outcomes
        ]
        changed = await self.tx.run("finish_attempts", outcomes=rows, now=self.now)
        has_more = {row[:4]: row[4] for row in changed}
        for task, seq, handler, number, _, state, *_ in rows:
            if state is RunState.RETRYING or has_more.get((task, seq, handler, number)):
                self._touched.add((task, handler))
        return [row[:4] in has_more for row in rows]

    async def _keep_errors(self, failed: Sequence[Outcome]) -> None:
        rows = []
        for outcome in failed:
            run, number = outcome.attempt.run, outcome.attempt.number
            rows.append((run.task, run.seq, run.handler, number, outcome.error, outcome.traceback))
        await self.tx.run("add_failures", failures=rows, now=self.now)
        for task, seq, handler, number, *_ in rows:
            if number > _FAILURES_KEPT:
                await self.tx.run(
                    "trim_failures", task=task, seq=seq, handler=handler, keep=_FAILURES_KEPT
                )


def _summary(states: set[str]) -> str:
    if states & NEEDS_OPERATOR:
        return "failed"
    return "pending" if states & UNFINISHED else "succeeded"


async def follow_clock_back(tx: Transaction, now: float) -> None:
    """Keep waiting runs from waiting longer because the clock has been set back."""
    if await tx.change("follow_clock_back", now=now, future=now + _CLOCK_SKEW):
        tx.announce(RUNS_TOPIC)


async def delete_runs(tx: Transaction, tasks: Collection[int]) -> int:
    """Delete these tasks' runs, except running ones, and their errors. Returns how many runs."""
    await tx.run("delete_failures", tasks=list(tasks))
    return await tx.change("delete_runs", tasks=list(tasks))


async def hold_after_restore(tx: Transaction) -> None:
    """Mark the tasks on which the original ledger may have run handlers since the backup.

    On those, each run of an `at_most_once` handler is held when its turn comes, until an operator
    retries it. That includes the runs of updates that are not in the backup.
    """
    await tx.run("mark_restored_tasks")
    await tx.run("withdraw_approvals")
