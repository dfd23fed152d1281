"""Which runs start now, and when to look again. Nothing here does I/O.

One handler's open runs on one task form a queue. Only the first run of a queue can start, and only
while no attempt is under way on its task.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from receiver.ledger.runs.model import Attempt, OpenRun, Policy, RunState

# Commits are not frequent enough to start each attempt of a high rate by itself. So a handler may
# start together the attempts of this many seconds.
_RATE_WINDOW = 0.02
# A next start that is further ahead than this was set under another clock or rate, and is ignored.
_MAX_CLOCK_SKEW = 60.0


class ClaimRequest(Struct, frozen=True, kw_only=True):
    """What a dispatcher can run."""

    owner: int
    lock_number: int  # the request is void once this lock is lost
    policies: Mapping[str, Policy]  # in registration order
    slots: int  # including those in use
    isolated_slots: int  # for attempts that must run alone
    under_way: frozenset[Attempt]
    turns: Mapping[str, int]  # higher for a handler that has started an attempt more recently
    scan: bool  # whether to search the whole ledger, and not only the tasks of this commit


class Claim(Struct, kw_only=True):
    """The attempts that a commit has started, and when to look for more."""

    attempts: list[Attempt] = []
    scanned: bool = False
    backlog: bool = False  # due runs may be waiting for an attempt to end
    more: bool = False  # due runs are left that another scan could start now
    next_due_at: float = math.inf  # of the runs that were seen waiting for a time


class Queues:
    """The queues of some tasks. Of each, `runs` has at least the first pending run."""

    def __init__(self, runs: Iterable[OpenRun]) -> None:
        self.runs = sorted(runs, key=attrgetter("seq"))
        self._firsts = {(run.task_number, run.handler): run for run in reversed(self.runs)}
        busy = {run.task_number for run in self.runs if run.state == RunState.RUNNING}
        self.candidates = [run for run in self._firsts.values() if run.task_number not in busy]

    def is_ready(self, run: OpenRun) -> bool:
        """A scan looks at ready runs alone, so the runs behind them cost it nothing."""
        return self._firsts[run.task_number, run.handler] is run and run.state != RunState.RUNNING


class Plan:
    """What one transaction may start: free slots, and each handler's concurrency and rate."""

    def __init__(self, request: ClaimRequest, ended: Collection[Attempt], now: float) -> None:
        self.claim = Claim(scanned=request.scan)
        self.closed: set[str] = set()  # handlers that are paused, or locked by another replica
        self.next_starts: dict[str, float] = {}  # of the handlers that have a rate
        self._request = request
        self._policies = request.policies
        self._now = now
        self.slots, self.isolated_slots = request.slots, request.isolated_slots
        self._running = dict.fromkeys(request.policies, 0)
        for attempt in request.under_way.difference(ended):
            self._count(attempt.run.handler, attempt.isolated)

    def limit(self, handler: str, running: int, next_start: float) -> None:
        """Tell what all processes together have used of a handler's concurrency and rate."""
        self._running[handler] = running
        if rate := self._policies[handler].rate:
            earliest = self._now - max(0.0, _RATE_WINDOW - 1 / rate)
            is_outdated = next_start > self._now + 1 / rate + _MAX_CLOCK_SKEW
            self.next_starts[handler] = earliest if is_outdated else max(next_start, earliest)

    def is_open(self, handler: str) -> bool:
        return handler in self._policies and handler not in self.closed

    def allowance(self, handler: str) -> float:
        """How many more attempts an open handler's own limits allow now."""
        policy = self._policies[handler]
        allowed = policy.concurrency - self._running[handler] if policy.concurrency else math.inf
        if policy.rate:
            ahead = self._now - self.next_starts[handler]
            allowed = min(allowed, 1 + math.floor(ahead * policy.rate))
        return max(allowed, 0)

    def choose(self, candidates: Sequence[OpenRun]) -> dict[int, OpenRun]:
        """The runs to start, by task number. `claim` learns what the others are waiting for.

        Each free slot goes to the handler with the fewest attempts under way, and among equals to
        the one whose last turn is longest ago. So one handler's backlog does not starve the others.
        """
        startable = [
            run
            for run in candidates
            if run.is_due(self._now)
            and self.allowance(run.handler)
            and (not run.isolated or self.isolated_slots > 0)
        ]
        waiting: defaultdict[str, deque[OpenRun]] = defaultdict(deque)
        for run in sorted(self._next_of_each_task(startable), key=attrgetter("due_at")):
            waiting[run.handler].append(run)
        chosen, turns = {}, self._request.turns
        while waiting:
            handler = min(waiting, key=lambda name: (self._running[name], turns.get(name, 0)))
            if self._can_start(run := waiting[handler].popleft()):
                self._take(run)
                chosen[run.task_number] = run
            if not waiting[handler]:
                del waiting[handler]
        for run in candidates:
            if run.task_number not in chosen:
                self.note_waiting(run)
        return chosen

    def note_waiting(self, run: OpenRun) -> None:
        """Record in `claim` what a run that has not started is waiting for."""
        due_at = self._now if run.is_due(self._now) else run.due_at
        due_at = max(due_at, self.next_starts.get(run.handler, 0.0))
        if due_at > self._now:
            self.claim.next_due_at = min(self.claim.next_due_at, due_at)
        elif self._can_start(run):
            self.claim.more = True
        else:
            self.claim.backlog = True

    def _next_of_each_task(self, due: list[OpenRun]) -> Iterable[OpenRun]:
        """A task's runs go in arrival order, and then in their handlers' registration order."""
        ranks = {name: rank for rank, name in enumerate(self._policies)}
        nexts: dict[int, OpenRun] = {}
        for run in sorted(due, key=lambda run: (run.seq, ranks[run.handler])):
            first = nexts.setdefault(run.task_number, run)
            # A retry goes after a run that has waited longer. Otherwise a run that is always due
            # again at once would keep its task's other handlers waiting.
            if first.state == RunState.RETRYING and run.due_at < first.due_at:
                nexts[run.task_number] = run
        return nexts.values()

    def _can_start(self, run: OpenRun) -> bool:
        slots = self.isolated_slots if run.isolated else self.slots
        return slots > 0 and self.allowance(run.handler) > 0

    def _take(self, run: OpenRun) -> None:
        self._count(run.handler, bool(run.isolated))
        if rate := self._policies[run.handler].rate:
            self.next_starts[run.handler] += 1 / rate

    def _count(self, handler: str, isolated: bool) -> None:
        self._running[handler] = self._running.get(handler, 0) + 1
        if isolated:
            self.isolated_slots -= 1
        else:
            self.slots -= 1
