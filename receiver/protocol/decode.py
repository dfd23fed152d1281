"""Every dialect of a push body, read into one model."""

from collections.abc import Callable
from typing import Any

from receiver.errors import InvalidPayload
from receiver.protocol.events import ArtifactEvent, Event, MessageEvent, Snapshot, StatusEvent
from receiver.protocol.fields import Fields
from receiver.protocol.jsontext import loads
from receiver.protocol.model import Artifact, Message, Part, Status


def decode(body: bytes, *, max_depth: int = 100, max_id_length: int = 1024) -> Event:
    return decode_value(loads(body, max_depth), max_id_length=max_id_length)


def decode_value(value: Any, *, max_id_length: int = 1024) -> Event:
    body = Fields(value, "", max_id_length)
    reader = _reader(body)
    if reader is None and body.has("result"):
        body = body.child("result")
        reader = _reader(body)
    if reader is not None:
        return reader(body)
    if body.has("jsonrpc") and body.has("error"):
        raise InvalidPayload("result is missing: the body is a JSON-RPC error")
    raise InvalidPayload(
        "the body is not an A2A update: expected one of the fields task, statusUpdate, "
        "artifactUpdate and message, or an object with status, artifact or messageId"
    )


def _reader(body: Fields) -> Callable[[Fields], Event] | None:
    kind = body.any("kind")
    if isinstance(kind, str) and kind in _BY_KIND:
        return _BY_KIND[kind]
    # A bare object goes first: a vendor's field on it may be named like a wrapper.
    if body.has("taskId"):
        if body.has("status"):
            return _status_event
        if body.has("artifact"):
            return _artifact_event
    elif body.has("status") and body.has("id") and not body.has("jsonrpc"):
        return _snapshot
    for name, read in _BY_WRAPPER.items():
        if body.any(name) is not None:
            return lambda wrapper: read(wrapper.child(name))
    for name, read in _BY_FIELD.items():
        if body.has(name):
            return read
    return None


def _snapshot(task: Fields) -> Snapshot:
    return Snapshot(
        task.id("id"),
        task.optional_id("contextId"),
        task.metadata(),
        task.generation(),
        _status(task.child("status")),
        tuple(map(_artifact, task.children("artifacts"))),
        tuple(map(read_message, task.children("history"))),
    )


def _status_event(event: Fields) -> StatusEvent:
    return StatusEvent(
        event.id("taskId"),
        event.optional_id("contextId"),
        event.metadata(),
        event.generation(),
        _status(event.child("status")),
    )


def _artifact_event(event: Fields) -> ArtifactEvent:
    return ArtifactEvent(
        event.id("taskId"),
        event.optional_id("contextId"),
        event.metadata(),
        event.generation(),
        _artifact(event.child("artifact")),
        bool(event.get("append", bool)),
        bool(event.get("lastChunk", bool)),
    )


def _message_event(fields: Fields) -> MessageEvent:
    fields.id("messageId")  # optional inside a status or a history, but this one's only version
    message = read_message(fields)
    return MessageEvent(message.task_id, message.context_id, message)


def _status(status: Fields) -> Status:
    return Status(
        state=status.state(),
        timestamp=status.timestamp(),
        message=read_message(status.child("message")) if status.has("message") else None,
    )


def read_message(message: Fields) -> Message:
    return Message(
        id=message.optional_id("messageId") or "",
        role=message.role(),
        # The protobuf of 0.3 calls the parts `content`.
        parts=tuple(map(_part, message.children("parts") or message.children("content"))),
        task_id=message.optional_id("taskId"),
        context_id=message.optional_id("contextId"),
        metadata=message.metadata(),
        extensions=message.strings("extensions"),
        reference_task_ids=message.strings("referenceTaskIds"),
    )


def _artifact(artifact: Fields) -> Artifact:
    return Artifact(
        id=artifact.id("artifactId"),
        name=artifact.get("name", str) or None,
        description=artifact.get("description", str) or None,
        parts=tuple(map(_part, artifact.children("parts"))),
        metadata=artifact.metadata(),
        extensions=artifact.strings("extensions"),
    )


def _part(part: Fields) -> Part:
    if part.has("file"):
        file = part.child("file")
        return Part(
            raw=file.base64("bytes" if file.has("bytes") else "fileWithBytes"),
            url=file.get("uri", str) or file.get("fileWithUri", str),
            filename=file.get("name", str) or None,
            media_type=file.get("mimeType", str) or None,
            metadata=part.metadata(),
        )
    return Part(
        text=part.get("text", str),
        raw=part.base64("raw"),
        url=part.get("url", str),
        data=part.any("data"),
        filename=part.get("filename", str) or None,
        media_type=part.get("mediaType", str) or None,
        metadata=part.metadata(),
    )


_Readers = dict[str, Callable[[Fields], Event]]
_BY_KIND: _Readers = {
    "task": _snapshot,
    "status-update": _status_event,
    "artifact-update": _artifact_event,
    "message": _message_event,
}
_BY_WRAPPER: _Readers = {
    "statusUpdate": _status_event,
    "artifactUpdate": _artifact_event,
    "task": _snapshot,
    "message": _message_event,
}
# The last resort. It also lets an incomplete object fail with the name of what it lacks.
_BY_FIELD: _Readers = {
    "messageId": _message_event,
    "parts": _message_event,
    "artifact": _artifact_event,
    "status": _status_event,
    "taskId": _status_event,
}
