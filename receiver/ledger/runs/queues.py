"""The order of a task's runs.

One handler's open runs on one task form a queue, and only its first run is marked `ready`. The
search for work looks at ready runs alone, so the runs behind them cost it nothing.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from receiver.db.database import Row, Transaction
from receiver.ledger.runs.model import Policy, RunState
from receiver.ledger.runs.rows import AttemptRow

Queue = tuple[int, str]  # a task's number and a handler


class OpenRun(Struct):
    """A run that is pending, running or retrying."""

    task_number: int
    seq: int
    handler: str
    due_at: float
    deferred: int = 0  # 1: it is pending, but waits until `due_at`
    state: str = RunState.PENDING
    attempt: int = 0
    used: int = 0  # attempts that have counted against `max_attempts`
    extra: int = 0  # 1: a redelivery has caused the next attempt, so it does not count
    ready: int = 0  # 1: it is marked as the first of its queue
    interruptions: int = 0
    isolated: int = 0

    def is_due(self, now: float) -> bool:
        # A pending run is due whatever the clock says, since replicas' clocks may differ.
        return self.due_at <= now or (self.state == RunState.PENDING and not self.deferred)


class NewRun(OpenRun):
    """A run that has no row yet. If it can start at once, its row is written as `running`."""

    update: AttemptRow | None = None  # if given, its attempt need not read this back


class Queues:
    """The open runs of some tasks, while a transaction holds those tasks' locks."""

    def __init__(self, runs: list[OpenRun]) -> None:
        self._runs = runs
        self._firsts = {(run.task_number, run.handler): run for run in reversed(runs)}
        busy = {run.task_number for run in runs if run.state == RunState.RUNNING}
        # A task runs one attempt at a time, so only these could start.
        self.candidates = [run for run in self._firsts.values() if run.task_number not in busy]

    @classmethod
    async def load(
        cls, tx: Transaction, tasks: Collection[int], handlers: Iterable[str], new: Sequence[NewRun]
    ) -> "Queues":
        stored = await tx.fetch(OpenRun, "open_runs", tasks=list(tasks), handlers=list(handlers))
        return cls(sorted([*stored, *new], key=attrgetter("seq")))

    def waiting_tasks(self, starting: Mapping[int, OpenRun]) -> set[int]:
        """The tasks that have further open runs than the one that starts."""
        return {run.task_number for run in self._runs if starting.get(run.task_number) is not run}

    async def store(
        self,
        tx: Transaction,
        now: float,
        starting: Mapping[int, OpenRun] = {},
        owner: int | None = None,
        policies: Mapping[str, Policy] = {},
    ) -> None:
        """Add the new runs, mark the first of each queue, and start the runs in `starting`."""
        added: list[Row] = []
        marked: list[Row] = []
        started: list[Row] = []
        for run in self._runs:
            key = (run.task_number, run.seq, run.handler)
            if starting.get(run.task_number) is run:
                policy = policies[run.handler]
                terms = (owner, policy.max_attempts, int(policy.at_most_once))
                if isinstance(run, NewRun):
                    added.append((*key, 0, run.due_at, "running", 1, 0, *terms))
                else:
                    started.append((*key, *terms))
                continue
            is_first = self._firsts[run.task_number, run.handler] is run
            ready = int(is_first and run.state != RunState.RUNNING)
            if isinstance(run, NewRun):
                added.append(
                    (*key, run.deferred, run.due_at, "pending", 0, ready, None, None, None)
                )
            elif ready != run.ready:
                marked.append((*key, ready))
        for statement, rows in (
            ("add_runs", added),
            ("set_ready", marked),
            ("start_attempts", started),
        ):
            if rows:
                await tx.run(statement, runs=rows, now=now)
