"""What the reports return. `msgspec.to_builtins` prints each; times are seconds since the epoch."""

from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T")
N = TypeVar("N", bound="_Numbered")

END = 2**63 - 1  # after every row's number
# Seconds for which a run may be due, or a send queued, before that needs attention.
_BEHIND_AFTER = 60.0
# What can be wrong with an unfinished task, as the end of the phrase "tasks ...".
TASK_PROBLEMS = {
    "questions": "with an open question",
    "overdue": "overdue",
    "gone": "unknown to the agent",
    "unfollowed": "no longer followed, because of an error",
}


class Page(Struct, Generic[T], frozen=True):
    """Part of a list. Pass `next` as `before` for the rest; None is the end."""

    items: list[T]
    next: str | None


class _Numbered(Protocol):
    @property
    def number(self) -> int: ...


def numbered_page(rows: list[N], limit: int) -> Page[N]:
    """`rows` has one more than `limit` if there is another page."""
    return Page(rows[:limit], str(rows[limit - 1].number) if len(rows) > limit else None)


class Summary(Struct, frozen=True):
    tasks: int
    updates: int
    runs: dict[str, int]  # by state, with every state
    handlers: dict[str, dict[str, int]]  # runs neither succeeded nor discarded: handler, then state
    oldest_due_age: float | None  # seconds that a run has been due, unless its handler is paused
    refused: int  # bodies
    sends: dict[str, int]  # by state, with every state
    oldest_queued_age: float | None  # seconds
    # The unfinished tasks with each of the `TASK_PROBLEMS`.
    gone: int
    overdue: int
    unfollowed: int
    questions: int

    @property
    def behind(self) -> bool:
        return (self.oldest_due_age or 0) > _BEHIND_AFTER

    @property
    def queue_behind(self) -> bool:
        return (self.oldest_queued_age or 0) > _BEHIND_AFTER


class TaskRow(Struct):
    number: int
    source: str
    task_id: str | None  # None: the row stands for one message or notice that has no task
    context_id: str | None
    ref: str | None
    state: str | None
    pruned: bool
    created_at: float
    heard_at: float  # a duplicate counts, and so does a poll that finds nothing new
    updated_at: float  # its last new update
    gone_at: float | None
    updates: int  # the seq of its last update or notice
    topic: str | None
    account: str | None
    deadline_at: float | None
    overdue_at: float | None
    overdue: bool  # it has not ended, and has missed its deadline or cannot be followed
    error: str | None  # why it is not followed
    continued_by: str | None  # the id of the task with which the agent has answered a reply

    def __post_init__(self) -> None:
        self.pruned, self.overdue = bool(self.pruned), bool(self.overdue)  # SQLite gives 0 or 1


class SendRow(Struct):
    """A send, or a reply."""

    number: int
    key: str  # the digest, if the key was erased or an earlier version did not keep it
    digest: str  # of its source and key
    source: str
    state: str
    ref: str | None
    topic: str | None
    account: str | None
    task_id: str | None
    task_number: int | None
    is_reply: bool
    was_unsure: bool  # the agent may have started it, so another try may run the work twice
    has_content: bool
    tries: int
    error: str | None
    queued_at: float
    changed_at: float
    due_at: float

    def __post_init__(self) -> None:
        self.is_reply, self.was_unsure = bool(self.is_reply), bool(self.was_unsure)
        self.has_content = bool(self.has_content)

    @property
    def version(self) -> str:
        return f"{self.state} {self.tries} {self.changed_at}"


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


class TimelineRun(RunRow, frozen=True):
    failures: list[Failure]


class TimelineUpdate(Struct):
    seq: int
    id: str
    kind: str  # status, artifact or message. For a notice, a key of NOTICES
    state: str | None
    stale: bool
    ambiguous: bool
    duplicates: int
    received_at: float
    text: str = ""
    payload: dict[str, Any] = {}  # an A2A 1.0 StreamResponse, or a notice's plain JSON
    runs: list[TimelineRun] = []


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
