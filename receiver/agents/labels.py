"""Checking what a caller says about a task."""

import math

from receiver.errors import InvalidPayload
from receiver.ledger.tasks.labels import TaskLabels
from receiver.util import tracing

_CENTURY = 100 * 365 * 86400.0  # a later time might not fit a date


def task_labels(
    *, ref: str | None, topic: str | None, deadline: float | None, now: float
) -> TaskLabels:
    """The labels for a task, with the caller's trace. `deadline` is in seconds from `now`."""
    if not isinstance(ref, str | None):
        raise InvalidPayload(f"ref must be text, not {type(ref).__name__}")
    if topic is not None:
        require_text("topic", topic)
    if deadline is not None and (
        isinstance(deadline, bool)
        or not isinstance(deadline, int | float)
        or not 0 <= deadline < math.inf
    ):
        raise InvalidPayload(f"deadline must be a number of seconds from now, not {deadline!r}")
    return TaskLabels(
        ref=ref,
        topic=topic,
        deadline_at=None if deadline is None else now + min(deadline, _CENTURY),
        traceparent=tracing.traceparent(),
    )


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise InvalidPayload(f"{name} must be text that is not empty, not {value!r}")
