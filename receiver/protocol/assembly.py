"""Putting a task's artifacts together from their updates."""

from dataclasses import replace
from typing import Generic, TypeVar

from msgspec import Struct

from receiver.protocol.answer import NOTHING, Said
from receiver.protocol.events import ArtifactEvent
from receiver.protocol.model import Artifact, Part, own_copy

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


class ArtifactAssembly:
    """One artifact. A chunk that arrives in order is joined to the others once."""

    def __init__(self, artifact_id: str) -> None:
        self._id = artifact_id
        self._pieces: list[Piece[Artifact]] = []
        self._start_over()

    def _start_over(self) -> None:
        self._joined = 0  # how many pieces the fields below include
        self._header = Artifact(id=self._id)  # everything but the parts
        self._parts: list[Part] = []  # only appended to, since loaded artifacts share it
        self._said = NOTHING
        self.size = 0  # about how many bytes the joined pieces take

    def add(self, event: ArtifactEvent, replaces: bool, *, size: int = 0) -> None:
        """Add the updates in arrival order, but not the stale ones."""
        piece = Piece(
            content=event.artifact,
            append=event.append,
            generation=event.generation,
            replaces=replaces,
            size=size,
        )
        if not place(self._pieces, piece):
            self._start_over()

    def said(self) -> Said:
        """Take in the pieces that were added since the last call."""
        if self._joined == len(self._pieces):
            return self._said
        header, known_parts = self._header, len(self._parts)
        for piece in self._pieces[self._joined :]:
            chunk = piece.content
            self._parts += chunk.parts
            self.size += piece.size
            if chunk.name or chunk.description or chunk.metadata or chunk.extensions:
                header = replace(
                    header,
                    name=chunk.name or header.name,
                    description=chunk.description or header.description,
                    metadata=header.metadata | chunk.metadata,
                    extensions=chunk.extensions or header.extensions,
                )
        self._said = self._said.followed_by(self._parts[known_parts:])
        if header is not self._header:
            self._said = self._said.in_artifact(header.name, header.metadata)
        self._header, self._joined = header, len(self._pieces)
        return self._said

    def artifact(self) -> Artifact:
        """A new object on each call, whose `data` and `metadata` the caller may change."""
        text, header = self.said().all_text, self._header
        return Artifact(
            id=header.id,
            name=header.name,
            description=header.description,
            metadata=own_copy(header.metadata),
            extensions=header.extensions,
        )._sharing("parts", self._parts, text=text)
