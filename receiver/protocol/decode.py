"""Every dialect of a push body, read into one model."""

import dataclasses
from collections.abc import Callable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from receiver.errors import InvalidPayload
from receiver.protocol.events import (
    ArtifactEvent,
    Corrections,
    Event,
    MessageEvent,
    Snapshot,
    StatusEvent,
)
from receiver.protocol.fields import Fields, Reading
from receiver.protocol.jsontext import loads
from receiver.protocol.model import Artifact, Json, Message, Status
from receiver.protocol.parts import read_parts


class NotAnUpdate(InvalidPayload):
    """A JSON object that has none of an update's fields."""

    def __init__(self, values: Json) -> None:
        super().__init__(
            "the body is not an A2A update: expected one of the fields task, statusUpdate, "
            "artifactUpdate and message, or an object with status, artifact or messageId"
        )
        names = ", ".join(ascii(name[:30]) for name in islice(values, 5))
        self.found = f"an object with the fields {names}" if names else "an empty object"


def decode(body: bytes, *, max_depth: int = 100, max_id_length: int = 1024) -> Event:
    return decode_value(loads(body, max_depth), max_id_length=max_id_length)


def decode_value(value: Any, *, max_id_length: int = 1024) -> Event:
    reading = Reading(max_id_length)
    event = read_event(value, reading)
    if not reading.has_corrected:
        return event
    corrections = Corrections(
        uncorrected=read_event(value, Reading(max_id_length, correct=False)),
        unrecognised_parts=reading.unrecognised_parts,
    )
    return replace(event, corrections=corrections)


def read_event(value: Any, reading: Reading) -> Event:
    body = Fields(value, "", reading)
    event = _read_body(body)
    if event is None and body.has("result"):
        event = _read_body(body := body.child("result"))
    if event is not None:
        return event
    if body.has("jsonrpc") and body.has("error"):
        raise InvalidPayload("result is missing: the body is a JSON-RPC error")
    raise NotAnUpdate(body.values)


def _read_body(body: Fields) -> Event | None:
    get = body.any
    kind = get("kind")
    if isinstance(kind, str) and kind in _BY_KIND:
        return _BY_KIND[kind](body)
    # A bare object goes first: a vendor's field on it may be named like a wrapper.
    if get("taskId") is not None:
        if body.has("status"):
            return _status_event(body)
        if body.has("artifact"):
            return _artifact_event(body)
    elif get("id") is not None and body.has("status") and not body.has("jsonrpc"):
        # In A2A 0.1, only `final` tells a status event from a task.
        is_event = body.has("final") and not (body.has("artifacts") or body.has("history"))
        return _status_event(body) if is_event and body.reading.corrects() else _snapshot(body)
    for name, read in _BY_WRAPPER.items():
        if get(name) is not None:
            return read(body.child(name))
    for name, read in _BY_FIELD.items():
        if body.has(name):
            return read(body)
    return None


def _task_id(event: Fields) -> str:
    """A2A 0.1 calls it `id`."""
    task_id = event.optional_id("taskId")
    is_0_1 = task_id is None and not (event.has("jsonrpc") or event.has("kind"))
    if is_0_1 and event.string("id"):
        return event.id("id")
    return task_id or event.id("taskId")


def _context_id(event: Fields) -> str | None:
    """A2A 0.1 calls it `sessionId`."""
    return event.optional_id("contextId") or event.string("sessionId")


def _snapshot(task: Fields) -> Snapshot:
    task_id = task.id("id")
    status, timestamp_text = _status(task.child("status"))
    return Snapshot(
        task_id=task_id,
        context_id=_context_id(task),
        metadata=task.metadata(),
        generation=task.generation(),
        status=status,
        timestamp_text=timestamp_text,
        artifacts=_artifacts(task.children("artifacts")),
        history=tuple(map(read_message, task.children("history"))),
    )


def _status_event(event: Fields) -> StatusEvent:
    task_id = _task_id(event)
    status, timestamp_text = _status(event.child("status"))
    return StatusEvent(
        task_id=task_id,
        context_id=_context_id(event),
        metadata=event.metadata(),
        generation=event.generation(),
        status=status,
        timestamp_text=timestamp_text,
    )


def _artifact_event(event: Fields) -> ArtifactEvent:
    task_id, artifact = _task_id(event), event.child("artifact")
    append, last_chunk = event.get("append", bool), event.get("lastChunk", bool)
    if append is None and last_chunk is None:  # A2A 0.1 has them inside the artifact
        inside = artifact.flag("append"), artifact.flag("lastChunk")
        if inside != (None, None) and event.reading.corrects():
            append, last_chunk = inside
    return ArtifactEvent(
        task_id=task_id,
        context_id=_context_id(event),
        metadata=event.metadata(),
        generation=event.generation(),
        artifact=_artifact(artifact, position=0),
        append=bool(append),
        last_chunk=bool(last_chunk),
        expects_more=not last_chunk and (bool(append) or last_chunk is False),
    )


def _message_event(fields: Fields) -> MessageEvent:
    message = read_message(fields)
    if not message.id and (not message.parts or fields.has("artifactId")):
        raise fields.error("messageId", "is missing")  # so little is no message at all
    return MessageEvent(task_id=message.task_id, context_id=message.context_id, message=message)


def _status(status: Fields) -> tuple[Status, str | None]:
    """The status, and its timestamp as the sender wrote it."""
    state, message = status.state(), None
    if status.any("message") is not None:
        message = read_message(status.child("message"))
    elif type(status.any("update")) is dict:  # its name in the protobuf of 0.3
        update = status.child("update")
        if type(update.any("parts") or update.any("content")) is list and status.reading.corrects():
            message = read_message(update)
    timestamp = status.timestamp()
    text = status.any("timestamp") if timestamp else None
    return Status(state=state, timestamp=timestamp, message=message), text


def read_message(message: Fields) -> Message:
    return Message(
        id=message.optional_id("messageId") or "",
        role=message.role(),
        # The protobuf of 0.3 calls the parts `content`.
        parts=read_parts(message, "parts") or read_parts(message, "content"),
        task_id=message.optional_id("taskId"),
        context_id=message.optional_id("contextId"),
        metadata=message.metadata(),
        extensions=message.strings("extensions"),
        reference_task_ids=message.strings("referenceTaskIds"),
    )


def _artifacts(listed: list[Fields]) -> tuple[Artifact, ...]:
    """A task's artifacts. A2A 0.1 lists each chunk by itself, and often gives all the index 0."""
    artifacts: list[Artifact] = []
    positions: dict[str, int] = {}
    for position, fields in enumerate(listed):
        artifact = _artifact(fields, position)
        if artifact.id in positions and not fields.any("artifactId"):
            if fields.flag("append"):
                first = artifacts[positions[artifact.id]]
                parts = (*first.parts, *artifact.parts)
                artifacts[positions[artifact.id]] = dataclasses.replace(first, parts=parts)
                continue
            positions[artifact.id] = len(artifacts)
            artifact = dataclasses.replace(artifact, id=f"{artifact.id}.{position}")
        positions[artifact.id] = len(artifacts)
        artifacts.append(artifact)
    return tuple(artifacts)


def _artifact(artifact: Fields, position: int) -> Artifact:
    artifact_id = artifact.optional_id("artifactId")
    if artifact_id is None:
        if not artifact.has("parts"):
            raise artifact.error("artifactId", "is missing")  # so little is no artifact at all
        artifact_id = str(artifact.whole_number("index") if artifact.has("index") else position)
    return Artifact(
        id=artifact_id,
        name=artifact.get("name", str) or None,
        description=artifact.get("description", str) or None,
        parts=read_parts(artifact, "parts"),
        metadata=artifact.metadata(),
        extensions=artifact.strings("extensions"),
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
