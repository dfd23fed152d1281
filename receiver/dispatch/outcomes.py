"""From a handler's exception to an attempt's result, and from the result to the run's state."""

import traceback
from collections.abc import Iterator

from receiver.dispatch.executor import AttemptResult, Ending
from receiver.errors import ReceiverError, Reject, RetryLater
from receiver.ledger.runs.model import Attempt, Outcome, RunState, interrupted, not_started

_MAX_ERROR, _MAX_TRACEBACK = 2_000, 20_000
_UNSUBSCRIBED = (
    "The handler has been changed, and no longer subscribes to this update. Discard the run, or "
    "restore the subscription and retry it"
)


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
            state, used, delay = RunState.SUCCEEDED, budget.used, 0.0
            return Outcome(
                attempt=attempt, state=state, used=used, due_at=now, writes=result.writes
            )
        case "postponed":
            state, due_at = RunState.RETRYING, now + result.delay
            return Outcome(attempt=attempt, state=state, used=budget.used, due_at=due_at)
        case "not started":
            return not_started(attempt, now + result.delay)
        case "interrupted":
            return interrupted(attempt, result.error or "Interrupted", now, handler_process=True)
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


def unsubscribed(attempt: Attempt, now: float) -> Outcome:
    """Hold a run that no version of its handler wants, so that it blocks no later run."""
    used = attempt.budget.used
    return Outcome(attempt=attempt, state=RunState.HELD, used=used, due_at=now, error=_UNSUBSCRIBED)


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
