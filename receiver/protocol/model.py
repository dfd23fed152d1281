"""What handlers see. `to_dict` gives A2A 1.0 JSON, whichever dialect the sender spoke."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from itertools import islice
from typing import Any, ClassVar, Protocol, TypeVar, overload

from msgspec import Struct

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.typed import from_json_value

T = TypeVar("T")
Json = dict[str, Any]


class State(StrEnum):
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
    """A piece of content: one of `text`, `raw`, `url` and `data` is set."""

    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = None
    filename: str | None = None
    media_type: str | None = None
    metadata: Json = {}

    def to_dict(self) -> Json:
        return present(
            text=self.text,
            raw=None if self.raw is None else b64encode(self.raw).decode(),
            url=self.url,
            data=self.data,
            filename=self.filename,
            mediaType=self.media_type,
            metadata=self.metadata or None,
        )


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump(self) -> Json: ...


# One part of a message: text, a `Part`, a part as A2A JSON, or an object to send as a data part.
PartContent = str | Part | Mapping[str, Any] | Struct | _Dataclass | _PydanticModel
# What can be sent to an agent: one part or several.
Content = PartContent | Sequence[PartContent]


def join_text(parts: Iterable[Part], start: str = "") -> str:
    """Join the text parts, pairing the halves of a character that was split between two."""
    text = "".join([part.text for part in parts if part.text])
    if text.isascii():
        return start + text
    seam = (start[-1:] + text).encode("utf-16-le", "surrogatepass")
    return start[:-1] + seam.decode("utf-16-le", "surrogatepass")


class PartLog:
    """The parts of a streaming artifact. It only grows, and joins each part's text once."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._joined = (0, "")

    def text(self, count: int) -> str:
        done, text = self._joined
        if done > count:
            done, text = 0, ""
        text = join_text(self.parts[done:count], text)
        self._joined = (count, text)
        return text


class Parts(Sequence[Part]):
    """What a `PartLog` holds now. Unlike a tuple, it costs nothing to make for every chunk."""

    def __init__(self, log: PartLog) -> None:
        self._log = log
        self._count = len(log.parts)

    @property
    def text(self) -> str:
        return self._log.text(self._count)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Part]:
        return islice(self._log.parts, self._count)

    @overload
    def __getitem__(self, index: int) -> Part: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Part]: ...
    def __getitem__(self, index: int | slice) -> Part | Sequence[Part]:
        if isinstance(index, slice):
            return tuple(self._log.parts[at] for at in range(self._count)[index])
        return self._log.parts[range(self._count)[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))


class Message(Struct, frozen=True, kw_only=True):
    id: str
    role: str  # "user", "agent" or "unspecified"
    parts: Sequence[Part] = ()
    task_id: str | None = None
    context_id: str | None = None
    metadata: Json = {}
    extensions: Sequence[str] = ()
    reference_task_ids: Sequence[str] = ()

    @property
    def text(self) -> str:
        return join_text(self.parts)

    def to_dict(self) -> Json:
        return present(
            messageId=self.id or None,
            contextId=self.context_id,
            taskId=self.task_id,
            role=f"ROLE_{self.role.upper()}",
            parts=[part.to_dict() for part in self.parts],
            metadata=self.metadata or None,
            extensions=list(self.extensions) or None,
            referenceTaskIds=list(self.reference_task_ids) or None,
        )


class Status(Struct, frozen=True, kw_only=True):
    state: State
    timestamp: datetime | None = None  # in UTC
    message: Message | None = None

    @property
    def text(self) -> str:
        return self.message.text if self.message else ""

    def to_dict(self) -> Json:
        return present(
            state=_WIRE_STATES[self.state],
            message=self.message and self.message.to_dict(),
            timestamp=self.timestamp and self.timestamp.isoformat().replace("+00:00", "Z"),
        )


class Artifact(Struct, frozen=True, kw_only=True):
    id: str
    name: str | None = None
    description: str | None = None
    parts: Sequence[Part] = ()
    metadata: Json = {}
    extensions: Sequence[str] = ()

    @property
    def text(self) -> str:
        return self.parts.text if isinstance(self.parts, Parts) else join_text(self.parts)

    def to_dict(self) -> Json:
        return present(
            artifactId=self.id,
            name=self.name,
            description=self.description,
            parts=[part.to_dict() for part in self.parts],
            metadata=self.metadata or None,
            extensions=list(self.extensions) or None,
        )


class Task(Struct, frozen=True, kw_only=True):
    """A task as the ledger knows it. Its state is `unknown` until a status arrives."""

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

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def text(self) -> str:
        if texts := [text for artifact in self.artifacts if (text := artifact.text)]:
            return "\n".join(texts)
        last = self.history[-1] if self.history else None
        return self.status.text or (last.text if last and last.role != "user" else "")

    def parse(self, kind: type[T], /) -> T:
        parts = [part for artifact in self.artifacts for part in artifact.parts]
        if data := [part.data for part in parts if part.data is not None]:
            return from_json_value(data[-1], kind)
        try:
            value = jsontext.parse(self.text)
        except ValueError as error:
            raise InvalidPayload(f"the answer has no data part and is not JSON: {error}") from None
        return from_json_value(value, kind)

    def to_dict(self) -> Json:
        return present(
            id=self.id,
            contextId=self.context_id,
            status=self.status.to_dict(),
            artifacts=[artifact.to_dict() for artifact in self.artifacts],
            history=[message.to_dict() for message in self.history],
            metadata=self.metadata or None,
        )


class Update(Struct, frozen=True, kw_only=True):
    """One distinct fact about a task."""

    kind: ClassVar[str]
    id: str
    source: str
    task_id: str | None
    context_id: str | None
    metadata: Json = {}
    generation: int = 0  # 0: the sender has none
    stale: bool = False
    ambiguous: bool = False

    @property
    def text(self) -> str:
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
    kind: ClassVar[str] = "status"
    task_id: str
    status: Status

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def text(self) -> str:
        return self.status.text

    def to_dict(self) -> Json:
        return super().to_dict() | {"state": self.state.value, "status": self.status.to_dict()}


class ArtifactUpdate(Update, frozen=True, kw_only=True):
    kind: ClassVar[str] = "artifact"
    task_id: str
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False

    @property
    def text(self) -> str:
        return self.artifact.text

    def to_dict(self) -> Json:
        return super().to_dict() | {
            "artifact": self.artifact.to_dict(),
            "append": self.append,
            "last_chunk": self.last_chunk,
        }


class MessageUpdate(Update, frozen=True, kw_only=True):
    kind: ClassVar[str] = "message"
    message: Message

    @property
    def text(self) -> str:
        return self.message.text

    def to_dict(self) -> Json:
        return super().to_dict() | {"message": self.message.to_dict()}
