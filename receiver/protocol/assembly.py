"""Putting a task together from its updates."""

from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.protocol.events import ArtifactEvent, Single, StatusEvent
from receiver.protocol.model import Artifact, PartLog, Parts, Status

T = TypeVar("T")


class Piece(Struct, Generic[T], frozen=True):
    """One artifact update. Identity places digests by the same rule that places content."""

    content: T
    append: bool
    generation: int
    replaces: bool  # from a snapshot, so it stands for everything before it


def place(pieces: list[Piece[T]], new: Piece[T]) -> bool:
    """Put a piece where it belongs. Returns whether it only extends what was there."""
    end = len(pieces)
    if new.generation:
        while end and pieces[end - 1].append and pieces[end - 1].generation > new.generation:
            end -= 1
    if new.append:
        pieces.insert(end, new)
        return end == len(pieces) - 1
    if not (new.replaces or new.generation) and pieces and pieces[0].append:
        end = 0  # a first chunk that appends overtook
    pieces[:end] = [new]
    return False


class _Stream:
    """One artifact. A chunk that arrives in order costs the same however long it has grown."""

    def __init__(self, artifact_id: str) -> None:
        self._pieces: list[Piece[Artifact]] = []
        self._empty = self._about = Artifact(id=artifact_id)
        self._log = PartLog()
        self._joined = 0

    def add(self, piece: Piece[Artifact]) -> None:
        if not place(self._pieces, piece):
            self._about, self._log, self._joined = self._empty, PartLog(), 0

    def artifact(self) -> Artifact:
        about = self._about
        for piece in self._pieces[self._joined :]:
            chunk = piece.content
            self._log.parts.extend(chunk.parts)
            if not (chunk.name or chunk.description or chunk.metadata or chunk.extensions):
                continue
            about = replace(
                about,
                name=chunk.name or about.name,
                description=chunk.description or about.description,
                metadata=about.metadata | chunk.metadata,
                extensions=chunk.extensions or about.extensions,
            )
        self._about, self._joined = about, len(self._pieces)
        return replace(about, parts=Parts(self._log))


class Assembly:
    """A task's status and artifacts. Add its updates in arrival order, but not the stale ones."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self._streams: dict[str, _Stream] = {}

    def add(self, event: Single, replaces: bool) -> None:
        if isinstance(event, StatusEvent):
            self.status = event.status
        elif isinstance(event, ArtifactEvent):
            name = event.artifact.id
            if name not in self._streams:
                self._streams[name] = _Stream(name)
            self._streams[name].add(Piece(event.artifact, event.append, event.generation, replaces))

    def artifacts(self) -> tuple[Artifact, ...]:
        return tuple(stream.artifact() for stream in self._streams.values())
