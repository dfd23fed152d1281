"""The rules for artifacts and their chunks."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from receiver.dedupe.keys import ArtifactVersion, artifact_version, read_export_key
from receiver.dedupe.state import (
    Arrivals,
    Changes,
    Chunk,
    Delivery,
    Seen,
    SnapshotPartCount,
    Stream,
)
from receiver.protocol.assembly import Piece, place
from receiver.protocol.events import ArtifactEvent, Snapshot
from receiver.protocol.model import TERMINAL, Artifact


def take_chunk(changes: Changes, delivery: Delivery, event: ArtifactEvent) -> Seen:
    """Record an artifact event unless it is a duplicate."""
    (version,) = delivery.versions.artifacts
    generation, keyed = event.generation, delivery.sender_key is not None
    exported, replaces = read_export_key(delivery.sender_key)
    stream = _open(changes, version)
    earlier = changes.fact(version.content, Seen)
    if earlier and generation:
        return earlier

    brought = _brought(changes, stream, event, version)
    if stream.last and brought and not _has_moved_on(changes, delivery, stream, brought):
        for part, count in Counter(version.parts).items():
            _count_brought(changes, delivery, stream, version, part, -count)
        stream.closed = stream.closed or event.last_chunk
        stream.previous = version.content
        if not generation:
            changes.state.needs_refetch = True  # it may as well be a new chunk with the same text
        if earlier is None:
            changes.facts[version.content] = earlier = replace(stream.last, count=0)
        return earlier

    if _is_of_an_earlier_turn(changes, stream):
        stream.closed = False
    if earlier and not exported and _is_redelivery(changes, delivery, stream, event, version):
        # It may as well begin the artifact anew, or go on after `lastChunk`.
        changes.state.needs_refetch |= not changes.state.ended and stream.chunks > 1
        return earlier
    ambiguous = bool(earlier or brought) and not keyed
    changes.state.needs_refetch |= ambiguous or (event.append and stream.head is None)

    # What a later first chunk or snapshot has superseded is still an update, but not content.
    if stream.final or 0 < generation <= max(stream.covered, (stream.head or 0) - 1):
        return changes.add(event, version.content, stale=True)
    stream.pushed += 1
    return _add(changes, stream, event, version, ambiguous=ambiguous, replaces=replaces)


def take_artifact(
    changes: Changes,
    delivery: Delivery,
    snapshot: Snapshot,
    artifact: Artifact,
    version: ArtifactVersion,
    *,
    older: bool,
) -> None:
    """Record what one artifact of a snapshot adds, if anything."""
    stream = _open(changes, version)
    task, generation = delivery.versions.task, snapshot.generation
    truth = snapshot.status.state in TERMINAL and not older
    if version.content in stream.final or (stream.final and not truth):
        return
    if older and 0 < generation < (stream.head or 0):
        return
    if truth:
        stream.final += (version.content,)

    known, given = _content(changes, stream, version), version.parts
    event = ArtifactEvent(snapshot.task_id, snapshot.context_id, {}, generation, artifact)
    # The ended task may give an artifact that came whole another name or other metadata.
    came_whole = stream.head == 0 and stream.chunks == 1
    relabelled = truth and given == known and came_whole and stream.whole != version.content
    if stream.last and given[: len(known)] == known and not relabelled:
        if len(given) > len(known):
            further = replace(artifact, parts=artifact.parts[len(known) :])
            tail = artifact_version(task, further, True, generation)
            _add(changes, stream, replace(event, artifact=further, append=True), tail)
        elif older:
            return
    elif stream.last and (older or (known[: len(given)] == given and not truth)):
        return
    else:
        whole = artifact_version(task, artifact, False, generation) if generation else version
        settled = truth or generation or delivery.sender_key is not None
        ambiguous = not settled and changes.fact(whole.content, Seen) is not None
        _add(changes, stream, event, whole, ambiguous=ambiguous, replaces=True)
    stream.covered = max(stream.covered, generation)
    added = Counter(given) - Counter(known)
    changes.need([_brought_key(version, part) for part in added])
    for part, count in added.items():
        _count_brought(changes, delivery, stream, version, part, count)


def _is_redelivery(
    changes: Changes,
    delivery: Delivery,
    stream: Stream,
    event: ArtifactEvent,
    version: ArtifactVersion,
) -> bool:
    """Whether the repeat of an unversioned artifact event is taken for a duplicate."""
    ended = changes.state.ended
    if delivery.sender_key is not None and not ended:
        return False
    if not event.append:
        anew = _is_of_an_earlier_turn(changes, stream) and stream.chunks > 1
        return ended or (not anew and _begins_with(changes, stream, version))
    # The same text with another `lastChunk` or other metadata is a chunk that the end overtook.
    if not stream.final and changes.fact(delivery.versions.arrivals, Arrivals) is None:
        return False
    return ended or stream.closed or (delivery.collapse and stream.previous == version.content)


def _is_of_an_earlier_turn(changes: Changes, stream: Stream) -> bool:
    """Whether the task has gone on after a question since the artifact's last chunk."""
    return stream.last is not None and stream.last.seq < changes.state.resumed


def _open(changes: Changes, version: ArtifactVersion) -> Stream:
    """The artifact's fact, as a copy that may be changed."""
    stream = replace(changes.fact(version.stream, Stream) or Stream())
    changes.facts[version.stream] = stream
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
    generation = event.generation
    if not event.append:
        overtaken = generation < stream.top if generation else stream.head is None and not replaces
        if not overtaken:
            stream.first, stream.closed = stream.end, False
        stream.head, stream.whole = generation, version.content
    changes.facts[f"{version.stream}:{stream.end}"] = Chunk(
        version.parts, event.append, generation, replaces
    )
    stream.end += 1
    stream.top = max(stream.top, generation)
    stream.closed = stream.closed or event.last_chunk
    stream.previous = version.content
    stream.last = changes.add(event, version.content, ambiguous=ambiguous, replaces=replaces)
    return stream.last


def _content(changes: Changes, stream: Stream, version: ArtifactVersion) -> tuple[str, ...]:
    """The digests of the artifact's parts, in order."""
    keys = [f"{version.stream}:{number}" for number in range(stream.first, stream.end)]
    changes.need(keys)
    pieces: list[Piece[tuple[str, ...]]] = []
    for key in keys:
        if chunk := changes.fact(key, Chunk):
            place(pieces, Piece(chunk.parts, chunk.append, chunk.generation, chunk.replaces))
    return tuple(part for piece in pieces for part in piece.content)


def _begins_with(changes: Changes, stream: Stream, version: ArtifactVersion) -> bool:
    if stream.whole == version.content:
        return True
    return _content(changes, stream, version)[: len(version.parts)] == version.parts


def _brought_key(version: ArtifactVersion, part: str) -> str:
    return f"{version.stream}+{part}"


def _brought(
    changes: Changes, stream: Stream, event: ArtifactEvent, version: ArtifactVersion
) -> Mapping[str, SnapshotPartCount]:
    """The chunk's parts as a snapshot has brought them, or nothing unless it brought them all."""
    if not stream.brought or 0 < stream.covered < event.generation:
        return {}
    changes.need([_brought_key(version, part) for part in version.parts])
    found = {}
    for part, count in Counter(version.parts).items():
        fact = changes.fact(_brought_key(version, part), SnapshotPartCount)
        if fact is None or fact.count < count:
            return {}
        found[part] = fact
    return found if event.append or _begins_with(changes, stream, version) else {}


def _has_moved_on(
    changes: Changes, delivery: Delivery, stream: Stream, brought: Mapping[str, SnapshotPartCount]
) -> bool:
    """Whether the sender has pushed new chunks since that snapshot, so this may be new as well."""
    if stream.covered or changes.state.ended:
        return False
    return any(
        fact.pushed < stream.pushed and delivery.replay in (None, fact.replay)
        for fact in brought.values()
    )


def _count_brought(
    changes: Changes,
    delivery: Delivery,
    stream: Stream,
    version: ArtifactVersion,
    part: str,
    count: int,
) -> None:
    key = _brought_key(version, part)
    before = changes.fact(key, SnapshotPartCount)
    if before and count < 0:
        changes.facts[key] = replace(before, count=before.count + count)
    else:
        total = count + (before.count if before else 0)
        changes.facts[key] = SnapshotPartCount(total, stream.pushed, delivery.replay)
    stream.brought += count
