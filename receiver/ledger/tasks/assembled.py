"""Tasks, assembled from their rows and extended by those that come later."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.dedupe.state import TaskState
from receiver.ledger.tasks.stored import (
    PayloadReader,
    TaskRow,
    UpdateRow,
    read_history,
    read_task_state,
    reading,
)
from receiver.protocol.answer import NOTHING, Said, find_answer, find_question
from receiver.protocol.assembly import ArtifactAssembly
from receiver.protocol.events import ArtifactEvent, StatusEvent, timestamp_of
from receiver.protocol.jsontext import parse
from receiver.protocol.model import (
    QUESTIONS,
    TERMINAL,
    Json,
    Message,
    Question,
    State,
    Status,
    Task,
    own_copy,
    said_in,
)
from receiver.protocol.timestamps import is_later

_TASK_BYTES, _ROW_BYTES = 4096, 500  # about what a task's and a row's objects take in memory
_STATUSES_SEARCHED = 8  # for the agent's last message


class _Spoken(Struct, frozen=True, kw_only=True):
    """A status with a message."""

    seq: int
    event: StatusEvent
    message: Message


class AssembledTask:
    def __init__(self, row: TaskRow) -> None:
        self.row = row
        self.state = TaskState()  # as of the last `extend`
        self._artifacts: dict[str, ArtifactAssembly] = {}
        self._artifact_seqs: dict[str, int] = {}  # of each one's last update
        self._current: tuple[str, Status] | None = None  # with its update's id
        self._questions: list[tuple[int, Message]] = []  # each after so many artifacts
        self._metadata: Json = {}
        self._history: list[Message] = []  # only appended to, since loaded tasks share it
        self._sizes = dict.fromkeys(("status", "questions", "metadata", "history"), 0)
        self._fallback: Message | None = None
        self._spoken: _Spoken | None = None
        self._searched_seq = 0  # up to which the statuses were searched

    @property
    def size(self) -> int:
        artifacts = sum(each.size for each in self._artifacts.values())
        return _TASK_BYTES + artifacts + sum(self._sizes.values())

    def is_of(self, row: TaskRow) -> bool:
        """False once the task has been pruned, or removed and made again."""
        return (self.row.number, self.row.pruned_at) == (row.number, row.pruned_at)

    @staticmethod
    async def extend(tx: Transaction, tasks: Sequence["AssembledTask"]) -> None:
        """Bring the tasks up to their rows, with the same few statements for any number."""
        by_number = {task.row.number: task for task in tasks}
        contents, ranges = [], []
        for number, task in by_number.items():
            known, task.state = task.state, read_task_state(task.row.memory)
            if task.state.seq > known.seq:
                contents.append((number, known.seq, task._current_seq))
            ranges += [(number, *each) for each in task._new_details(known)]

        payloads = {number: PayloadReader(tx, number) for number in by_number}
        for row in await tx.fetch(UpdateRow, "task_content", tasks=contents) if contents else ():
            event = await payloads[row.task].event(row.seq, row.payload)
            by_number[row.task]._add_update(row, event)
        for number, *detail in await tx.run("task_details", ranges=ranges) if ranges else ():
            by_number[number]._add_detail(*detail)
        for number, task in by_number.items():
            await task._find_answer(tx, payloads[number])

    def task(self) -> Task:
        """The task as of the last `extend`. It shares nothing that can be changed."""
        row = self.row
        assert row.task_id is not None
        return Task(
            id=row.task_id,
            source=row.source,
            context_id=row.context_id,
            status=own_copy(self._status()),
            artifacts=tuple([each.artifact() for each in self._artifacts.values()]),
            metadata=own_copy(self._metadata),
            ref=row.ref,
            topic=row.topic,
            account=row.account,
            question=self._question(),
            pruned=row.pruned_at is not None,
            overdue=row.overdue_at is not None,
            gone=row.gone_at is not None,
            error=row.error,
            fallback_message=own_copy(self._fallback),
        )._sharing("history", self._history, _answer=self._answer)

    @property
    def _current_seq(self) -> int:
        return self.state.current.seq if self.state.current else 0

    def _new_details(self, known: TaskState) -> Iterator[tuple[int, int]]:
        """The ranges of positions that have changed since the task had the state `known`."""
        if self.state.metadata_digest != known.metadata_digest:
            yield 0, 0
        length = known.history_length
        if self.state.history_edits != known.history_edits:
            self._history, self._sizes["history"], length = [], 0, 0
        if self.state.history_length > length:
            yield length + 1, self.state.history_length

    def _add_detail(self, position: int, payload: str) -> None:
        with reading(self.row.number, "the history" if position else "the metadata"):
            if position:
                self._history.append(read_history(payload))
                self._sizes["history"] += _ROW_BYTES + len(payload)
            else:
                self._metadata, self._sizes["metadata"] = dict(parse(payload)), len(payload)

    def _add_update(self, row: UpdateRow, event: object) -> None:
        size = _ROW_BYTES + len(row.payload)
        if isinstance(event, ArtifactEvent):
            artifact_id = event.artifact.id
            if artifact_id not in self._artifacts:
                self._artifacts[artifact_id] = ArtifactAssembly(artifact_id)
            self._artifacts[artifact_id].add(event, bool(row.replaces), size=size)
            self._artifact_seqs[artifact_id] = row.seq
        elif isinstance(event, StatusEvent):
            if row.seq == self._current_seq:
                self._current, self._sizes["status"] = (row.id, event.status), size
            if event.status.state in QUESTIONS and event.status.message:
                self._questions.append((len(self._artifacts), event.status.message))
                self._sizes["questions"] += size

    def _status(self) -> Status:
        if self._current:
            return self._current[1]
        current = self.state.current  # none has arrived, or its payload is pruned
        if current is None:
            return Status(state=State.UNKNOWN)
        return Status(state=current.state, timestamp=current.timestamp)

    async def _find_answer(self, tx: Transaction, payloads: PayloadReader) -> None:
        artifacts = [each.said() for each in self._artifacts.values()]
        for position, question in reversed(self._questions):
            # A tool call that asks the user stands in a status, and its announcement before it.
            if call := said_in(question).call:
                artifacts.insert(position, Said.of([call]))
        status = self._said_in_status(self._status().message)
        self._answer, self._fallback = find_answer(artifacts, status, NOTHING), None
        if not self._answer.is_settled:
            await self._search_statuses(tx, payloads)
            self._fallback = self._last_agent_message()
            self._answer = find_answer(artifacts, status, said_in(self._fallback))

    def _question(self) -> Question | None:
        if not self._current or self._current[1].state not in QUESTIONS or self.row.gone_at:
            return None
        update_id, status = self._current
        artifacts = [
            self._artifacts[artifact_id].said()
            for artifact_id, seq in self._artifact_seqs.items()
            if seq > self.state.resumed_seq
        ]
        text, data = find_question(artifacts, said_in(status.message), said_in(self._fallback))
        return Question(id=update_id, text=text, data=own_copy(data))

    def _said_in_status(self, message: Message | None) -> Said:
        """Some agents leave their question in the status when the task goes on."""
        return NOTHING if self._is_old_question(message) else said_in(message).in_status()

    def _is_old_question(self, message: Message | None) -> bool:
        if message is None or self._status().state in QUESTIONS:
            return False
        return any(_is_same(message, question) for _, question in self._questions)

    async def _search_statuses(self, tx: Transaction, payloads: PayloadReader) -> None:
        """Find the last status that says something."""
        after = max(self._searched_seq, self.state.resumed_seq - 1)
        if after >= self.state.seq:
            return
        rows = await tx.fetch(
            UpdateRow,
            "last_statuses_with_parts",
            task=self.row.number,
            after=after,
            limit=_STATUSES_SEARCHED,
        )
        for row in reversed(rows):
            event = await payloads.event(row.seq, row.payload)
            if not (isinstance(event, StatusEvent) and (message := event.status.message)):
                continue
            if not (self._said_in_status(message).is_empty or (row.stale and self._is_late(event))):
                self._spoken = _Spoken(seq=row.seq, event=event, message=message)
        self._searched_seq = self.state.seq

    def _is_late(self, stale: StatusEvent) -> bool:
        """Whether a stale status is not the agent's last word, though it arrived last."""
        if stale.status.state in TERMINAL:
            return stale.status.state is not self._status().state
        if not self.state.ended:
            return True
        # The ending has overtaken it.
        said = self._spoken
        return said is not None and is_later(timestamp_of(said.event), timestamp_of(stale)) is True

    def _last_agent_message(self) -> Message | None:
        """The agent's last message since the user's, from a status or from the history."""
        spoken = self._spoken
        if (
            spoken
            and spoken.seq >= self.state.resumed_seq
            and spoken.seq > self.state.history_seq
            and not any(_is_same(spoken.message, message) for message in self._history)
        ):
            return None if spoken.message.role == "user" else spoken.message
        for message in reversed(self._history):
            if message.role == "user" or self._is_old_question(message):
                break
            if not said_in(message).is_empty:
                return message
        return None


def _is_same(one: Message, other: Message) -> bool:
    return one.id == other.id and one.parts == other.parts
