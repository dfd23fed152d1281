"""The rules for artifact events: whole artifacts, and the chunks of streamed ones."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from receiver.dedupe.artifacts import KnownArtifact
from receiver.dedupe.changes import Changes, Delivery
from receiver.dedupe.keys import ArtifactVersion, ExportKey
from receiver.dedupe.state import Arrivals, ArtifactRecord, Seen, SnapshotPartCount
from receiver.dedupe.texts import is_text, text_bytes
from receiver.protocol.events import ArtifactEvent


def take_chunk(changes: Changes, delivery: Delivery, event: ArtifactEvent) -> Seen:
    """Record an artifact event unless it is a duplicate."""
    (version,) = delivery.versions.artifacts
    known = KnownArtifact(changes, version.artifact_key)
    record, state, generation = known.record, changes.state, event.generation
    earlier = changes.fact(version.content_key, Seen)
    if earlier and generation:  # A1
        return earlier

    in_snapshot = _parts_in_snapshot(known, event, version)  # A8
    if record.last and in_snapshot and not _has_moved_on(changes, delivery, record, in_snapshot):
        known.remove_ahead(Counter(version.parts))
        record.text_ahead = 0
        return _drop_for_snapshot(changes, known, event, version, earlier)
    if record.text_ahead and _take_text_ahead(changes, record, event):
        return _drop_for_snapshot(changes, known, event, version, earlier)

    if _is_of_an_earlier_turn(changes, record):  # A5
        record.closed = False
    exported = ExportKey.parse(delivery.sender_key)
    if earlier and not exported and _is_redelivery(changes, delivery, known, event, version):
        # It may as well begin the artifact anew, or go on after `lastChunk`.
        state.needs_refetch |= not state.ended and record.chunks > 1
        return earlier
    ambiguous = bool(earlier or in_snapshot) and not (delivery.is_keyed or delivery.streamed)
    is_out_of_place = record.head_generation is None or (record.closed and not generation)
    state.needs_refetch |= ambiguous or (event.append and is_out_of_place and not delivery.streamed)

    superseded = max(record.snapshot_generation, (record.head_generation or 0) - 1)
    if record.final_keys or 0 < generation <= superseded:  # A9
        return changes.add(event, version.content_key, stale=True)
    record.events += 1
    replaces = exported.replaces if exported else _replaces_appends(delivery, known, event, version)
    return known.add(event, version, ambiguous=ambiguous, replaces=replaces)


def _is_redelivery(
    changes: Changes,
    delivery: Delivery,
    known: KnownArtifact,
    event: ArtifactEvent,
    version: ArtifactVersion,
) -> bool:
    """Whether the repeat of an artifact event without a generation is taken for a duplicate."""
    record, ended = known.record, changes.state.ended
    if delivery.streamed:  # O1, unless it would replace the artifact by itself
        return not event.append and record.chunks == 1 and record.head_key == version.content_key
    if delivery.is_keyed and not ended:  # K2
        return False
    # The same content with another `lastChunk` or other metadata has not arrived before.
    has_arrived = changes.fact(delivery.versions.arrivals_key, Arrivals) is not None
    if event.append:
        if not (has_arrived or record.final_keys):  # A7
            return False
        is_collapsed = delivery.collapse and record.previous_key == version.content_key  # A3
        return ended or record.closed or is_collapsed  # A7, A2
    if ended:  # A7
        return True
    if record.chunks > 1 and _is_of_an_earlier_turn(changes, record):  # A5
        return False
    if record.chunks > 1 and event.last_chunk and not has_arrived:  # A6
        return False
    return known.begins_with(version)  # A4


def _replaces_appends(
    delivery: Delivery, known: KnownArtifact, event: ArtifactEvent, version: ArtifactVersion
) -> bool:
    """A6: whether an update replaces the appends before it, which otherwise have overtaken it."""
    record = known.record
    if event.append or event.generation or record.head_generation is not None or not record.chunks:
        return False
    if event.last_chunk or delivery.streamed:
        return True
    parts = known.parts()
    if parts and version.parts[: len(parts)] == parts:
        return True
    beyond = known.text_beyond(event.artifact)
    return beyond is not None and beyond >= 0


def _is_of_an_earlier_turn(changes: Changes, record: ArtifactRecord) -> bool:
    """Whether the task has gone on after a question since the artifact's last chunk."""
    return record.last is not None and record.last.seq < changes.state.resumed_seq


def _parts_in_snapshot(
    known: KnownArtifact, event: ArtifactEvent, version: ArtifactVersion
) -> Mapping[str, SnapshotPartCount]:
    """The records of the chunk's parts if snapshots have delivered them all, and otherwise none."""
    record = known.record
    if not record.parts_ahead or 0 < record.snapshot_generation < event.generation:
        return {}
    found = known.counts_ahead(Counter(version.parts))
    return found if found and (event.append or known.begins_with(version)) else {}


def _has_moved_on(
    changes: Changes,
    delivery: Delivery,
    record: ArtifactRecord,
    in_snapshot: Mapping[str, SnapshotPartCount],
) -> bool:
    """Whether new chunks have come since that snapshot, so that this one may be new as well."""
    if record.snapshot_generation or changes.state.ended:
        return False
    return any(
        fact.events < record.events and delivery.replay in (None, fact.replay)
        for fact in in_snapshot.values()
    )


def _take_text_ahead(changes: Changes, record: ArtifactRecord, event: ArtifactEvent) -> bool:
    """A8, for an agent that joins the chunks in its snapshots: find the chunk in that text."""
    parts = event.artifact.parts
    if not (record.last and event.append and all(map(is_text, parts))) or event.generation:
        return False
    snapshot = changes.stored_event(record.last.seq)
    if not isinstance(snapshot, ArtifactEvent):
        return False
    text, ahead = text_bytes(parts), text_bytes(snapshot.artifact.parts)[-record.text_ahead :]
    position = ahead.find(text)
    if position < 0:
        return False
    record.text_ahead = len(ahead) - position - len(text)
    return True


def _drop_for_snapshot(
    changes: Changes,
    known: KnownArtifact,
    event: ArtifactEvent,
    version: ArtifactVersion,
    earlier: Seen | None,
) -> Seen:
    """A8: a snapshot has delivered this chunk already, so the answer names that update."""
    record = known.record
    assert record.last
    if event.last_chunk:
        record.closed = True
        known.set_unfinished(False)
    record.previous_key = version.content_key
    if not event.generation:
        changes.state.needs_refetch = True  # it may as well be a new chunk with the same text
    if earlier is None:
        changes.facts[version.content_key] = earlier = replace(record.last, count=0)
    return earlier
