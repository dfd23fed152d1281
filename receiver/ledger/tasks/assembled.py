"""One task, assembled from its rows and extended by those that come later."""

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.dedupe.state import TaskState
from receiver.ledger.tasks.stored import PayloadReader, read_history, read_task_state, reading
from receiver.protocol.assembly import Assembly
from receiver.protocol.copies import GrowingSequence, copy_json, copy_message, copy_status
from receiver.protocol.events import StatusEvent, timestamp_of
from receiver.protocol.jsontext import parse
from receiver.protocol.model import TERMINAL, Json, Message, State, Status, Task
from receiver.protocol.timestamps import is_later

_TASK_BYTES, _ROW_BYTES = 4096, 400  # about what a task's and a row's objects take in memory
_STATUSES_SEARCHED = 8  # for the agent's last message


class TaskRow(Struct):
    number: int
    source: str
    task_id: str | None
    context_id: str | None
    ref: str | None
    topic: str | None
    memory: str
    pruned_at: float | None
    overdue_at: float | None


class _ContentRow(Struct):
    seq: int
    replaces: int
    payload: str


class _StatusRow(Struct):
    seq: int
    stale: int
    payload: str


class _Said(Struct, frozen=True, kw_only=True):
    """A status with a message."""

    seq: int
    event: StatusEvent
    message: Message


class AssembledTask:
    def __init__(self, row: TaskRow) -> None:
        self._number, self._row = row.number, row
        self.state = TaskState()  # as of the last `extend`
        self._assembly = Assembly()
        self._status_size = 0
        self._metadata: Json = {}
        self._metadata_size = 0
        self._history = GrowingSequence(copy_message)
        self._history_size = 0
        self._fallback: Message | None = None
        self._said: _Said | None = None
        self._said_seq = 0  # up to which the statuses were searched

    @property
    def size(self) -> int:
        details = self._metadata_size + self._history_size
        return _TASK_BYTES + self._assembly.size + self._status_size + details

    def is_of(self, row: TaskRow) -> bool:
        """False once the task has been pruned, or removed and made again."""
        return (self._number, self._row.pruned_at) == (row.number, row.pruned_at)

    async def extend(self, tx: Transaction, row: TaskRow) -> None:
        """Read what has come since the last call."""
        state, payloads = read_task_state(row.memory), PayloadReader(tx, row.number)
        if state.seq > self.state.seq:
            await self._read_content(tx, payloads, state)
        await self._read_details(tx, state)
        self._row, self.state, self._fallback = row, state, None
        if not (self._assembly.has_artifact_text() or self._status().text):
            await self._search_statuses(tx, payloads)
            self._fallback = self._last_agent_message()

    def task(self) -> Task:
        """The task as of the last `extend`. It shares nothing that can be changed."""
        row, fallback = self._row, self._fallback
        assert row.task_id is not None
        return Task(
            id=row.task_id,
            source=row.source,
            context_id=row.context_id,
            status=copy_status(self._status()),
            artifacts=self._assembly.artifacts(),
            history=self._history.for_reader() if self._history.items else (),
            metadata=copy_json(self._metadata),
            ref=row.ref,
            topic=row.topic,
            pruned=row.pruned_at is not None,
            overdue=row.overdue_at is not None,
            fallback_message=fallback and copy_message(fallback),
        )

    async def _read_content(
        self, tx: Transaction, payloads: PayloadReader, state: TaskState
    ) -> None:
        current = state.current.seq if state.current else 0
        for row in await tx.fetch(
            _ContentRow, "task_content", task=self._number, after=self.state.seq, current=current
        ):
            size = _ROW_BYTES + len(row.payload)
            event = await payloads.event(row.seq, row.payload)
            self._assembly.add(event, bool(row.replaces), size=size)
            if row.seq == current:
                self._status_size = size

    async def _read_details(self, tx: Transaction, state: TaskState) -> None:
        number, known = self._number, self.state.history_length
        if state.metadata_digest != self.state.metadata_digest:
            for payload in await tx.values("task_details", task=number, first=0, last=0):
                with reading(number, "the metadata"):
                    self._metadata, self._metadata_size = dict(parse(payload)), len(payload)
        if state.history_edits != self.state.history_edits:
            self._history, self._history_size, known = GrowingSequence(copy_message), 0, 0
        if state.history_length > known:
            last = state.history_length
            payloads = await tx.values("task_details", task=number, first=known + 1, last=last)
            with reading(number, "the history"):
                self._history.items += map(read_history, payloads)
            self._history_size += sum(_ROW_BYTES + len(payload) for payload in payloads)

    def _status(self) -> Status:
        if self._assembly.status:
            return self._assembly.status
        current = self.state.current  # none has arrived, or its payload is pruned
        if current is None:
            return Status(state=State.UNKNOWN)
        return Status(state=current.state, timestamp=current.timestamp)

    async def _search_statuses(self, tx: Transaction, payloads: PayloadReader) -> None:
        """Find the last status that has a message."""
        after = max(self._said_seq, self.state.resumed_seq - 1)
        if after >= self.state.seq:
            return
        rows = await tx.fetch(
            _StatusRow,
            "last_statuses_with_parts",
            task=self._number,
            after=after,
            limit=_STATUSES_SEARCHED,
        )
        for row in reversed(rows):
            event = await payloads.event(row.seq, row.payload)
            if not (isinstance(event, StatusEvent) and event.status.message):
                continue
            if _has_content(event.status.message) and not (row.stale and self._is_late(event)):
                self._said = _Said(seq=row.seq, event=event, message=event.status.message)
        self._said_seq = self.state.seq

    def _is_late(self, stale: StatusEvent) -> bool:
        """Whether a stale status is not the agent's last word, though it arrived last."""
        if stale.status.state in TERMINAL:
            return stale.status.state is not self._status().state
        if not self.state.ended:
            return True
        # The ending has overtaken it.
        said = self._said
        return said is not None and is_later(timestamp_of(said.event), timestamp_of(stale)) is True

    def _last_agent_message(self) -> Message | None:
        """The agent's last message since the user's, from a status or from the history."""
        said = self._said
        if (
            said
            and said.seq >= self.state.resumed_seq
            and said.seq > self.state.history_seq
            and not any(_is_same(said.message, message) for message in self._history.items)
        ):
            return None if said.message.role == "user" else said.message
        for message in reversed(self._history.items):
            if message.role == "user":
                break
            if _has_content(message):
                return message
        return None


def _has_content(message: Message) -> bool:
    return any(p.text or p.raw or p.url or p.data is not None for p in message.parts)


def _is_same(one: Message, other: Message) -> bool:
    return one.id == other.id and one.parts == other.parts
