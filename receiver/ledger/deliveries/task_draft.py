"""One task while a batch of deliveries changes it in memory."""

from msgspec import Struct

from receiver.dedupe import Changes, Known
from receiver.dedupe.changes import NewUpdate
from receiver.dedupe.state import DedupeRecord, LastText, TaskState
from receiver.ledger.deliveries import waiting
from receiver.ledger.deliveries.entries import Entry
from receiver.ledger.deliveries.growing_text import long_text, shorten
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.ledger.tasks.stored import read_task_state
from receiver.protocol.events import to_update, to_wire
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import QUESTIONS, TERMINAL, Update

_METADATA_POSITION = 0  # in ledger_details, where the history begins at 1
_ROW_BYTES = 256  # what an update or a message counts towards its task's size, beside its payload
_SETTLED = TERMINAL | QUESTIONS


class TaskRow(Struct, array_like=True):
    """The columns of ledger_tasks that deliveries change. The defaults are a new task's."""

    key: str
    source: str
    task_id: str | None
    number: int = 0
    context_id: str | None = None
    state: str | None = None
    memory: str = ""
    stage: int = 0
    size: int = 0
    reconcile_at: float | None = None
    reconciles: int = 0
    held_until: float | None = None
    updated_at: float = 0


class DraftUpdate(Struct):
    new: NewUpdate
    kind: str
    state: str | None
    is_held: bool  # its runs wait until the task's `held_until`
    long_text: tuple[str, str] | None
    payload: str = ""  # this and the next are set by `TaskDraft.finish`
    base_seq: int | None = None


class TaskDraft:
    def __init__(
        self,
        row: TaskRow,
        created_at: float,
        labels: TaskLabels = NO_LABELS,
        is_pruned: bool = False,
    ) -> None:
        self.row = row
        is_new = not row.number
        self.known = Known(TaskState() if is_new else read_task_state(row.memory), complete=is_new)
        self.stored_labels = self.labels = labels
        self.stored_held_until = row.held_until
        self._created_at = created_at
        self._is_pruned = is_pruned

        self.is_heard_of = False  # a delivery of it was taken, if only as a duplicate
        self.is_changed = is_new  # its row must be written
        self.has_settled = False  # it has just ended, or begun to ask a question
        self.is_released = False  # the agent has told how the task ended, so no run need wait

        self.facts: dict[str, DedupeRecord] = {}
        self.details: dict[int, str] = {}  # payloads by position
        self.updates: list[DraftUpdate] = []

    def has_room_for(self, entry: Entry, changes: Changes) -> bool:
        """Beyond its limit, a task takes only duplicates and its ending."""
        if self.row.size <= entry.rules.max_task_bytes or self._is_ended_by(changes):
            return True
        return not (changes.updates or changes.history)

    def apply(
        self, entry: Entry, changes: Changes, labels: TaskLabels, now: float
    ) -> tuple[Update, ...]:
        """Take over what a delivery adds, and return its new updates."""
        row, known, before = self.row, self.known, self.known.state
        self.is_heard_of = True
        if row.context_id is None:
            row.context_id = entry.event.context_id
        if labels is not NO_LABELS:
            self.labels = self.labels.filled_from(labels)
        for key, fact in changes.facts.items():
            if fact != known.facts.get(key):
                self.facts[key] = fact
        if changes.metadata is not None:
            self.details[_METADATA_POSITION] = dumps(changes.metadata)
        for position, message in changes.history.items():
            self.details[position] = payload = dumps(message.to_dict())
            if position > before.history_length:  # otherwise it replaces a shorter one
                row.size += len(payload) + _ROW_BYTES
        current = changes.state.current
        if current and current.seq > before.seq and current.state in _SETTLED:
            self.has_settled = True
        is_held = self._plan_waiting(entry, changes, now)
        if changes.state != before or row.held_until != self.stored_held_until:
            self.is_changed = True
        known.apply(changes)

        added = []
        for new in changes.updates:
            update = to_update(
                new.event, source=row.source, id=new.id, stale=new.stale, ambiguous=new.ambiguous
            )
            state = getattr(update, "state", None)
            # A pruned task's last text is gone, so nothing can refer to it.
            text = None if self._is_pruned else long_text(new.event)
            self.updates.append(DraftUpdate(new, update.kind, state, is_held and bool(state), text))
            added.append(update)
            row.updated_at = now
        return tuple(added)

    def finish(self) -> None:
        """Make the payloads and complete the row. The facts of long texts must be loaded."""
        row, state = self.row, self.known.state
        for update in self.updates:
            body = to_wire(update.new.event)
            if update.long_text:
                key, text = update.long_text
                last = self.facts.get(key) or self.known.facts.get(key)
                assert last is None or isinstance(last, LastText)
                body, update.base_seq, last = shorten(body, update.new.seq, text, last)
                if last:
                    self.facts[key] = last
            update.payload = dumps(body)
            row.size += len(update.payload) + _ROW_BYTES
        row.state = state.current.state if state.current else None
        row.memory, row.stage = dumps(state), int(state.ended)

    def _is_ended_by(self, changes: Changes) -> bool:
        return changes.state.ended and not self.known.state.ended

    def _plan_waiting(self, entry: Entry, changes: Changes, now: float) -> bool:
        """Set when to ask the agent and how long to wait. Returns whether a new status waits."""
        row, rules = self.row, entry.rules
        ends, is_final = self._is_ended_by(changes), waiting.is_final_answer(entry)
        hold = 0.0
        if ends or is_final:
            row.reconcile_at = None
        is_followed = entry.has_agent and row.size <= rules.max_task_bytes
        if is_followed and changes.updates and row.task_id is not None:
            row.reconciles = 0
            if not changes.state.ended:
                row.reconcile_at = waiting.next_check(entry, changes, row.reconcile_at, now)
            elif ends and waiting.must_fetch_ending(entry, changes, self._created_at):
                row.reconcile_at, hold = now, rules.reconcile_hold
        if ends and waiting.awaits_artifacts(entry, changes):
            if hold and entry.token:  # an outage must not give a sent task an empty result
                hold = max(hold, rules.reconcile_max)
            hold = max(hold, rules.ending_grace)
        if hold:
            row.held_until = now + hold
        elif is_final:
            row.held_until, self.is_released = None, True
        elif row.held_until and waiting.completes_result(changes):
            rest = rules.reconcile_hold if entry.has_agent else 0
            row.held_until = min(row.held_until, now + max(rest, waiting.AFTER_LATE_ARTIFACT))
        return bool(hold)
