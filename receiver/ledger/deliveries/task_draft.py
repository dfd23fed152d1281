"""One task while a batch of deliveries changes it in memory."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from receiver.db.text import escape, unescape
from receiver.dedupe import Changes, Known
from receiver.dedupe.state import DedupeRecord, TaskState
from receiver.ledger.deliveries.entries import Entry, TaskLabels
from receiver.ledger.following_plan import plan_following
from receiver.ledger.runs.model import Subscription
from receiver.protocol.events import StatusEvent, to_update, to_wire
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Update

_ROUNDING = 0.0001  # of a time that was read in a packed row

read_task_state = msgspec.json.Decoder(TaskState).decode
read_fact = msgspec.json.Decoder(DedupeRecord).decode


def read_labels(
    ref: str | None = None,
    topic: str | None = None,
    deadline_at: float | None = None,
    traceparent: str | None = None,
) -> TaskLabels:
    return TaskLabels(unescape(ref), unescape(topic), deadline_at, unescape(traceparent))


class TaskDraft:
    """The lists hold rows that lack their first column, the task's number."""

    def __init__(
        self,
        key: str,
        number: int = 0,
        memory: str | None = None,
        reconcile_at: float | None = None,
        reconciles: int = 0,
        created_at: float = math.inf,
        held_until: float | None = None,
        *labels: Any,
    ) -> None:
        self.key = key
        self.number = number  # 0 until it has a row
        self.known = Known(
            read_task_state(memory) if memory else TaskState(), {}, complete=not memory
        )
        self.reconcile_at = reconcile_at
        self.reconciles = reconciles
        self.held_until = held_until
        self._created_at = created_at + _ROUNDING
        self.source: str | None = None  # set once a delivery is taken
        self.task_id: str | None = None
        self.context_id: str | None = None
        self.labels = read_labels(*labels)
        self.has_new_deadline = False
        self.changed = False
        self.release = False
        self.facts: dict[str, DedupeRecord] = {}
        self.details: dict[int, str] = {}
        self.updates: list[tuple[Any, ...]] = []
        self.runs: list[tuple[int, str, float, Update]] = []  # seq, handler, seconds to wait
        self.sender_keys: list[tuple[str, str, str, int]] = []
        self.tokens: list[str] = []

    def apply(
        self,
        entry: Entry,
        changes: Changes,
        labels: TaskLabels,
        subscriptions: Iterable[Subscription],
        now: float,
    ) -> tuple[Update, ...]:
        """Take over what a delivery adds, and return its new updates."""
        delivery, memory, known = entry.delivery, changes.state, self.known
        source, event = delivery.source, delivery.event
        self.source, self.task_id = source, event.task_id
        self.context_id = self.context_id or event.context_id
        labels = self.labels.filled_from(labels)
        self.changed = self.changed or memory != known.state or labels != self.labels
        self.has_new_deadline |= labels.deadline_at != self.labels.deadline_at
        self.labels = labels
        just_ended = memory.ended and not known.state.ended
        known.state = memory
        for key, fact in changes.facts.items():
            if fact != known.facts.get(key):
                self.facts[key] = known.facts[key] = fact
        if changes.metadata is not None:
            self.details[0] = dumps(changes.metadata)
        for position, message in changes.history:
            self.details[position] = dumps(message.to_dict())

        plan = plan_following(
            entry,
            changes,
            reconcile_at=self.reconcile_at,
            reconciles=self.reconciles,
            created_at=self._created_at,
            just_ended=just_ended,
            now=now,
        )
        self.reconcile_at, self.reconciles = plan.reconcile_at, plan.reconciles
        self.release |= plan.release
        if plan.hold:
            self.held_until = now + plan.hold
        elif plan.release and self.held_until is not None:
            self.held_until, self.changed = None, True

        added = []
        for new in changes.updates:
            update = to_update(new.event, source, new.id, new.stale, new.ambiguous)
            state = new.event.status.state if isinstance(new.event, StatusEvent) else None
            flags = (int(new.stale), int(new.ambiguous), int(new.replaces))
            self.updates.append(
                (new.seq, new.id, update.kind, state, *flags, dumps(to_wire(new.event)))
            )
            wait = plan.hold if state else 0.0
            for each in subscriptions:
                if each.matches(source, update.kind, state, new.stale):
                    self.runs.append((new.seq, each.name, wait, update))
            added.append(update)
        return tuple(added)

    def columns(self) -> tuple[Any, ...]:
        """What both a new and a changed row are given."""
        memory = self.known.state
        return (
            escape(self.context_id),
            escape(self.labels.ref),
            memory.current and memory.current.state,
            dumps(memory),
            int(memory.ended),
            self.reconcile_at,
            escape(self.labels.topic),
            self.labels.deadline_at,
            escape(self.labels.traceparent),
            self.held_until,
        )
