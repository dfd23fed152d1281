"""Rows about the update that a run is for."""

from msgspec import Struct

from receiver.ledger.runs.model import Route


class RoutedRow(Struct):
    """The first columns of a row about a stored update."""

    task_number: int
    seq: int
    task_key: str
    source: str
    topic: str | None
    kind: str
    state: str | None
    stale: int

    @property
    def route(self) -> Route:
        return Route(
            source=self.source,
            topic=self.topic,
            kind=self.kind,
            state=self.state,
            stale=bool(self.stale),
        )


class AttemptRow(RoutedRow):
    """All that an attempt needs of its update and task."""

    task_id: str | None
    traceparent: str | None
    id: str
    ambiguous: int
    payload: str | None
