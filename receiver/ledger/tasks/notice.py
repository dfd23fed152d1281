"""A notice: an event that the receiver raises itself, for handlers such as `on_overdue`."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from receiver.db.database import Transaction


class Notice(Struct, frozen=True, kw_only=True):
    task_key: str
    kind: str
    id: str
    payload: str = "{}"
    # A notice about a send or a batch has no task. It gets a row of its own, with these labels.
    source: str | None = None
    ref: str | None = None
    topic: str | None = None


# Stores notices and creates their runs. The caller has locked the tasks that exist.
Notify = Callable[[Transaction, Sequence[Notice]], Awaitable[None]]
