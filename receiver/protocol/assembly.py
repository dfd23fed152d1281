"""Putting a task's artifacts together from their updates."""

from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.protocol.copies import GrowingSequence, copy_json, copy_part
from receiver.protocol.events import ArtifactEvent, Single, StatusEvent
from receiver.protocol.model import Artifact, Status, join_text

T = TypeVar("T")


class Piece(Struct, Generic[T], frozen=True, kw_only=True):
    """One artifact update. The duplicate rules order digests as the assembly orders content."""

    content: T
    append: bool
    generation: int
    replaces: bool  # it stands for everything before it, so it is never a late first chunk
    size: int = 0  # about how many bytes it takes in memory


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


class _ArtifactAssembly:
    """One artifact. A chunk that arrives in order is joined to the others once."""

    def __init__(self, artifact_id: str) -> None:
        self._id = artifact_id
        self._pieces: list[Piece[Artifact]] = []
        self._start_over()

    def _start_over(self) -> None:
        self._joined = 0  # how many pieces the fields below include
        self._header = Artifact(id=self._id)  # everything but the parts
        self._parts = GrowingSequence(copy_part)
        self.text = ""
        self.size = 0

    def add(self, piece: Piece[Artifact]) -> None:
        if not place(self._pieces, piece):
            self._start_over()

    def join(self) -> None:
        """Take in the pieces that were added since the last call."""
        if self._joined == len(self._pieces):
            return
        header, known_parts = self._header, len(self._parts.items)
        for piece in self._pieces[self._joined :]:
            chunk = piece.content
            self._parts.items.extend(chunk.parts)
            self.size += piece.size
            if chunk.name or chunk.description or chunk.metadata or chunk.extensions:
                header = replace(
                    header,
                    name=chunk.name or header.name,
                    description=chunk.description or header.description,
                    metadata=header.metadata | chunk.metadata,
                    extensions=chunk.extensions or header.extensions,
                )
        self._header, self._joined = header, len(self._pieces)
        self.text = join_text(self._parts.items[known_parts:], self.text)

    def artifact(self) -> Artifact:
        self.join()
        parts = self._parts.for_reader()
        parts.text = self.text
        return replace(self._header, parts=parts, metadata=copy_json(self._header.metadata))


class Assembly:
    """A task's status and artifacts. Add its updates in arrival order, but not the stale ones."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self._artifacts: dict[str, _ArtifactAssembly] = {}

    def add(self, event: Single, replaces: bool, *, size: int = 0) -> None:
        if isinstance(event, StatusEvent):
            self.status = event.status
        elif isinstance(event, ArtifactEvent):
            artifact = event.artifact
            if artifact.id not in self._artifacts:
                self._artifacts[artifact.id] = _ArtifactAssembly(artifact.id)
            piece = Piece(
                content=artifact,
                append=event.append,
                generation=event.generation,
                replaces=replaces,
                size=size,
            )
            self._artifacts[artifact.id].add(piece)

    def has_artifact_text(self) -> bool:
        for each in self._artifacts.values():
            each.join()
        return any(each.text for each in self._artifacts.values())

    def artifacts(self) -> tuple[Artifact, ...]:
        """New objects on each call, whose `data` and `metadata` the caller may change."""
        return tuple(each.artifact() for each in self._artifacts.values())

    @property
    def size(self) -> int:
        """About how many bytes the artifacts took when they were last asked for."""
        return sum(each.size for each in self._artifacts.values())
