"""What handlers see. `to_dict` gives A2A 1.0 JSON, whichever dialect the sender spoke."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.errors import InvalidPayload
from receiver.protocol.answer import NOTHING, Answer, Said, find_answer, find_question
from receiver.protocol.content import Content as Content
from receiver.protocol.content import Json as Json
from receiver.protocol.content import Part as Part
from receiver.protocol.content import join_text as join_text
from receiver.protocol.typed import from_json_value

T = TypeVar("T")


class State(StrEnum):
    """The state of a task. Each equals its name as a string: `task.state == "completed"`."""

    SUBMITTED = "submitted"
    WORKING = "working"
    INPUT_REQUIRED = "input-required"
    AUTH_REQUIRED = "auth-required"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELED = "canceled"
    REJECTED = "rejected"
    UNKNOWN = "unknown"


TERMINAL = frozenset({State.COMPLETED, State.FAILED, State.CANCELED, State.REJECTED})
QUESTIONS = frozenset({State.INPUT_REQUIRED, State.AUTH_REQUIRED})
_WIRE_STATES = {state: f"TASK_STATE_{state.name}" for state in State}
_WIRE_STATES[State.UNKNOWN] = "TASK_STATE_UNSPECIFIED"


def object_or_empty(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def present(**fields: Any) -> Json:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


class Message(Struct, frozen=True, kw_only=True):
    """Something said by the `role` "user" or "agent", or "unspecified". `id` may be empty."""

    id: str
    role: str
    parts: Sequence[Part] = ()
    task_id: str | None = None
    context_id: str | None = None
    metadata: Json = {}
    extensions: Sequence[str] = ()
    reference_task_ids: Sequence[str] = ()

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return join_text(self.parts)

    def to_dict(self) -> Json:
        """The message as A2A 1.0 JSON."""
        message: Json = {"messageId": self.id} if self.id else {}
        if self.context_id is not None:
            message["contextId"] = self.context_id
        if self.task_id is not None:
            message["taskId"] = self.task_id
        message["role"] = f"ROLE_{self.role.upper()}"
        message["parts"] = [part.to_dict() for part in self.parts]
        if self.metadata:
            message["metadata"] = self.metadata
        if self.extensions:
            message["extensions"] = list(self.extensions)
        if self.reference_task_ids:
            message["referenceTaskIds"] = list(self.reference_task_ids)
        return message


class Status(Struct, frozen=True, kw_only=True):
    """A task's state, with the agent's `message` about it and its `timestamp` in UTC, if any."""

    state: State
    timestamp: datetime | None = None
    message: Message | None = None

    @property
    def text(self) -> str:
        """The text of the message, or "" without one."""
        return self.message.text if self.message else ""

    def to_dict(self) -> Json:
        """The status as A2A 1.0 JSON."""
        status: Json = {"state": _WIRE_STATES[self.state]}
        if self.message:
            status["message"] = self.message.to_dict()
        if self.timestamp:
            status["timestamp"] = self.timestamp.isoformat().replace("+00:00", "Z")
        return status


def said_in(message: Message | None) -> Said:
    return Said.of(message.parts) if message else NOTHING


def own_copy(value: Any) -> Any:
    """A copy of JSON, parts, messages or a status that shares nothing which can be changed."""
    kind = type(value)
    if kind is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(own_copy, value))
    if kind is Part:
        return replace(value, data=own_copy(value.data), metadata=own_copy(value.metadata))
    if kind is Message:
        return replace(value, parts=own_copy(value.parts), metadata=own_copy(value.metadata))
    return replace(value, message=own_copy(value.message)) if kind is Status else value


class _Assembled:
    """Each reader of a task gets its own parts and history, but only if it looks at them.

    Copying them at every load would make a long stream's cost grow with its square.
    """

    def _sharing(self, name: str, items: list[Any], /, **known: object) -> Self:
        """Make the field `name` a copy of these items, to which others may still append."""
        del self.__dict__[name]
        self.__dict__.update(known, _shared=(name, items, len(items)))
        return self

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name):
            shared, items, length = self.__dict__.get("_shared", (None, (), 0))
            if name != shared:
                return object.__getattribute__(self, name)
            return self.__dict__.setdefault(name, own_copy(tuple(items[:length])))


@dataclass(frozen=True, kw_only=True)
class Artifact(_Assembled):
    """A result of a task. In a `Task` it has all its chunks so far, and in an update just one."""

    id: str
    name: str | None = None
    description: str | None = None
    parts: Sequence[Part] = field(default_factory=tuple)
    metadata: Json = field(default_factory=dict)
    extensions: Sequence[str] = ()

    @cached_property
    def text(self) -> str:
        """The text parts, joined."""
        return join_text(self.parts)

    def to_dict(self) -> Json:
        """The artifact as A2A 1.0 JSON."""
        return present(
            artifactId=self.id,
            name=self.name,
            description=self.description,
            parts=[part.to_dict() for part in self.parts],
            metadata=self.metadata or None,
            extensions=list(self.extensions) or None,
        )


class Question(Struct, frozen=True, kw_only=True):
    """What a task asks. `reply` takes the `id`. `data` is set if the agent has asked with data."""

    id: str
    text: str
    data: Any = None


@dataclass(frozen=True, kw_only=True)
class Task(_Assembled):
    """A task as the ledger knows it, assembled from all its updates so far.

    `text`, `data` and `files` are the answer alone. `artifacts` and `history` keep everything.

    Attributes:
        ref: The caller's reference, given to `send`, `track` or `push_config`.
        topic: The caller's label for the kind of work, by which handlers can choose tasks.
        account: Whose credentials the calls about it use.
        question: The `Question`, while the task waits for an answer.
        pruned: Its payloads were removed, so an empty result is not the agent's answer.
        overdue: Its deadline passed, or its agent lost it, before it ended.
        gone: Its agent no longer knows it.
        error: Why it is no longer followed, such as a result that is too large.
        fallback_message: The agent's last message since the user's. It is set only when
            neither the artifacts nor the status have the answer.
    """

    id: str
    source: str
    context_id: str | None
    status: Status
    artifacts: Sequence[Artifact] = ()
    history: Sequence[Message] = field(default_factory=tuple)
    metadata: Json = field(default_factory=dict)
    ref: str | None = None
    topic: str | None = None
    account: str | None = None
    question: Question | None = None
    pruned: bool = False
    overdue: bool = False
    gone: bool = False
    error: str | None = None
    fallback_message: Message | None = None

    @property
    def state(self) -> State:
        """The state of the current status. It is `unknown` until a status arrives."""
        return self.status.state

    @property
    def ended(self) -> bool:
        """Whether it is completed, failed, canceled or rejected."""
        return self.state in TERMINAL

    @property
    def text(self) -> str:
        """The agent's answer, without thoughts, tool calls, old questions or stock phrases.

        This is the text of the artifacts that have any, joined by newlines. Otherwise it is the
        current status's text or question, or else that of the agent's last message.
        """
        answer = self._answer
        if self.question and not (answer.is_settled and answer.text):
            return self.question.text
        return answer.text

    @cached_property
    def data(self) -> Any:
        """The last data part, else `text` or its code block as a JSON object or array, or None."""
        with suppress(InvalidPayload):
            value = self._answer.value()
            if self._answer.data or isinstance(value, dict | list):
                return own_copy(value)
        return None

    @cached_property
    def files(self) -> tuple[Part, ...]:
        """The answer's file parts. Each has `raw` or `url`."""
        return tuple(map(own_copy, self._answer.files))

    def parse(self, kind: type[T], /) -> T:
        """`data` as a Struct, dataclass or pydantic model: `task.parse(Score)`.

        `7.0` is a good `int`, and so is the text "7".

        Raises:
            InvalidPayload: There is no answer, or it does not fit. The message names the field.
        """
        if not (self._answer.data or self._answer.text):
            cause = "its payloads were pruned" if self.pruned else "it has neither data nor text"
            raise InvalidPayload(f"the task has no answer to parse: {cause}")
        return from_json_value(self._answer.value(), kind)

    @cached_property
    def _answer(self) -> Answer:
        """Loading a task sets this, since it knows more and need not read every part again."""
        artifacts = [Said.of(a.parts).in_artifact(a.name, a.metadata) for a in self.artifacts]
        status = said_in(self.status.message).in_status()
        return find_answer(artifacts, status, said_in(self.fallback_message))

    def to_dict(self) -> Json:
        """The task as A2A 1.0 JSON."""
        return present(
            id=self.id,
            contextId=self.context_id,
            status=self.status.to_dict(),
            artifacts=[artifact.to_dict() for artifact in self.artifacts],
            history=[message.to_dict() for message in self.history],
            metadata=self.metadata or None,
        )


class Update(Struct, frozen=True, kw_only=True):
    """One distinct fact about a task: a `StatusUpdate`, `ArtifactUpdate` or `MessageUpdate`.

    Attributes:
        kind: "status", "artifact" or "message".
        id: The same for every delivery of this update.
        generation: The sender's count of the task's changes, or 0 if it has none.
        stale: It arrived after something newer, so it is no part of the assembled task.
        ambiguous: It repeats an earlier update, and may be either new or a redelivery.
    """

    kind: ClassVar[str]
    id: str
    source: str
    task_id: str | None
    context_id: str | None
    metadata: Json = {}
    generation: int = 0
    stale: bool = False
    ambiguous: bool = False

    @property
    def text(self) -> str:
        """The text of the status, chunk or message, without the model's thoughts."""
        raise NotImplementedError

    def to_dict(self) -> Json:
        """The update's attributes by name, with A2A 1.0 JSON for the objects in it."""
        return {
            "id": self.id,
            "kind": self.kind,
            "source": self.source,
            "task_id": self.task_id,
            "context_id": self.context_id,
            "metadata": self.metadata,
            "generation": self.generation,
            "stale": self.stale,
            "ambiguous": self.ambiguous,
            "text": self.text,
        }


class StatusUpdate(Update, frozen=True, kw_only=True):
    """The task has a new status."""

    kind: ClassVar[str] = "status"
    task_id: str
    status: Status

    @property
    def state(self) -> State:
        """The state of this status. The task may have moved on since."""
        return self.status.state

    @property
    def text(self) -> str:
        """The text of the status's message or question, or "" without one."""
        said = said_in(self.status.message)
        return find_question((), said, NOTHING)[0] if self.state in QUESTIONS else said.visible_text

    def to_dict(self) -> Json:
        """The update's attributes by name, with the status as A2A 1.0 JSON."""
        return super().to_dict() | {"state": self.state.value, "status": self.status.to_dict()}


class ArtifactUpdate(Update, frozen=True, kw_only=True):
    """A whole artifact or, with `append`, a further chunk. `last_chunk` marks a stream's end."""

    kind: ClassVar[str] = "artifact"
    task_id: str
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False

    @property
    def text(self) -> str:
        """The text of this chunk alone, or its question. `task.text` has the answer so far."""
        said = Said.of(self.artifact.parts).in_artifact(self.artifact.name, {})
        return find_question([said], NOTHING, NOTHING)[0] if said.is_question else said.visible_text

    def to_dict(self) -> Json:
        """The update's attributes by name, with the artifact as A2A 1.0 JSON."""
        return super().to_dict() | {
            "artifact": self.artifact.to_dict(),
            "append": self.append,
            "last_chunk": self.last_chunk,
        }


class MessageUpdate(Update, frozen=True, kw_only=True):
    """A message that came by itself. Its `task_id` is None if it belongs to no task."""

    kind: ClassVar[str] = "message"
    message: Message

    @property
    def text(self) -> str:
        """The text of the message."""
        return said_in(self.message).visible_text

    def to_dict(self) -> Json:
        """The update's attributes by name, with the message as A2A 1.0 JSON."""
        return super().to_dict() | {"message": self.message.to_dict()}
