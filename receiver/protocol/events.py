"""What one body says, before anything is known of whether it is new."""

from msgspec import Struct

from receiver.protocol.model import (
    Artifact,
    ArtifactUpdate,
    Json,
    Message,
    MessageUpdate,
    Status,
    StatusUpdate,
    Update,
    present,
)


class StatusEvent(Struct, frozen=True):
    task_id: str
    context_id: str | None
    metadata: Json
    generation: int
    status: Status


class ArtifactEvent(Struct, frozen=True):
    task_id: str
    context_id: str | None
    metadata: Json
    generation: int
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False


class MessageEvent(Struct, frozen=True):
    task_id: str | None
    context_id: str | None
    message: Message


class Snapshot(Struct, frozen=True):
    """A whole task."""

    task_id: str
    context_id: str | None
    metadata: Json
    generation: int
    status: Status
    artifacts: tuple[Artifact, ...] = ()
    history: tuple[Message, ...] = ()


Single = StatusEvent | ArtifactEvent | MessageEvent
Event = Single | Snapshot


def to_update(event: Single, source: str, id: str, stale: bool, ambiguous: bool) -> Update:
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
    body = present(
        taskId=event.task_id,
        contextId=event.context_id,
        metadata=event.metadata or None,
        generation=str(event.generation) if event.generation else None,
    )
    if isinstance(event, StatusEvent):
        body["status"] = event.status.to_dict()
        return {"statusUpdate": body}
    body["artifact"] = event.artifact.to_dict()
    body |= present(append=event.append or None, lastChunk=event.last_chunk or None)
    return {"artifactUpdate": body}
