"""What the dispatcher needs of whatever runs handlers: this process, or worker processes."""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

from msgspec import Struct

from receiver.db.database import Parameters
from receiver.ledger.runs.model import Attempt, Policy

Ending = Literal[
    "succeeded",
    "failed",
    "rejected",  # the handler raised `Reject`
    "postponed",  # the handler raised `RetryLater`
    "interrupted",  # the process that ran the handler has died
    "not started",  # the attempt never reached the handler, so it does not count
]


class Capacity(Struct, frozen=True, kw_only=True):
    """What an executor can run. The slots include those that are in use."""

    policies: Mapping[str, Policy]  # by handler name, in registration order
    slots: int
    isolated_slots: int  # for attempts that must run alone


class AttemptResult(Struct, frozen=True, kw_only=True):
    ending: Ending
    seconds: float = 0.0
    error: str | None = None  # as `TypeName: text`
    traceback: str = ""
    delay: float = 0.0  # the least time until the next attempt
    writes: tuple[tuple[str, Parameters], ...] = ()  # of `write_on_success`
    exception: BaseException | None = None  # only from a handler in this process


class Executor(Protocol):
    # Set by the dispatcher. The executor calls it whenever `capacity` has changed.
    on_change: Callable[[], None]

    @property
    def in_process(self) -> bool:
        """Whether handlers run in the dispatcher's own process."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def stuck(self) -> int:
        """How many attempts have outlived their timeouts and will not stop."""

    async def execute(self, attempt: Attempt) -> AttemptResult:
        """Run an attempt's handler to its end.

        If this is cancelled, it stops the handler, and raises once the handler has stopped. A
        second cancellation raises at once.
        """
