"""The keys by which a delivery is recognised.

Ledgers hold these keys, and handlers pass on ids made from them. Changing how one is derived
would turn old duplicates into new updates.
"""

import re

from msgspec import Struct

from receiver.protocol.digest import as_doubles, digest, task_key
from receiver.protocol.events import ArtifactEvent, Event, MessageEvent, Snapshot, StatusEvent
from receiver.protocol.model import QUESTIONS, TERMINAL, Artifact, Message, Part

_EXPORT_KEY = re.compile("update:([0-9a-f]{32})(:replaces)?")


class StatusVersion(Struct, frozen=True):
    """Three keys, each as exact as the one before or more. Often they are the same."""

    core: str  # state, timestamp and message
    plain: str  # and generation
    full: str  # and the event's metadata
    bare: bool
    question: str | None = None  # of a question with a timestamp: that, and its state


class ArtifactVersion(Struct, frozen=True):
    stream: str  # the artifact, whatever its content
    content: str
    parts: tuple[str, ...]


class Versions(Struct, frozen=True):
    task: str
    content: str  # the whole delivery
    status: StatusVersion | None = None
    artifacts: tuple[ArtifactVersion, ...] = ()
    history: tuple[str, ...] = ()
    message: str | None = None
    unversioned: bool = False  # whether a repeat of it could count as new

    @property
    def arrivals(self) -> str:
        return f"n{self.content}"

    def likely_keys(self) -> set[str]:
        """The facts that nearly always suffice to decide on the delivery."""
        keys = set(self.history)
        if self.status:
            keys.update((self.status.core, self.status.plain, self.status.full))
        for artifact in self.artifacts:
            keys.update((artifact.stream, artifact.content))
        if self.message:
            keys.add(self.message)
        if self.unversioned:
            keys.add(self.arrivals)
        return keys


def identify(source: str, event: Event) -> Versions:
    if isinstance(event, MessageEvent):
        message = event.message
        if event.task_id is None:
            task = digest("message", source, message.id)
        else:
            task = task_key(source, event.task_id)
        return Versions(
            task,
            digest(task, _message(message)),
            history=(_history_key(message),) if event.task_id else (),
            message=digest(task, "message", message.id),
        )

    task = task_key(source, event.task_id)
    if isinstance(event, ArtifactEvent):
        artifact = artifact_version(task, event.artifact, event.append, event.generation)
        content = digest(artifact.content, event.last_chunk, as_doubles(event.metadata))
        return Versions(task, content, artifacts=(artifact,), unversioned=not event.generation)

    status, content = _status_version(task, event)
    if isinstance(event, StatusEvent):
        return Versions(task, content, status, unversioned=status.bare)

    artifacts = tuple(artifact_version(task, each, False, 0) for each in event.artifacts)
    history = tuple(map(_history_key, event.history))
    content = digest(
        content, [each.content for each in artifacts], history, as_doubles(event.metadata)
    )
    return Versions(task, content, status, artifacts, history, None, status.bare or bool(artifacts))


def artifact_version(
    task: str, artifact: Artifact, append: bool, generation: int
) -> ArtifactVersion:
    parts = tuple(digest(_part(part)) for part in artifact.parts)
    about = (artifact.name, artifact.description, as_doubles(artifact.metadata))
    content = digest(task, "artifact", artifact.id, about, parts, append, generation)
    return ArtifactVersion(f"a{digest(artifact.id)}", content, parts)


def update_id(version: str, earlier: int) -> str:
    """The id of an update whose version has given `earlier` updates before."""
    return digest(version, earlier) if earlier else version


def sender_key_digest(source: str, sender_key: str) -> str:
    return digest("sender key", source, sender_key)


def export_key(update: str, replaces: bool) -> str:
    """The sender key of an exported update, by which its own ledger knows it again."""
    return f"update:{update}{':replaces' * replaces}"


def read_export_key(sender_key: str | None) -> tuple[str | None, bool]:
    match = _EXPORT_KEY.fullmatch(sender_key) if sender_key else None
    return (match[1], bool(match[2])) if match else (None, False)


def run_key(update: str, handler: str) -> str:
    return digest("run", update, handler)


def _status_version(task: str, event: StatusEvent | Snapshot) -> tuple[StatusVersion, str]:
    """The version, and a digest of the content, which for an ending says more."""
    status = event.status
    state = status.state.value
    message = status.message
    stamp = status.timestamp and status.timestamp.isoformat(timespec="microseconds")
    core = digest(task, "status", state, stamp, message and _message(message))
    full = plain = digest(core, "generation", event.generation) if event.generation else core
    if event.metadata and isinstance(event, StatusEvent):
        full = digest(plain, "metadata", as_doubles(event.metadata))
    if status.state in TERMINAL:
        ending = digest(task, "ending", state)
        return StatusVersion(ending, ending, ending, False), full
    bare = not (stamp or event.generation or (message and message.id))
    question = f"q{digest(state, stamp)}" if stamp and status.state in QUESTIONS else None
    return StatusVersion(core, plain, full, bare, question), full


def _history_key(message: Message) -> str:
    return f"h{digest(message.id or _message(message))}"


def _message(message: Message) -> list[object]:
    # Not its task and context ids: SDKs fill these in on one path and not on another.
    return [message.id, message.role, list(map(_part, message.parts)), as_doubles(message.metadata)]


def _part(part: Part) -> list[object]:
    return [
        part.text,
        None if part.raw is None else part.raw.hex(),
        part.url,
        as_doubles(part.data),
        part.filename,
        part.media_type,
        as_doubles(part.metadata),
    ]
