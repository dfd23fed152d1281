"""From how an attempt ended to the run's next state."""

import random
import traceback

from receiver.db.database import Parameters
from receiver.dispatch.registry import Handler
from receiver.errors import ReceiverError, Reject, RetryLater
from receiver.ledger.runs.model import Attempt, Outcome, RunState

_MAX_DELAY = 3600.0
_MAX_ERROR, _MAX_TRACEBACK = 2_000, 20_000


class RetryAfter(ReceiverError):
    """A failed attempt whose retry waits at least `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


def choose_outcome(
    handler: Handler,
    attempt: Attempt,
    error: BaseException | None,
    writes: tuple[tuple[str, Parameters], ...],
    now: float,
) -> Outcome:
    which = (attempt.run, attempt.number, attempt.owner, attempt.task_key)
    used = attempt.tally.used
    if error is None:
        return Outcome(*which, RunState.SUCCEEDED, used, now, writes=writes)
    if isinstance(error, RetryLater):
        return Outcome(*which, RunState.RETRYING, used, now + error.seconds)
    if isinstance(error, Reject):
        state, delay = RunState.REJECTED, 0.0
    else:
        state, used = attempt.tally.after_failure()
        delay = retry_delay(handler.backoff, used, random.random())
        if isinstance(error, RetryAfter):
            delay = max(delay, error.seconds)
    return Outcome(*which, state, used, now + delay, describe(error), _traceback(error))


def retry_delay(first: float, failures: int, chance: float) -> float:
    """`first * 2^(failures - 1)`, at most an hour or `first`, less up to a quarter by chance."""
    doubled = first * 2.0 ** min(max(failures - 1, 0), 64)
    return min(doubled, max(first, _MAX_DELAY)) * (1 - chance / 4)


def _traceback(error: BaseException) -> str:
    """From the handler's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-_MAX_TRACEBACK:]


def describe(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "(its text cannot be shown)"
    name = type(error).__name__
    return (f"{name}: {message}" if message else name)[:_MAX_ERROR]
