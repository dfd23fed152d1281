"""Runs: their states, the handlers that they are for, and their attempts."""

import random
import re
from enum import StrEnum
from typing import Self

from msgspec import Struct

from receiver.db.database import Parameters
from receiver.errors import SetupError
from receiver.ledger.sends.model import NewSend
from receiver.ledger.tasks.notice import NOTICES
from receiver.ledger.tasks.stored import StoredUpdate

NOTICE_KINDS = tuple(NOTICES)  # the kinds of row in ledger_updates that are not A2A
RUNS_TOPIC = "runs"  # announced when a commit leaves runs that a dispatcher should look at

# The `due_at` of an interrupted run, which goes before all others.
DUE_FIRST = 0.0
_MAX_DELAY = 3600.0


class RunState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    RETRYING = "retrying"
    FAILED = "failed"
    REJECTED = "rejected"
    HELD = "held"
    DISCARDED = "discarded"


UNFINISHED = frozenset({RunState.PENDING, RunState.RUNNING, RunState.RETRYING})
NEEDS_OPERATOR = frozenset({RunState.FAILED, RunState.REJECTED, RunState.HELD})
RETRIABLE = NEEDS_OPERATOR | {RunState.RETRYING, RunState.DISCARDED}
DISCARDABLE = NEEDS_OPERATOR | {RunState.RETRYING, RunState.PENDING}


class RunId(Struct, frozen=True, order=True, array_like=True):
    task: int  # the task's number
    seq: int
    handler: str

    def __str__(self) -> str:
        return f"{self.task}.{self.seq}.{self.handler}"

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,18})\.(.+)", text)
        if match is None or not text.isprintable():
            raise SetupError(f"{text!r} is not a run id, such as 12.3.refund; see `receiver runs`")
        return cls(int(match[1]), int(match[2]), match[3])


class Route(Struct, frozen=True):
    """The facts about an update that decide which handlers get it."""

    source: str
    topic: str | None
    kind: str
    state: str | None = None
    stale: bool = False


class RoutedRow(Struct):
    """The first columns of a row about a stored update."""

    task_number: int
    seq: int
    task_key: str
    source: str
    topic: str | None
    kind: str
    state: str | None
    stale: int

    @property
    def route(self) -> Route:
        return Route(self.source, self.topic, self.kind, self.state, bool(self.stale))


class UpdateRow(RoutedRow):
    """All that an attempt needs of its update and task."""

    task_id: str | None
    traceparent: str | None
    id: str
    ambiguous: int
    payload: str | None
    restored: int = 0  # 1: its task was unfinished in the backup that this ledger comes from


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
    approved: int = 0  # 1: an operator has retried it since the last restore

    def is_due(self, now: float) -> bool:
        # A pending run is due whatever the clock says, since replicas' clocks may differ.
        return self.due_at <= now or (self.state == RunState.PENDING and not self.deferred)


class NewRun(OpenRun, kw_only=True):
    """A run that has no row yet. If it can start at once, its row is written as `running`."""

    update: UpdateRow


class Subscription(Struct, frozen=True, kw_only=True):
    """Which updates a handler gets."""

    name: str
    kinds: frozenset[str]
    states: frozenset[str] = frozenset()  # empty: all
    source: str | None = None
    topic: str | None = None
    include_stale: bool = True

    def wants(self, route: Route) -> bool:
        return (
            route.kind in self.kinds
            and (route.state is None or not self.states or route.state in self.states)
            and self.source in (None, route.source)
            and self.topic in (None, route.topic)
            and (self.include_stale or not route.stale)
        )

    def is_same_as(self, other: "Subscription") -> bool:
        """Whether both have one name and get the same updates."""
        fields = Subscription.__struct_fields__
        return all(getattr(self, field) == getattr(other, field) for field in fields)


class Policy(Subscription, frozen=True, kw_only=True):
    """All that is known of a handler apart from its code. Ledgers store it as JSON."""

    max_attempts: int = 20
    backoff: float = 1.0
    timeout: float = 300.0
    at_most_once: bool = False
    concurrency: int | None = None
    rate: float | None = None  # attempts a second
    needs_update: bool = True  # whether its attempts need the update's payload


class RetryBudget(Struct, frozen=True, kw_only=True, array_like=True):
    """What decides a run's state after a failed attempt."""

    used: int  # attempts that have counted against `max_attempts`
    free: bool  # a redelivery caused this attempt, so it does not count
    max_attempts: int
    at_most_once: bool
    backoff: float
    interruptions: int  # of the attempts before this one, in a row

    @property
    def used_after_failure(self) -> int:
        return self.used + (not self.free)

    @property
    def state_after_failure(self) -> RunState:
        if self.at_most_once:
            return RunState.HELD
        is_spent = self.used_after_failure >= self.max_attempts
        return RunState.FAILED if is_spent else RunState.RETRYING

    def delay_after_failure(self) -> float:
        return retry_delay(self.backoff, self.used_after_failure, random.random())


class Attempt(Struct, frozen=True, kw_only=True, array_like=True, eq=False):
    """An attempt whose start is committed."""

    run: RunId
    number: int
    owner: int  # the dispatcher that has claimed it
    budget: RetryBudget
    task_key: str
    source: str
    task_id: str | None
    kind: str  # of its update
    update_id: str
    isolated: bool = False  # it may kill its process, so it must run alone
    hold: str | None = None  # why its handler must not be called, so that the run is `held`
    has_waiting_runs: bool = False
    update: StoredUpdate | None = None  # if the handler needs it
    traceparent: str | None = None


# What is committed with a success: a statement of `write_on_success`, or a send.
Write = tuple[str, Parameters] | NewSend


class Outcome(Struct, frozen=True, kw_only=True):
    """The state in which an attempt leaves its run."""

    attempt: Attempt
    state: RunState
    used: int
    due_at: float
    interruptions: int = 0
    isolated: bool = False
    error: str | None = None
    traceback: str = ""
    writes: tuple[Write, ...] = ()


def retry_delay(first: float, failures: int, chance: float) -> float:
    """`first * 2^(failures - 1)`, at most an hour or `first`, less up to a quarter by chance."""
    doubled = first * 2.0 ** min(max(failures - 1, 0), 64)
    return min(doubled, max(first, _MAX_DELAY)) * (1 - chance / 4)


def interrupted(attempt: Attempt, error: str, now: float, *, handler_process: bool) -> Outcome:
    """The outcome of an attempt that ended without a result. It counts as a failed one.

    A run whose attempts keep being interrupted may be the cause, so it is retried alone and with
    backoff. That takes two interruptions in a row if the process that ran the handler has died,
    and four if it was only the sidecar, which a handler can seldom kill.
    """
    budget = attempt.budget
    interruptions = budget.interruptions + 1
    isolated = attempt.isolated or interruptions >= (2 if handler_process else 4)
    return Outcome(
        attempt=attempt,
        state=budget.state_after_failure,
        used=budget.used_after_failure,
        due_at=now + budget.delay_after_failure() if isolated else DUE_FIRST,
        interruptions=interruptions,
        isolated=isolated,
        error=error,
    )


def not_started(attempt: Attempt, due_at: float) -> Outcome:
    """The outcome of an attempt that never reached its handler, and so does not count."""
    return Outcome(
        attempt=attempt,
        state=RunState.RETRYING,
        used=attempt.budget.used,
        due_at=due_at,
        interruptions=attempt.budget.interruptions,
        isolated=attempt.isolated,
    )
