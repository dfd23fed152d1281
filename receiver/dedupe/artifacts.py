"""One artifact's records, as the rules for chunks and for snapshots read and change them."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from receiver.dedupe.changes import Changes
from receiver.dedupe.keys import ArtifactVersion
from receiver.dedupe.state import ArtifactRecord, Chunk, Seen, SnapshotPartCount
from receiver.dedupe.texts import size_beyond, text_bytes, text_digest
from receiver.protocol.assembly import Piece, place
from receiver.protocol.events import ArtifactEvent
from receiver.protocol.model import Artifact


class KnownArtifact:
    """What is known of an artifact. Changes to `record` become part of `changes`."""

    def __init__(self, changes: Changes, key: str) -> None:
        self._changes = changes
        self._key = key
        self.record = replace(changes.fact(key, ArtifactRecord) or ArtifactRecord())
        changes.facts[key] = self.record

    def chunks(self) -> list[Chunk]:
        """The chunks that make up the content, in order."""
        keys = [f"{self._key}:{number}" for number in range(self.record.first, self.record.end)]
        self._changes.need(keys)
        pieces: list[Piece[Chunk]] = []
        for key in keys:
            if chunk := self._changes.fact(key, Chunk):
                piece = Piece(
                    content=chunk,
                    append=chunk.append,
                    generation=chunk.generation,
                    replaces=chunk.replaces,
                )
                place(pieces, piece)
        return [piece.content for piece in pieces]

    def parts(self) -> tuple[str, ...]:
        """The digests of the content's parts."""
        return tuple(part for chunk in self.chunks() for part in chunk.parts)

    def begins_with(self, version: ArtifactVersion) -> bool:
        if self.record.head_key == version.content_key:
            return True
        return self.parts()[: len(version.parts)] == version.parts

    def text_beyond(self, artifact: Artifact) -> int | None:
        """How much more text the artifact has than the content, or None if they differ before."""
        texts = [chunk.text for chunk in self.chunks()]
        has_text = any(text and text.size for text in texts)
        return size_beyond(text_bytes(artifact.parts), texts) if has_text else None

    def add(
        self,
        event: ArtifactEvent,
        version: ArtifactVersion,
        *,
        ambiguous: bool = False,
        replaces: bool = False,
    ) -> Seen:
        """Make a new update, and put its chunk into the content."""
        record, generation = self.record, event.generation
        if generation:
            overtaken = generation < record.top_generation
        else:
            overtaken = not event.append and record.head_generation is None and not replaces
        if not event.append:
            record.head_generation, record.head_key = generation, version.content_key
            if not overtaken:
                record.first = record.end
        if event.last_chunk or not (overtaken and record.end):
            record.closed = event.last_chunk  # A2: a new chunk shows that the stream is open
            self.set_unfinished(event.expects_more)
        self._changes.facts[f"{self._key}:{record.end}"] = Chunk(
            parts=version.parts,
            append=event.append,
            generation=generation,
            replaces=replaces,
            text=text_digest(text_bytes(event.artifact.parts)),
        )
        record.end += 1
        record.top_generation = max(record.top_generation, generation)
        record.previous_key, record.text_ahead = version.content_key, 0
        record.last = self._changes.add(
            event, version.content_key, ambiguous=ambiguous, replaces=replaces
        )
        self._changes.state.has_artifacts = True
        return record.last

    def set_unfinished(self, unfinished: bool) -> None:
        self._changes.state.unfinished_artifacts += unfinished - self.record.unfinished
        self.record.unfinished = unfinished

    def counts_ahead(self, parts: Counter[str]) -> Mapping[str, SnapshotPartCount]:
        """The records of these parts if snapshots have delivered them all, and otherwise none."""
        self._changes.need([f"{self._key}+{part}" for part in parts])
        found = {}
        for part, count in parts.items():
            fact = self._changes.fact(f"{self._key}+{part}", SnapshotPartCount)
            if fact is None or fact.count < count:
                return {}
            found[part] = fact
        return found

    def add_ahead(self, parts: Counter[str], replay: str | None) -> None:
        """A snapshot has delivered these parts, whose chunks may still come."""
        self._changes.need([f"{self._key}+{part}" for part in parts])
        for part, count in parts.items():
            before = self._changes.fact(f"{self._key}+{part}", SnapshotPartCount)
            self._changes.facts[f"{self._key}+{part}"] = SnapshotPartCount(
                count=count + (before.count if before else 0),
                events=self.record.events,
                replay=replay,
            )
        self.record.parts_ahead += parts.total()

    def remove_ahead(self, parts: Counter[str]) -> None:
        """The chunk with these parts has come."""
        for part, fact in self.counts_ahead(parts).items():
            remaining = replace(fact, count=fact.count - parts[part])
            self._changes.facts[f"{self._key}+{part}"] = remaining
        self.record.parts_ahead -= parts.total()
