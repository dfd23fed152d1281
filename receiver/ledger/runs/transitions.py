"""Every change of a run's state. No other module writes `ledger_runs`."""

from collections import Counter, defaultdict
from collections.abc import Collection

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.runs.model import WOKEN_BY_REDELIVERY, Route, RunState, answer_outcome
from receiver.ledger.runs.queues import NewRun, Queue
from receiver.ledger.runs.rows import AttemptRow as UpdateRow
from receiver.ledger.runs.subscribers import Subscribers

__all__ = ["Transitions", "UpdateRow", "delete_runs", "hold_after_restore"]


class _RunRow(Struct, array_like=True):
    task: int
    seq: int
    handler: str
    state: str


class Transitions:
    """The changes that one transaction makes to runs. The caller locks their tasks."""

    def __init__(self, tx: Transaction, now: float, subscribers: Subscribers) -> None:
        self._tx = tx
        self._now = now
        self._subscribers = subscribers
        self.new: list[NewRun] = []
        self.queues: set[Queue] = set()
        self.totals: Counter[str] = Counter()

    def add(self, update: UpdateRow, not_before: float | None = None) -> None:
        """-> pending, for each handler that subscribes to a new update."""
        due_at = max(self._now, not_before or 0)
        for handler in self._subscribers.handlers_for(update.route):
            self.totals["runs"] += 1
            self.new.append(
                NewRun(
                    update.task_number,
                    update.seq,
                    handler,
                    due_at,
                    deferred=int(due_at > self._now),
                    update=update,
                )
            )

    async def add_for_topic(
        self, task: int, source: str, topic: str | None, held: dict[int, float]
    ) -> None:
        """-> pending, for the stored updates that arrived before their task's topic did."""
        runs = []
        for seq, kind, state, stale in await self._tx.run("stored_routes", task=task):
            without, with_topic = (
                self._subscribers.handlers_for(
                    Route(source=source, topic=each, kind=kind, state=state, stale=bool(stale))
                )
                for each in (None, topic)
            )
            due_at = max(self._now, held.get(seq, 0))
            runs += [(task, seq, name, due_at) for name in with_topic if name not in without]
        added = await self._tx.run("add_missing_runs", runs=runs, now=self._now)
        self.totals["runs"] += len(added)
        self.queues.update((task, handler) for task, handler in added)

    async def release(self, task: int, at: float | None = None) -> None:
        """Let the runs that wait for a task's result start now, or at an earlier time."""
        if at is None:
            handlers = await self._tx.values("release_runs", task=task, now=self._now)
        else:
            handlers = await self._tx.values("hasten_runs", task=task, due_at=at)
        self.queues.update((task, handler) for handler in handlers)

    async def redeliver(self, updates: Collection[tuple[int, int]]) -> dict[tuple[int, int], str]:
        """retrying, failed -> retrying now. Returns how each update's runs stood."""
        states: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
        for new in self.new:
            states[new.task_number, new.seq].add(new.state)
        stored = await self._tx.fetch(_RunRow, "runs_of_updates", updates=list(updates))
        for run in stored:
            states[run.task, run.seq].add(run.state)
        if woken := [run for run in stored if run.state in WOKEN_BY_REDELIVERY]:
            await self._tx.run("wake_runs", runs=woken, now=self._now)
            self.queues.update((run.task, run.handler) for run in woken)
        if reopened := [(run.task, run.handler) for run in woken if run.state == RunState.FAILED]:
            await self._tx.run("unready_pending", queues=reopened)
        return {update: answer_outcome(states[update]) for update in updates}


async def delete_runs(tx: Transaction, tasks: Collection[int]) -> int:
    """Delete these tasks' runs, except running ones, and their errors. Returns how many runs."""
    await tx.run("delete_failures", tasks=list(tasks))
    return await tx.change("delete_runs", tasks=list(tasks))


async def hold_after_restore(tx: Transaction) -> None:
    """Mark the tasks on which the original ledger may have run handlers since the backup."""
    await tx.run("mark_restored_tasks")
    await tx.run("withdraw_approvals")
