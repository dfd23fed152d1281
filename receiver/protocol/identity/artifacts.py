"""The rules for artifacts and their chunks."""

from collections import Counter

from msgspec.structs import replace

from receiver.protocol.assembly import Piece, place
from receiver.protocol.events import ArtifactEvent, Snapshot
from receiver.protocol.identity.knowledge import Changes, Chunk, Seen, Stream
from receiver.protocol.model import TERMINAL, Artifact
from receiver.protocol.versions import ArtifactVersion, artifact_version


def take_chunk(
    changes: Changes, event: ArtifactEvent, version: ArtifactVersion, *, keyed: bool, collapse: bool
) -> Seen:
    """Record an artifact event unless it is a duplicate."""
    stream = _open(changes, version)
    earlier = changes.fact(version.content, Seen)
    if earlier and (event.generation or changes.memory.ended):
        return earlier

    if stream.last and _was_brought(changes, stream, event, version):
        stream.closed = stream.closed or event.last_chunk
        stream.previous = version.content
        if not event.generation:
            changes.memory.doubtful = True  # it may as well be a new chunk with the same text
        if earlier is None:
            changes.facts[version.content] = earlier = replace(stream.last, count=0)
        return earlier

    ambiguous = earlier is not None and not keyed
    if earlier and ambiguous:
        if event.append:
            retried = collapse and stream.previous == version.content and not event.last_chunk
            if stream.closed or retried:
                return earlier
        elif _begins_with(changes, stream, version):
            return earlier
        changes.memory.doubtful = True

    # What a later first chunk or snapshot has superseded is still an update, but not content.
    generation = event.generation
    if stream.final or (
        generation and (generation <= stream.covered or generation < (stream.head or 0))
    ):
        return changes.add(event, version.content, stale=True)
    if not generation:
        stream.ahead = ()  # the sender has moved past the snapshot
    return _add(changes, stream, event, version, ambiguous=ambiguous)


def take_artifact(
    changes: Changes,
    task: str,
    snapshot: Snapshot,
    artifact: Artifact,
    version: ArtifactVersion,
    *,
    older: bool,
    keyed: bool,
) -> None:
    """Record what one artifact of a snapshot adds, if anything."""
    stream = _open(changes, version)
    truth = snapshot.status.state in TERMINAL and not older
    if version.content in stream.final or (stream.final and not truth):
        return
    if truth:
        stream.final += (version.content,)

    known, given = _content(changes, stream, version), version.parts
    event = ArtifactEvent(snapshot.task_id, snapshot.context_id, {}, snapshot.generation, artifact)
    if stream.last and given[: len(known)] == known:
        if len(given) > len(known):
            further = replace(artifact, parts=artifact.parts[len(known) :])
            tail = artifact_version(task, further, True, snapshot.generation)
            _add(changes, stream, replace(event, artifact=further, append=True), tail)
            stream.ahead += tail.parts
    elif stream.last and (older or (known[: len(given)] == given and not truth)):
        return
    else:
        ambiguous = not (truth or keyed or snapshot.generation) and bool(
            changes.fact(version.content, Seen)
        )
        _add(changes, stream, event, version, ambiguous=ambiguous, replaces=True)
        stream.ahead = _without(given, known)
    if not older:
        stream.covered = max(stream.covered, snapshot.generation)


def _open(changes: Changes, version: ArtifactVersion) -> Stream:
    """The artifact's fact, as a copy that may be changed."""
    stream = changes.facts[version.stream] = replace(
        changes.fact(version.stream, Stream) or Stream()
    )
    return stream


def _add(
    changes: Changes,
    stream: Stream,
    event: ArtifactEvent,
    version: ArtifactVersion,
    *,
    ambiguous: bool = False,
    replaces: bool = False,
) -> Seen:
    if not event.append:
        if not event.generation and (replaces or stream.head is not None):
            stream.first = stream.end
        if stream.head is not None:
            stream.closed = False
        stream.head = event.generation
    changes.facts[f"{version.stream}:{stream.end}"] = Chunk(
        version.parts, event.append, event.generation, replaces
    )
    stream.end += 1
    stream.closed = stream.closed or event.last_chunk
    stream.previous = version.content
    stream.last = changes.add(event, version.content, ambiguous=ambiguous, replaces=replaces)
    return stream.last


def _content(changes: Changes, stream: Stream, version: ArtifactVersion) -> tuple[str, ...]:
    """The digests of the artifact's parts, in order."""
    pieces: list[Piece[tuple[str, ...]]] = []
    for number in range(stream.first, stream.end):
        if chunk := changes.fact(f"{version.stream}:{number}", Chunk):
            place(pieces, Piece(chunk.parts, chunk.append, chunk.generation, chunk.replaces))
    return tuple(part for piece in pieces for part in piece.content)


def _begins_with(changes: Changes, stream: Stream, version: ArtifactVersion) -> bool:
    if stream.previous == version.content:
        return True
    return _content(changes, stream, version)[: len(version.parts)] == version.parts


def _was_brought(
    changes: Changes, stream: Stream, event: ArtifactEvent, version: ArtifactVersion
) -> bool:
    """Whether a snapshot has brought the chunk's parts. Each part excuses one chunk."""
    if not (stream.ahead and version.parts) or 0 < stream.covered < event.generation:
        return False
    rest = _without(stream.ahead, version.parts)
    if len(rest) + len(version.parts) != len(stream.ahead):
        return False
    if not (event.append or _begins_with(changes, stream, version)):
        return False
    stream.ahead = rest
    return True


def _without(parts: tuple[str, ...], unwanted: tuple[str, ...]) -> tuple[str, ...]:
    return tuple((Counter(parts) - Counter(unwanted)).elements())
