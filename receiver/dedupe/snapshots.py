"""The rules for snapshots, which yield only what they add to the task."""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from receiver.dedupe.artifacts import KnownArtifact
from receiver.dedupe.changes import Changes, Delivery
from receiver.dedupe.keys import ArtifactVersion, artifact_version
from receiver.dedupe.messages import take_history
from receiver.dedupe.state import Seen
from receiver.dedupe.statuses import is_older, take_status
from receiver.dedupe.texts import is_text
from receiver.protocol.digest import as_doubles, digest
from receiver.protocol.events import ArtifactEvent, Snapshot, StatusEvent
from receiver.protocol.model import TERMINAL, Artifact


def take_snapshot(changes: Changes, delivery: Delivery, snapshot: Snapshot) -> Seen:
    """Record the history, the metadata, the artifacts and then the status."""
    versions, state = delivery.versions, changes.state
    assert versions.status
    overtaken = delivery.as_of is not None and state.seq > delivery.as_of
    older = is_older(changes, snapshot, versions.status, overtaken)

    turn = take_history(changes, delivery, snapshot)
    if snapshot.metadata and not (older and state.metadata_digest):
        metadata_digest = digest(as_doubles(snapshot.metadata))
        if metadata_digest != state.metadata_digest:
            state.metadata_digest, changes.metadata = metadata_digest, snapshot.metadata

    for artifact, version in zip(snapshot.artifacts, versions.artifacts, strict=True):
        _take_artifact(changes, delivery, snapshot, artifact, version, older)
    if snapshot.status.state in TERMINAL and snapshot.artifacts and not older:
        state.needs_refetch = False

    status = StatusEvent(
        task_id=snapshot.task_id,
        context_id=snapshot.context_id,
        generation=snapshot.generation,
        status=snapshot.status,
        timestamp_text=snapshot.timestamp_text,
    )
    return take_status(changes, delivery, status, turn=turn, overtaken=overtaken)


def _take_artifact(
    changes: Changes,
    delivery: Delivery,
    snapshot: Snapshot,
    artifact: Artifact,
    version: ArtifactVersion,
    older: bool,
) -> None:
    known = KnownArtifact(changes, version.artifact_key)
    record, task, generation = known.record, delivery.versions.task, snapshot.generation
    is_final_snapshot = snapshot.status.state in TERMINAL and not older
    if version.content_key in record.final_keys or (record.final_keys and not is_final_snapshot):
        return  # T4
    if older and 0 < generation < (record.head_generation or 0):
        return  # A9
    if is_final_snapshot:
        record.final_keys += (version.content_key,)

    before, given = known.parts(), version.parts
    extends = record.last is not None and given[: len(before)] == before
    # Some agents join the chunks in their snapshots. Then only the text shows what is new.
    text_beyond = None
    if delivery.is_fetched and not (extends or is_final_snapshot):
        text_beyond = known.text_beyond(artifact) if all(map(is_text, artifact.parts)) else None
    is_prefix = before[: len(given)] == given or (text_beyond is not None and text_beyond <= 0)
    if delivery.streamed and (extends or (text_beyond is not None and text_beyond >= 0)):
        record.events += 1  # O1: every chunk that follows is new
        record.text_ahead = 0

    event = ArtifactEvent(
        task_id=snapshot.task_id,
        context_id=snapshot.context_id,
        generation=generation,
        artifact=artifact,
    )
    # The ended task may give an artifact that came whole another name or other metadata.
    came_whole = record.head_generation == 0 and record.chunks == 1
    is_relabelled = came_whole and given == before and record.head_key != version.content_key
    unfinished = record.unfinished and not is_final_snapshot
    if extends and not (is_final_snapshot and is_relabelled):
        if len(given) > len(before):  # T2
            further = dataclasses.replace(artifact, parts=artifact.parts[len(before) :])
            further_version = artifact_version(task, further, True, generation)
            known.add(replace(event, artifact=further, append=True), further_version)
        elif older:  # T1
            return
    elif record.last and (older or (is_prefix and not is_final_snapshot)):  # T1, T3
        return
    else:  # T3, T4
        whole = artifact_version(task, artifact, False, generation) if generation else version
        is_settled = is_final_snapshot or generation or delivery.is_keyed or delivery.streamed
        ambiguous = not is_settled and changes.fact(whole.content_key, Seen) is not None
        text_ahead = record.text_ahead
        known.add(event, whole, ambiguous=ambiguous, replaces=True)
        if text_beyond and delivery.is_polled and record.events:  # A8
            record.text_ahead = text_ahead + text_beyond
    known.set_unfinished(unfinished)
    record.snapshot_generation = max(record.snapshot_generation, generation)
    if not delivery.streamed:  # A8
        known.add_ahead(Counter(given) - Counter(before), delivery.replay)
