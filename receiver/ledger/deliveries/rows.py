"""The rows that a batch of deliveries reads and writes. Their fields are batch.sql's columns."""

from msgspec import Struct

from receiver.ledger.tasks.labels import TaskLabels


class _Labelled(Struct):
    ref: str | None
    topic: str | None
    deadline_at: float | None
    traceparent: str | None
    account: str | None

    def labels(self) -> TaskLabels:
        return TaskLabels(self.ref, self.topic, self.deadline_at, self.traceparent, self.account)


class TaskRow(_Labelled):
    key: str
    number: int
    memory: str
    reconcile_at: float | None
    reconciles: int
    created_at: float
    updated_at: float
    held_until: float | None
    pruned_at: float | None


class TokenRow(_Labelled):
    hash: str
    source: str
    send: str | None
    is_bound: int
    task_key: str | None


class TaskNumberRow(Struct):
    key: str
    number: int


class FactRow(Struct, array_like=True):
    task: int
    key: str
    value: str


class SenderKeyRow(Struct, array_like=True):
    task: int
    key: str
    content: str
    update_id: str
    seq: int


class TaskValues(Struct, array_like=True, kw_only=True):
    """What a changed task's row is given."""

    number: int
    context_id: str | None
    state: str | None
    memory: str
    stage: int
    reconcile_at: float | None
    reconciles: int
    held_until: float | None
    updated_at: float


class NewTaskValues(TaskValues, kw_only=True):
    key: str
    source: str
    task_id: str | None


class LabelValues(Struct, array_like=True, kw_only=True):
    number: int
    ref: str | None
    topic: str | None
    deadline_at: float | None
    traceparent: str | None
    account: str | None


class UpdateValues(Struct, array_like=True, kw_only=True):
    task: int
    seq: int
    id: str
    kind: str
    state: str | None
    stale: int
    ambiguous: int
    replaces: int
    base_seq: int | None
    payload: str
