"""A notice: an event that the receiver raises itself, for handlers such as `on_overdue`."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from receiver.db.database import Transaction


class Failure(Struct, frozen=True, kw_only=True):
    """A run that has become `failed`, `rejected` or `held`, as an `on_failure` handler gets it.

    `handler` and `run_id` name the run, as `receiver runs` lists it. `error` is the text of its
    last error. `task_id` is None if the run was not for a task.
    """

    handler: str
    state: str
    error: str
    task_id: str | None
    run_id: str


class SendFailure(Struct, frozen=True, kw_only=True):
    """A send that is `refused` or `unsure`, as an `on_send_failure` handler gets it."""

    key: str
    source: str
    state: str
    ref: str | None
    topic: str | None
    error: str


class Batch(Struct, frozen=True, kw_only=True):
    """A batch of sends: its `name`, its `size`, and the `counts` of its items by state."""

    name: str
    size: int
    counts: dict[str, int]


class NoticeKind(Struct, frozen=True):
    parameter: str | None = None  # by which a handler asks for the payload
    payload: type[Struct] | None = None
    has_task: bool = True  # whether a handler may ask for `task`


NOTICES = {
    "overdue": NoticeKind(),
    "failure": NoticeKind("failure", Failure),
    "send_failure": NoticeKind("send", SendFailure, has_task=False),
    "batch": NoticeKind("batch", Batch, has_task=False),
}


class Notice(Struct, frozen=True, kw_only=True):
    task_key: str
    kind: str
    id: str
    payload: str = "{}"
    # A notice about a send or a batch has no task. It gets a row of its own, with these labels.
    source: str | None = None
    ref: str | None = None
    topic: str | None = None


# Stores notices and creates their runs. The caller has locked their `task_key`s.
Notify = Callable[[Transaction, Sequence[Notice]], Awaitable[None]]
