"""What the caller says about a task."""

from msgspec import Struct


class TaskLabels(Struct, frozen=True):
    """The first value that is stored for each label stays."""

    ref: str | None = None
    topic: str | None = None
    deadline_at: float | None = None  # seconds since the epoch
    traceparent: str | None = None
    account: str | None = None  # whose credentials the calls about it use

    def filled_from(self, other: "TaskLabels") -> "TaskLabels":
        """These labels, with `other`'s where these have none."""
        return TaskLabels(
            ref=other.ref if self.ref is None else self.ref,
            topic=other.topic if self.topic is None else self.topic,
            deadline_at=other.deadline_at if self.deadline_at is None else self.deadline_at,
            traceparent=other.traceparent if self.traceparent is None else self.traceparent,
            account=other.account if self.account is None else self.account,
        )


NO_LABELS = TaskLabels()
