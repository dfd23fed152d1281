"""Builders of A2A 1.0 payloads.

Each status and message that they build is distinct, as an agent's would be. To test a redelivery,
push one payload twice.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any

from receiver.errors import InvalidPayload
from receiver.protocol.decode import decode
from receiver.protocol.events import MessageEvent
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Artifact, Content, Json, Message, Part, State, Status, present
from receiver.protocol.typed import to_json_value

_last_time = datetime.now(UTC)
_serials = count(1)


def status_update(
    state: str,
    content: Content | None = None,
    *,
    task_id: str = "task-1",
    context_id: str = "context-1",
    timestamp: datetime | str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Json:
    """A status, with `content` as its message. Its timestamp is by default the present."""
    status = _status(state, content, timestamp)
    update = present(taskId=task_id, contextId=context_id, status=status, metadata=metadata)
    return {"statusUpdate": update}


def artifact_update(
    content: Content,
    *,
    task_id: str = "task-1",
    context_id: str = "context-1",
    artifact_id: str = "result",
    name: str | None = None,
    append: bool = False,
    last_chunk: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> Json:
    """A whole artifact, or with `append` a further chunk of one."""
    update = present(
        taskId=task_id,
        contextId=context_id,
        artifact=Artifact(id=artifact_id, name=name, parts=_parts(content)).to_dict(),
        append=append,
        lastChunk=last_chunk,
        metadata=metadata,
    )
    return {"artifactUpdate": update}


def message(content: Content, *, task_id: str | None = None, context_id: str = "context-1") -> Json:
    """A message from the agent, by default outside any task."""
    return {"message": _message(content).to_dict() | present(taskId=task_id, contextId=context_id)}


def task_snapshot(
    state: str,
    content: Content | None = None,
    *,
    task_id: str = "task-1",
    context_id: str = "context-1",
    artifacts: Mapping[str, Content] | None = None,
    timestamp: datetime | str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Json:
    """A whole task. `artifacts` maps each artifact's id to its content."""
    task = present(
        id=task_id,
        contextId=context_id,
        status=_status(state, content, timestamp),
        artifacts=[
            Artifact(id=artifact_id, parts=_parts(parts)).to_dict()
            for artifact_id, parts in (artifacts or {}).items()
        ],
        metadata=metadata,
    )
    return {"task": task}


def _status(state: str, content: Content | None, timestamp: datetime | str | None) -> Json:
    if state not in set(State):
        raise ValueError(f"{state!r} is not a state; the states are {', '.join(State)}")
    if isinstance(timestamp, str):
        timestamp = _time(timestamp)
    return Status(
        state=State(state),
        timestamp=timestamp or _now(),
        message=None if content is None else _message(content),
    ).to_dict()


def _now() -> datetime:
    """Never the same twice."""
    global _last_time
    _last_time = max(datetime.now(UTC), _last_time + timedelta(microseconds=1))
    return _last_time


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(f"{text!r} is not a timestamp such as 2026-05-04T09:00:00Z") from None


def _message(content: Content) -> Message:
    return Message(id=f"message-{next(_serials)}", role="agent", parts=_parts(content))


def _parts(content: Content) -> Sequence[Part]:
    items = content if isinstance(content, Sequence) and not isinstance(content, str) else [content]
    return [_part(item) for item in items]


def _part(item: object) -> Part:
    if isinstance(item, Part):
        return item
    if isinstance(item, str):
        return Part(text=item)
    if (data := to_json_value(item)) is not None:
        return Part(data=data)
    if not isinstance(item, Mapping):
        raise InvalidPayload(
            "a part is a text, a Part, a dict, a Struct, a dataclass or a pydantic model, "
            f"not {type(item).__name__}"
        )
    event = decode(dumps({"message": {"messageId": "m", "parts": [dict(item)]}}).encode())
    assert isinstance(event, MessageEvent)
    [part] = event.message.parts
    if not part.to_dict().keys() & {"text", "raw", "url", "data"}:
        raise InvalidPayload("a part needs one of text, raw, url and data")
    return part
