"""The keys by which a delivery is recognised.

Ledgers hold these keys, and handlers pass on ids made from them. Changing how one is derived
would turn old duplicates into new updates.
"""

import re
from functools import lru_cache

from msgspec import Struct

from receiver.protocol.digest import as_doubles, digest, task_key
from receiver.protocol.events import ArtifactEvent, Event, MessageEvent, Snapshot, StatusEvent
from receiver.protocol.model import QUESTIONS, TERMINAL, Artifact, Message, Part

_EXPORT_KEY = re.compile("update:([0-9a-f]{32})(:replaces)?(:ambiguous)?")


class StatusVersion(Struct, frozen=True, kw_only=True):
    """Three keys, each as exact as the one before or more. Often they are the same."""

    base_key: str  # state, timestamp and message. For an ending, the state alone.
    generation_key: str  # and the generation
    metadata_key: str  # and the event's metadata
    bare: bool = False  # it has no timestamp, message id or generation
    question_key: str | None = None  # of a question with a timestamp: that, and its state
    answer_key: str | None = None  # of an ending with a message: its state, and the message's parts


class ArtifactVersion(Struct, frozen=True, kw_only=True):
    artifact_key: str  # the artifact, whatever its content
    content_key: str
    parts: tuple[str, ...]  # a digest of each


class HistoryVersion(Struct, frozen=True, kw_only=True):
    key: str  # the message's id, or its content if it has none
    parts_digest: str


class Versions(Struct, frozen=True, kw_only=True):
    """All the keys of one delivery."""

    task: str  # the task's key
    content: str  # a digest of the whole delivery
    status: StatusVersion | None = None
    artifacts: tuple[ArtifactVersion, ...] = ()
    history: tuple[HistoryVersion, ...] = ()
    message_key: str | None = None
    generation_key: str | None = None
    unversioned: bool = False  # whether a repeat could count as new, if generations say nothing
    uncorrected: "Versions | None" = None  # of the body as the first ledger format read it

    @property
    def arrivals_key(self) -> str:
        return f"n{self.content}"

    @property
    def update_key(self) -> str:
        """The key of a status event's or an artifact event's version."""
        return self.status.metadata_key if self.status else self.artifacts[0].content_key

    def likely_keys(self) -> set[str]:
        """The facts that nearly always suffice to decide on the delivery."""
        keys = {message.key for message in self.history}
        if status := self.status:
            keys.update((status.base_key, status.generation_key, status.metadata_key))
            if status.answer_key:
                keys.add(status.answer_key)
        for artifact in self.artifacts:
            keys.update((artifact.artifact_key, artifact.content_key))
        if self.message_key:
            keys.update((self.message_key, self.content))
        if self.generation_key:
            keys.add(self.generation_key)
        if self.unversioned:
            keys.add(self.arrivals_key)
        return keys


class ExportKey(Struct, frozen=True, kw_only=True):
    """The sender key of an exported update. Its own ledger knows the update by it."""

    update: str
    replaces: bool
    ambiguous: bool

    def __str__(self) -> str:
        return f"update:{self.update}{':replaces' * self.replaces}{':ambiguous' * self.ambiguous}"

    @classmethod
    def parse(cls, sender_key: str | None) -> "ExportKey | None":
        match = _EXPORT_KEY.fullmatch(sender_key) if sender_key else None
        return match and cls(update=match[1], replaces=bool(match[2]), ambiguous=bool(match[3]))


def identify(source: str, event: Event) -> Versions:
    uncorrected = identify(source, event.corrections.uncorrected) if event.corrections else None
    if isinstance(event, MessageEvent):
        return _message_versions(source, event, uncorrected)

    task = task_key(source, event.task_id)
    generation_key = None
    if event.generation:  # a snapshot has the generation of its last event, so it counts apart
        generation_key = f"{'G' if isinstance(event, Snapshot) else 'g'}{event.generation}"
    status: StatusVersion | None = None
    history: tuple[HistoryVersion, ...] = ()
    artifacts: tuple[ArtifactVersion, ...] = ()
    if isinstance(event, ArtifactEvent):
        artifacts = (artifact_version(task, event.artifact, event.append, event.generation),)
        content = digest(artifacts[0].content_key, event.last_chunk, as_doubles(event.metadata))
        unversioned = True
    else:
        status, content = _status_version(task, event)
        unversioned = _has_no_time_or_id(event) and event.status.state not in TERMINAL
    if isinstance(event, Snapshot):
        artifacts = tuple(artifact_version(task, each, False, 0) for each in event.artifacts)
        history = tuple(map(_history_version, event.history))
        content = digest(
            content,
            [each.content_key for each in artifacts],
            [each.key for each in history],
            as_doubles(event.metadata),
        )
        unversioned = unversioned or bool(artifacts)
    return Versions(
        task=task,
        content=content,
        status=status,
        artifacts=artifacts,
        history=history,
        generation_key=generation_key,
        unversioned=unversioned,
        uncorrected=uncorrected,
    )


def artifact_version(
    task: str, artifact: Artifact, append: bool, generation: int
) -> ArtifactVersion:
    parts = tuple([digest(_part(part)) for part in artifact.parts])
    about = (artifact.name, artifact.description, as_doubles(artifact.metadata))
    return ArtifactVersion(
        artifact_key=_artifact_key(artifact.id),
        content_key=digest(task, "artifact", artifact.id, about, parts, append, generation),
        parts=parts,
    )


@lru_cache(maxsize=1024)
def _artifact_key(artifact_id: str) -> str:
    return f"a{digest(artifact_id)}"


def update_id(key: str, earlier: int) -> str:
    """The id of an update whose version has given `earlier` updates before."""
    return digest(key, earlier) if earlier else key


def sender_key_digest(source: str, sender_key: str) -> str:
    return digest("sender key", source, sender_key)


def run_key(update: str, handler: str) -> str:
    return digest("run", update, handler)


def _message_versions(source: str, event: MessageEvent, uncorrected: Versions | None) -> Versions:
    message = event.message
    content = _message(message)
    name = message.id or [message.context_id if event.task_id is None else None, content]
    if event.task_id is None:  # the ledger gives it a task's row of its own
        task = digest("message", source, name)
    else:
        task = task_key(source, event.task_id)
    return Versions(
        task=task,
        content=digest(task, content),
        history=(_history_version(message),) if event.task_id else (),
        message_key=digest(task, "message", name),
        uncorrected=uncorrected,
    )


def _status_version(task: str, event: StatusEvent | Snapshot) -> tuple[StatusVersion, str]:
    """The version, and a digest of the content, which for an ending says more."""
    status = event.status
    state, message = status.state, status.message
    time = status.timestamp and status.timestamp.isoformat(timespec="microseconds")
    metadata_key = generation_key = base_key = digest(
        task, "status", state, time, message and _message(message)
    )
    if event.generation:
        metadata_key = generation_key = digest(base_key, "generation", event.generation)
    if event.metadata and isinstance(event, StatusEvent):
        metadata_key = digest(generation_key, "metadata", as_doubles(event.metadata))
    if status.state in TERMINAL:
        ending = digest(task, "ending", state)
        answer_key = digest(ending, _parts(message)) if message and message.parts else None
        version = StatusVersion(
            base_key=ending, generation_key=ending, metadata_key=ending, answer_key=answer_key
        )
    else:
        version = StatusVersion(
            base_key=base_key,
            generation_key=generation_key,
            metadata_key=metadata_key,
            bare=not event.generation and _has_no_time_or_id(event),
            question_key=f"q{digest(state, time)}" if time and status.state in QUESTIONS else None,
        )
    return version, metadata_key


def _has_no_time_or_id(event: StatusEvent | Snapshot) -> bool:
    status = event.status
    return not (status.timestamp or (status.message and status.message.id))


def _history_version(message: Message) -> HistoryVersion:
    return HistoryVersion(
        key=f"h{digest(message.id or _message(message))}", parts_digest=digest(_parts(message))
    )


def _message(message: Message) -> list[object]:
    # Not its task and context ids: SDKs fill these in on one path and not on another.
    return [message.id, message.role, _parts(message), as_doubles(message.metadata)]


def _parts(message: Message) -> list[object]:
    return [_part(part) for part in message.parts]


def _part(part: Part) -> list[object]:
    return [
        part.text,
        None if part.raw is None else part.raw.hex(),
        part.url,
        None if part.data is None else as_doubles(part.data),
        part.filename,
        part.media_type,
        part.metadata and as_doubles(part.metadata),
    ]
