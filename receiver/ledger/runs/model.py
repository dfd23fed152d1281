"""Runs, and the ways from each of their states to the next."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Self

from msgspec import Struct

from receiver.db.database import Parameters
from receiver.errors import SetupError
from receiver.protocol.model import Update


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
WOKEN_BY_REDELIVERY = frozenset({RunState.RETRYING, RunState.FAILED})
RETRIABLE = NEEDS_OPERATOR | {RunState.RETRYING, RunState.DISCARDED}
DISCARDABLE = NEEDS_OPERATOR | {RunState.RETRYING, RunState.PENDING}

INTERRUPTED = 0.0  # the `due_at` of a run whose attempt ended with its process


class RunId(Struct, frozen=True, order=True, array_like=True):
    task: int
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


class Subscription(Struct, frozen=True, kw_only=True):
    """Which updates a handler gets."""

    name: str
    kinds: frozenset[str]
    states: frozenset[str] = frozenset()  # empty: all
    source: str | None = None
    include_stale: bool = True

    def matches(self, source: str, kind: str, state: str | None, stale: bool) -> bool:
        return (
            kind in self.kinds
            and (not self.states or state in self.states)
            and (self.source is None or self.source == source)
            and (self.include_stale or not stale)
        )


class Policy(Struct, frozen=True):
    """What the ledger must know of a handler to start its runs."""

    rank: int  # in registration order
    max_attempts: int
    at_most_once: bool
    wants_update: bool


class Want(Struct, frozen=True):
    """A dispatcher's request for attempts."""

    owner: int
    policies: Mapping[str, Policy]
    slots: int
    resume: bool  # whether one interrupted run may start as well
    scan: bool  # whether to look beyond the tasks that the transaction changes


class RetryBudget(Struct, frozen=True):
    """What decides the state after a failed attempt."""

    used: int
    extra: bool
    max_attempts: int
    at_most_once: bool

    def after_failure(self) -> tuple[RunState, int]:
        """The run's state, and how many attempts it has then used."""
        used = self.used + (not self.extra)
        if self.at_most_once:
            return RunState.HELD, used
        return RunState.FAILED if used >= self.max_attempts else RunState.RETRYING, used


class Attempt(Struct, frozen=True):
    """An attempt whose start is committed."""

    run: RunId
    number: int
    owner: int
    tally: RetryBudget
    resumed: bool  # after a crash
    followed: bool  # whether other runs may be waiting for it
    task_key: str
    source: str
    task_id: str | None
    update_id: str
    update: Update | None  # if the handler wants it


class Outcome(Struct, frozen=True):
    run: RunId
    attempt: int
    owner: int
    task_key: str
    state: RunState
    used: int
    due_at: float
    error: str | None = None
    traceback: str = ""
    writes: tuple[tuple[str, Parameters], ...] = ()


def answer_outcome(states: set[str]) -> str:
    """What the answer to a duplicate says of its update's runs."""
    if states & NEEDS_OPERATOR:
        return "failed"
    return "pending" if states & UNFINISHED else "succeeded"
