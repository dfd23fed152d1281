"""One task while a batch of deliveries changes it in memory."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from receiver.db.text import escape
from receiver.dedupe import Changes, Known
from receiver.dedupe.state import DedupeRecord, TaskState
from receiver.ledger.deliveries.entries import Entry
from receiver.ledger.runs.model import Subscription
from receiver.protocol.events import Snapshot, StatusEvent, to_update, to_wire
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import TERMINAL, Update

_ROUNDING = 0.0001  # of a time that was read in a packed row

read_task_state = msgspec.json.Decoder(TaskState).decode
read_fact = msgspec.json.Decoder(DedupeRecord).decode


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
    ) -> None:
        self.key = key
        self.number = number  # 0 until it has a row
        self.known = Known(
            read_task_state(memory) if memory else TaskState(), {}, complete=not memory
        )
        self.reconcile_at = reconcile_at
        self.reconciles = reconciles
        self._created_at = created_at + _ROUNDING
        self.source: str | None = None  # set once a delivery is taken
        self.task_id: str | None = None
        self.context_id: str | None = None
        self.ref: str | None = None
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
        ref: str | None,
        subscriptions: Iterable[Subscription],
        now: float,
    ) -> tuple[Update, ...]:
        """Take over what a delivery adds, and return its new updates."""
        delivery, memory, known = entry.delivery, changes.memory, self.known
        source, event = delivery.source, delivery.event
        self.source, self.task_id = source, event.task_id
        self.context_id = self.context_id or event.context_id
        self.ref = self.ref or ref
        self.changed = self.changed or memory != known.memory or ref is not None
        just_ended = memory.ended and not known.memory.ended
        known.memory = memory
        for key, fact in changes.facts.items():
            if fact != known.facts.get(key):
                self.facts[key] = known.facts[key] = fact
        if changes.metadata is not None:
            self.details[0] = dumps(changes.metadata)
        for position, message in changes.history:
            self.details[position] = dumps(message.to_dict())

        hold = self._plan_reconciling(entry, changes, just_ended, now)

        added = []
        for new in changes.updates:
            update = to_update(new.event, source, new.id, new.stale, new.ambiguous)
            state = new.event.status.state if isinstance(new.event, StatusEvent) else None
            flags = (int(new.stale), int(new.ambiguous), int(new.replaces))
            self.updates.append(
                (new.seq, new.id, update.kind, state, *flags, dumps(to_wire(new.event)))
            )
            wait = hold if state else 0.0
            for each in subscriptions:
                if each.matches(source, update.kind, state, new.stale):
                    self.runs.append((new.seq, each.name, wait, update))
            added.append(update)
        return tuple(added)

    def _plan_reconciling(
        self, entry: Entry, changes: Changes, just_ended: bool, now: float
    ) -> float:
        """Set when to ask the agent. Returns how long a new status's runs wait for its answer."""
        event, memory, rules = entry.delivery.event, changes.memory, entry.reconciling
        pushed = entry.delivery.as_of is None  # an answer never leads straight to another question
        if not pushed and isinstance(event, Snapshot) and event.status.state in TERMINAL:
            self.release = True
        if just_ended:
            self.reconcile_at = None
        if rules is None or not changes.updates or event.task_id is None:
            return 0
        self.reconciles = 0
        if not memory.ended:
            overdue = self.reconcile_at is not None and self.reconcile_at <= now
            self.reconcile_at = now if pushed and (changes.gap or overdue) else now + rules.after
        elif just_ended and pushed:
            # A snapshot brings the artifacts itself, and a replay misses nothing of its files.
            lacking = isinstance(event, StatusEvent) and entry.delivery.replay is None
            doubtful = memory.doubtful or (lacking and self._created_at < rules.listening_since)
            if doubtful or changes.gap:
                self.reconcile_at = now
                return rules.hold if doubtful else 0
        return 0

    def columns(self) -> tuple[Any, ...]:
        """What both a new and a changed row are given."""
        memory = self.known.memory
        return (
            escape(self.context_id),
            escape(self.ref),
            memory.current and memory.current.state,
            dumps(memory),
            int(memory.ended),
            self.reconcile_at,
        )
