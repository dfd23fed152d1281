"""One task while a batch of deliveries changes it in memory."""

import math

from msgspec import Struct
from msgspec.structs import asdict

from receiver.dedupe import Changes, Known
from receiver.dedupe.changes import NewUpdate
from receiver.dedupe.state import DedupeRecord, TaskState
from receiver.ledger.deliveries.ending_grace import SETTLE, awaits_artifacts, completes_result
from receiver.ledger.deliveries.entries import Entry
from receiver.ledger.deliveries.following_plan import plan_following
from receiver.ledger.deliveries.rows import (
    LabelValues,
    NewTaskValues,
    SenderKeyRow,
    TaskRow,
    TaskValues,
)
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.ledger.tasks.stored import read_task_state
from receiver.protocol.events import to_update
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import QUESTIONS, TERMINAL, Update

_METADATA_POSITION = 0  # in ledger_details, where the history begins at 1


class DraftUpdate(Struct, kw_only=True):
    new: NewUpdate
    kind: str
    state: str | None
    is_held: bool  # its runs wait until the task's `held_until`
    payload: str | None = None  # once it is stored


class TaskDraft:
    def __init__(self, key: str, row: TaskRow | None = None) -> None:
        self.key = key
        self.number = row.number if row else 0  # 0 until it has a row
        self.known = Known(read_task_state(row.memory) if row else TaskState(), complete=not row)
        self.is_pruned = row is not None and row.pruned_at is not None
        self._created_at = row.created_at if row else math.inf
        self._updated_at = row.updated_at if row else 0
        self._reconcile_at = row.reconcile_at if row else None
        self._reconciles = row.reconciles if row else 0
        self._stored_held_until = self.held_until = row.held_until if row else None
        self._stored_labels = self.labels = row.labels() if row else NO_LABELS

        self.source: str | None = None  # set once a delivery is taken
        self.task_id: str | None = None
        self._context_id: str | None = None
        self._has_new_state = False
        self.has_settled = False  # it has just ended, or begun to ask a question
        self.is_released = False  # the agent has told how the task ended, so no run need wait

        self.facts: dict[str, DedupeRecord] = {}
        self.details: dict[int, str] = {}  # payloads by position
        self.updates: list[DraftUpdate] = []
        self.sender_keys: list[SenderKeyRow] = []
        self.tokens: list[str] = []  # hashes of the one-task tokens that were bound to it

    @property
    def is_changed(self) -> bool:
        return self._has_new_state or self.held_until != self._stored_held_until

    @property
    def has_new_labels(self) -> bool:
        return self.labels != self._stored_labels

    @property
    def has_new_deadline(self) -> bool:
        return self.labels.deadline_at != self._stored_labels.deadline_at

    @property
    def has_new_topic(self) -> bool:
        return self.labels.topic != self._stored_labels.topic

    @property
    def has_shorter_hold(self) -> bool:
        before = self._stored_held_until
        return before is not None and self.held_until is not None and self.held_until < before

    def is_to_be_fetched(self, now: float) -> bool:
        """Whether this batch has made it due to ask the agent."""
        return bool(self.updates) and self._reconcile_at is not None and self._reconcile_at <= now

    def apply(
        self, entry: Entry, changes: Changes, labels: TaskLabels, now: float
    ) -> tuple[Update, ...]:
        """Take over what a delivery adds, and return its new updates."""
        source, event, known = entry.delivery.source, entry.delivery.event, self.known
        self.source, self.task_id = source, event.task_id
        self._context_id = self._context_id or event.context_id
        if labels != NO_LABELS:
            self.labels = self.labels.filled_from(labels)
        self._has_new_state = self._has_new_state or changes.state != known.state
        just_ended = changes.state.ended and not known.state.ended
        for key, fact in changes.facts.items():
            if fact != known.facts.get(key):
                self.facts[key] = fact
        current = changes.state.current
        if current and current.state in TERMINAL | QUESTIONS:
            self.has_settled |= current.seq > known.state.seq
        if changes.updates:
            self._updated_at = now
        known.apply(changes)
        if changes.metadata is not None:
            self.details[_METADATA_POSITION] = dumps(changes.metadata)
        for position, message in changes.history.items():
            self.details[position] = dumps(message.to_dict())

        is_held = self._plan_waiting(entry, changes, just_ended, now)
        added = []
        for new in changes.updates:
            update = to_update(
                new.event, source=source, id=new.id, stale=new.stale, ambiguous=new.ambiguous
            )
            state = getattr(update, "state", None)
            self.updates.append(
                DraftUpdate(new=new, kind=update.kind, state=state, is_held=is_held and bool(state))
            )
            added.append(update)
        return tuple(added)

    def _plan_waiting(self, entry: Entry, changes: Changes, just_ended: bool, now: float) -> bool:
        """Set when to ask the agent and how long to wait. Returns whether a new status waits."""
        plan = plan_following(
            entry,
            changes,
            reconcile_at=self._reconcile_at,
            reconciles=self._reconciles,
            created_at=self._created_at,
            just_ended=just_ended,
            now=now,
        )
        self._reconcile_at, self._reconciles = plan.reconcile_at, plan.reconciles
        hold = plan.hold
        if just_ended and awaits_artifacts(entry.delivery, changes):
            hold = max(hold, entry.ending_grace)
        if hold:
            self.held_until = now + hold
        elif plan.release:
            self.held_until, self.is_released = None, True
        elif self.held_until and entry.reconciling is None and completes_result(changes):
            self.held_until = min(self.held_until, now + SETTLE)
        return bool(hold)

    def values(self) -> TaskValues:
        state = self.known.state
        return TaskValues(
            number=self.number,
            context_id=self._context_id,
            state=state.current.state if state.current else None,
            memory=dumps(state),
            stage=int(state.ended),
            reconcile_at=self._reconcile_at,
            reconciles=self._reconciles,
            held_until=self.held_until,
            updated_at=self._updated_at,
        )

    def new_values(self) -> NewTaskValues:
        assert self.source is not None
        return NewTaskValues(
            **asdict(self.values()), key=self.key, source=self.source, task_id=self.task_id
        )

    def label_values(self) -> LabelValues:
        return LabelValues(
            number=self.number,
            ref=self.labels.ref,
            topic=self.labels.topic,
            deadline_at=self.labels.deadline_at,
            traceparent=self.labels.traceparent,
            account=self.labels.account,
        )
