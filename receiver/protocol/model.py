"""What handlers see. `to_dict` gives A2A 1.0 JSON, whichever dialect the sender spoke."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Protocol, TypeVar

from msgspec import Struct

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.typed import from_json_value

T = TypeVar("T")
Json = dict[str, Any]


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


def present(**fields: Any) -> Json:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


class Part(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    """A piece of content: `text`, a file's bytes (`raw`), a file's `url`, or JSON `data`.

    A part in a form that the receiver does not know is kept whole in `data`.
    """

    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = None
    filename: str | None = None
    media_type: str | None = None
    metadata: Json = {}

    def to_dict(self) -> Json:
        """The part as A2A 1.0 JSON."""
        part: Json = {}
        if self.text is not None:
            part["text"] = self.text
        if self.raw is not None:
            part["raw"] = b64encode(self.raw).decode()
        if self.url is not None:
            part["url"] = self.url
        if self.data is not None or not part:
            part["data"] = self.data
        if self.filename is not None:
            part["filename"] = self.filename
        if self.media_type is not None:
            part["mediaType"] = self.media_type
        if self.metadata:
            part["metadata"] = self.metadata
        return part


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump(self) -> Json: ...


# One part of a message: text, a `Part`, a part as A2A JSON, or an object to send as a data part.
PartContent = str | Part | Mapping[str, Any] | Struct | _Dataclass | _PydanticModel
# What can be sent to an agent: one part or several.
Content = PartContent | Sequence[PartContent]


def join_text(parts: Iterable[Part], start: str = "") -> str:
    """`start` and the text parts, pairing the halves of a character that was split between two."""
    text = "".join([part.text for part in parts if part.text])
    if text.isascii():
        return start + text
    seam = (start[-1:] + text).encode("utf-16-le", "surrogatepass")
    return start[:-1] + seam.decode("utf-16-le", "surrogatepass")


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


class Artifact(Struct, frozen=True, kw_only=True):
    """A result of a task. In a `Task` it has all its chunks so far, and in an update just one."""

    id: str
    name: str | None = None
    description: str | None = None
    parts: Sequence[Part] = ()
    metadata: Json = {}
    extensions: Sequence[str] = ()

    @property
    def text(self) -> str:
        """The text parts, joined."""
        # The parts of an assembled artifact keep their text, so that each chunk is joined once.
        joined: str | None = getattr(self.parts, "text", None)
        return join_text(self.parts) if joined is None else joined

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


class Task(Struct, frozen=True, kw_only=True):
    """A task as the ledger knows it, assembled from all its updates so far.

    Attributes:
        ref: The caller's reference, given to `send`, `track` or `push_config`.
        topic: The caller's label for the kind of work, by which handlers can choose tasks.
        pruned: Its payloads were removed, so an empty result is not the agent's answer.
        overdue: Its deadline passed, or its agent lost it, before it ended.
        fallback_message: The agent's last message since the user's. It is set only when
            neither the artifacts nor the status have any text.
    """

    id: str
    source: str
    context_id: str | None
    status: Status
    artifacts: Sequence[Artifact] = ()
    history: Sequence[Message] = ()
    metadata: Json = {}
    ref: str | None = None
    topic: str | None = None
    pruned: bool = False
    overdue: bool = False
    fallback_message: Message | None = None

    @property
    def state(self) -> State:
        """The state of the current status. It is `unknown` until a status arrives."""
        return self.status.state

    @property
    def text(self) -> str:
        """The agent's answer, wherever it has put it.

        This is the text of the artifacts that have any, joined by newlines. Otherwise it is the
        current status's text, or else that of the agent's last message since the user's.
        """
        if texts := [text for artifact in self.artifacts if (text := artifact.text)]:
            return "\n".join(texts)
        return self.status.text or (self.fallback_message.text if self.fallback_message else "")

    def parse(self, kind: type[T], /) -> T:
        """The answer as a Struct, dataclass or pydantic model: `task.parse(Score)`.

        It reads the answer's last data part, or else its text as JSON. `7.0` is a good `int`.

        Raises:
            InvalidPayload: There is no answer, or it does not fit. The message names the field.
        """
        messages = [message for message in (self.status.message, self.fallback_message) if message]
        places: list[Sequence[Artifact | Message]] = [self.artifacts, *([m] for m in messages)]
        for place in places:
            if data := [p.data for each in place for p in each.parts if p.data is not None]:
                return from_json_value(data[-1], kind)
            if any(each.text for each in place):
                return from_json_value(_parse_answer(self.text), kind)
        cause = "its payloads were pruned" if self.pruned else "it has neither data nor text"
        raise InvalidPayload(f"the task has no answer to parse: {cause}")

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


def _parse_answer(text: str) -> Any:
    try:
        return jsontext.loads(text)
    except InvalidPayload as error:
        problem = str(error).removeprefix("the body ")
        raise InvalidPayload(f"the answer has no data part, and its text {problem}") from None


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
        """The text of the status, chunk or message."""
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
        """The text of the status's message, or "" without one."""
        return self.status.text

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
        """The text of this chunk alone. `task.artifacts` has the text so far."""
        return self.artifact.text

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
        return self.message.text

    def to_dict(self) -> Json:
        """The update's attributes by name, with the message as A2A 1.0 JSON."""
        return super().to_dict() | {"message": self.message.to_dict()}
