"""Builders of A2A 1.0 payloads.

Each status and message that they build is distinct, as an agent's would be. To test a redelivery,
push one payload twice.
"""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any

from receiver.protocol.model import Artifact, Content, Json, Message, State, Status, present
from receiver.protocol.parts import to_parts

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
        artifact=Artifact(id=artifact_id, name=name, parts=to_parts(content)).to_dict(),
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
            Artifact(id=artifact_id, parts=to_parts(parts)).to_dict()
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
    return Message(id=f"message-{next(_serials)}", role="agent", parts=to_parts(content))
