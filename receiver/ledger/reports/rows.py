"""What the reports return. `msgspec.to_builtins` prints each; times are seconds since the epoch."""

from typing import Any, Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Page(Struct, Generic[T], frozen=True):
    """Part of a list. Pass `next` as `before` for the rest; None is the end."""

    items: list[T]
    next: str | None


class Summary(Struct, frozen=True):
    tasks: int
    updates: int
    runs: dict[str, int]  # by state, with every state
    handlers: dict[str, dict[str, int]]  # runs neither succeeded nor discarded: handler, then state
    oldest_due_age: float | None  # seconds that a run has been due, unless its handler is paused
    refused: int
    gone: int  # tasks that their agent no longer knows


class TaskRow(Struct, frozen=True):
    number: int
    source: str
    task_id: str | None  # None: the row stands for one message that has no task
    context_id: str | None
    ref: str | None
    state: str | None
    pruned: bool
    created_at: float
    heard_at: float
    gone_at: float | None
    updates: int  # the seq of its last update or notice
    topic: str | None
    deadline_at: float | None
    overdue_at: float | None


class Failure(Struct, frozen=True):
    attempt: int
    failed_at: float
    error: str
    traceback: str


class RunRow(Struct, frozen=True):
    id: str
    handler: str
    state: str
    attempt: int
    due_at: float
    changed_at: float
    source: str
    task_id: str | None
    update_id: str | None
    error: str | None  # of the last failed attempt


class TimelineRun(Struct, frozen=True):
    id: str
    handler: str
    state: str
    attempt: int
    due_at: float
    changed_at: float
    failures: list[Failure]


class TimelineUpdate(Struct, frozen=True):
    seq: int
    id: str
    kind: str  # status, artifact or message. For a notice, overdue or failure
    state: str | None
    stale: bool
    ambiguous: bool
    duplicates: int
    received_at: float
    text: str
    payload: dict[str, Any]  # an A2A 1.0 StreamResponse, or a notice's plain JSON
    runs: list[TimelineRun]


class Timeline(Struct, frozen=True):
    """A task and some of its updates. Pass `next` as `after` for the rest; None is the end."""

    task: TaskRow
    updates: list[TimelineUpdate]
    next: int | None


class RefusedRow(Struct, frozen=True):
    number: int
    source: str
    received_at: float
    reason: str
    sender_key: str | None
    ref: str | None  # of the one-task token that it came with
    size: int


class Traffic(Struct, frozen=True):
    """The deliveries of one step of time."""

    start: float
    accepted: int
    duplicate: int
    refused: int
