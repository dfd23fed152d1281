"""What the dispatcher needs of whatever runs handlers, and what an attempt's result means."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, Protocol

from msgspec import Struct

from receiver.errors import ReceiverError, Reject, RetryLater
from receiver.ledger.runs.model import (
    Attempt,
    Outcome,
    Policy,
    RunState,
    Write,
    interrupted,
    not_started,
)

_MAX_ERROR, _MAX_TRACEBACK = 2_000, 20_000

Ending = Literal[
    "succeeded",
    "failed",
    "rejected",  # the handler raised `Reject`
    "postponed",  # the handler raised `RetryLater`
    "interrupted",  # the process that ran the handler has died
    "abandoned",  # the dispatcher has stopped the handler
    "held",  # the handler must not be called, for the reason in `Attempt.hold`
    "not started",  # the attempt never reached the handler, so it does not count
]


class AttemptResult(Struct, frozen=True, kw_only=True):
    ending: Ending
    seconds: float = 0.0
    error: str | None = None  # as `TypeName: text`
    traceback: str = ""
    delay: float = 0.0  # the least time until the next attempt
    writes: tuple[Write, ...] = ()
    exception: BaseException | None = None  # only from a handler in this process


class Executor(Protocol):
    """Runs handlers: in this process, or in worker processes."""

    app: str  # the name of the app that they belong to
    policies: Mapping[str, Policy]  # by handler name, in registration order
    in_process: bool  # whether they run in the dispatcher's own process
    on_change: Callable[[], None]  # set by the dispatcher, and called when policies or slots change

    @property
    def slots(self) -> int:
        """How many attempts it can run at once."""

    @property
    def isolated_slots(self) -> int:
        """How many more it can run that must each run alone."""

    @property
    def stuck(self) -> int:
        """How many attempts have outlived their timeouts and will not stop."""

    async def execute(self, attempt: Attempt) -> AttemptResult:
        """Run an attempt's handler to its end.

        If this is cancelled, it stops the handler, and raises once the handler has stopped. A
        second cancellation waits for no thread or process.
        """


class RetryAfter(ReceiverError):
    """A failed attempt whose retry waits at least `seconds`."""

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


def result_of(error: BaseException, seconds: float = 0.0) -> AttemptResult:
    """The result of an attempt that has raised `error`. This never raises.

    In an exception group, as from a `TaskGroup`, any `Reject` rejects the run. `RetryLater`
    postpones it only if the group holds nothing else, since a postponed attempt is not counted.
    """
    leaves = list(_leaves(error))
    rejections = [each for each in leaves if issubclass(type(each), Reject)]
    cause = error
    ending: Ending = "failed"
    if rejections:
        ending, cause = "rejected", rejections[0]
    elif all(issubclass(type(each), RetryLater) for each in leaves):
        ending, cause = "postponed", max(leaves, key=_delay)
    return AttemptResult(
        ending=ending,
        seconds=seconds,
        error=describe(cause),
        traceback=_traceback(error),
        delay=_delay(cause),
        exception=cause,
    )


def timeout_error(timeout: float) -> TimeoutError:
    return TimeoutError(f"it ran for more than {timeout:g} s")


def outcome_of(attempt: Attempt, result: AttemptResult, now: float) -> Outcome:
    budget = attempt.budget
    match result.ending:
        case "succeeded":
            state, used = RunState.SUCCEEDED, budget.used
            return Outcome(
                attempt=attempt, state=state, used=used, due_at=now, writes=result.writes
            )
        case "postponed":
            state, due_at = RunState.RETRYING, now + result.delay
            return Outcome(attempt=attempt, state=state, used=budget.used, due_at=due_at)
        case "not started":
            return not_started(attempt, now + result.delay)
        case "interrupted" | "abandoned":
            has_died = result.ending == "interrupted"
            return interrupted(
                attempt, result.error or "Interrupted", now, handler_process=has_died
            )
        case "held":
            state, used, delay = RunState.HELD, budget.used, 0.0
        case "rejected":
            state, used, delay = RunState.REJECTED, budget.used, 0.0
        case "failed":
            state, used = budget.state_after_failure, budget.used_after_failure
            delay = max(budget.delay_after_failure(), result.delay)
    return Outcome(
        attempt=attempt,
        state=state,
        used=used,
        due_at=now + delay,
        error=result.error or "Failed",
        traceback=result.traceback,
    )


# An exception is user code: its `__str__`, `__getattr__` and properties may raise anything.


def describe(error: BaseException) -> str:
    try:
        message = f"{error}"
    except BaseException:
        message = "(its text cannot be shown)"
    name = type(error).__name__
    return (f"{name}: {message}" if message else name)[:_MAX_ERROR]


def _traceback(error: BaseException) -> str:
    """From the handler's first frame on."""
    frames = BaseException.__traceback__.__get__(error)  # type: ignore[union-attr]
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    try:
        lines = traceback.format_exception(type(error), error, frames)
    except BaseException:
        lines = ["Traceback (most recent call last):\n", *traceback.format_tb(frames)]
        lines.append(describe(error))
    return "".join(lines)[-_MAX_TRACEBACK:]


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if issubclass(type(error), BaseExceptionGroup):
        for inner in error.exceptions:  # type: ignore[attr-defined]
            yield from _leaves(inner)
    else:
        yield error


def _delay(error: BaseException) -> float:
    has_delay = issubclass(type(error), RetryLater | RetryAfter)
    return float(vars(error).get("seconds", 0.0)) if has_delay else 0.0
