"""What one body says, before anything is known of whether it is new."""

from msgspec import Struct
from msgspec.structs import replace

from receiver.protocol.model import (
    Artifact,
    ArtifactUpdate,
    Json,
    Message,
    MessageUpdate,
    Status,
    StatusUpdate,
    Update,
)
from receiver.protocol.timestamps import Timestamp


class Corrections(Struct, frozen=True, kw_only=True):
    """Goes with a body that the first ledger format misread. See `fields.Reading`."""

    uncorrected: "Event"
    unrecognised_parts: int  # how many parts were kept whole, as data


class _OfTask(Struct, frozen=True, kw_only=True):
    task_id: str
    context_id: str | None
    metadata: Json = {}
    generation: int = 0
    corrections: Corrections | None = None


class StatusEvent(_OfTask, frozen=True, kw_only=True):
    status: Status
    timestamp_text: str | None = None  # as the sender wrote it


class ArtifactEvent(_OfTask, frozen=True, kw_only=True):
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False
    expects_more: bool = False  # it appends without `lastChunk`, or says `"lastChunk": false`


class MessageEvent(Struct, frozen=True, kw_only=True):
    task_id: str | None
    context_id: str | None
    message: Message
    corrections: Corrections | None = None


class Snapshot(_OfTask, frozen=True, kw_only=True):
    """A whole task."""

    status: Status
    timestamp_text: str | None = None  # as the sender wrote it
    artifacts: tuple[Artifact, ...] = ()
    history: tuple[Message, ...] = ()


Single = StatusEvent | ArtifactEvent | MessageEvent
Event = Single | Snapshot


def timestamp_of(event: StatusEvent | Snapshot) -> Timestamp | None:
    moment = event.status.timestamp
    return Timestamp(moment, event.timestamp_text or moment.isoformat()) if moment else None


def to_update(event: Single, *, source: str, id: str, stale: bool, ambiguous: bool) -> Update:
    if isinstance(event, StatusEvent):
        return StatusUpdate(
            id=id,
            source=source,
            task_id=event.task_id,
            context_id=event.context_id,
            metadata=event.metadata,
            generation=event.generation,
            stale=stale,
            ambiguous=ambiguous,
            status=event.status,
        )
    if isinstance(event, ArtifactEvent):
        return ArtifactUpdate(
            id=id,
            source=source,
            task_id=event.task_id,
            context_id=event.context_id,
            metadata=event.metadata,
            generation=event.generation,
            stale=stale,
            ambiguous=ambiguous,
            artifact=event.artifact,
            append=event.append,
            last_chunk=event.last_chunk,
        )
    return MessageUpdate(
        id=id,
        source=source,
        task_id=event.task_id,
        context_id=event.context_id,
        metadata=event.message.metadata,
        message=event.message,
    )


def to_wire(event: Single) -> Json:
    """The event as an A2A 1.0 `StreamResponse`."""
    if isinstance(event, MessageEvent):
        return {"message": event.message.to_dict()}
    body: Json = {"taskId": event.task_id}
    if event.context_id is not None:
        body["contextId"] = event.context_id
    if event.metadata:
        body["metadata"] = event.metadata
    if event.generation:
        body["generation"] = str(event.generation)
    if isinstance(event, StatusEvent):
        if event.timestamp_text:  # its precision and zone decide the order of an export's statuses
            body["status"] = replace(event.status, timestamp=None).to_dict()
            body["status"]["timestamp"] = event.timestamp_text
        else:
            body["status"] = event.status.to_dict()
        return {"statusUpdate": body}
    body["artifact"] = event.artifact.to_dict()
    if event.append:
        body["append"] = True
    if event.last_chunk:
        body["lastChunk"] = True
    return {"artifactUpdate": body}
