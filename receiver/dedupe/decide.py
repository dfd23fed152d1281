"""One delivery against what is known of its task."""

from receiver.dedupe.artifacts import take_artifact, take_chunk
from receiver.dedupe.keys import read_export_key
from receiver.dedupe.state import (
    Arrivals,
    Changes,
    Delivery,
    InHistory,
    Known,
    Seen,
)
from receiver.dedupe.statuses import is_older, take_status
from receiver.protocol.digest import as_doubles, digest
from receiver.protocol.events import ArtifactEvent, MessageEvent, Snapshot, StatusEvent
from receiver.protocol.model import TERMINAL, Message

_REPLAYS_KEPT = 8  # so many replays of one task may overlap in time


def wanted_facts(delivery: Delivery) -> set[str]:
    """What to load before `decide`, which seldom needs more."""
    keys = delivery.versions.likely_keys()
    if exported := read_export_key(delivery.sender_key)[0]:
        keys.add(exported)
    return keys


def decide(known: Known, delivery: Delivery, same_key: Seen | None = None) -> Changes:
    """What the delivery adds. `same_key` is what an earlier one with its sender key named."""
    changes = Changes(known)
    if same_key is None and (exported := read_export_key(delivery.sender_key)[0]):
        same_key = changes.fact(exported, Seen)
    versions = delivery.versions
    if not versions.unversioned or delivery.as_of is not None:
        changes.named = same_key or _take(changes, delivery)
        return changes

    # A replay's nth copy of a content is a duplicate if that content has arrived n times.
    arrivals = changes.fact(versions.arrivals, Arrivals)
    count, replays = (arrivals.count, dict(arrivals.replays)) if arrivals else (0, {})
    nth = count + 1
    if delivery.replay:
        nth = replays[delivery.replay] = replays.pop(delivery.replay, 0) + 1
    if arrivals and nth <= count and delivery.sender_key is None:
        changes.named = arrivals.named
    else:
        changes.named = same_key or _take(changes, delivery)
    replays = dict(list(replays.items())[-_REPLAYS_KEPT:])
    changes.facts[versions.arrivals] = Arrivals(max(count, nth), changes.named, replays)
    return changes


def _take(changes: Changes, delivery: Delivery) -> Seen:
    event, versions, task_state = delivery.event, delivery.versions, changes.state
    keyed = delivery.sender_key is not None
    if isinstance(event, MessageEvent):
        assert versions.message
        for key in versions.history:
            _remember(changes, key, event.message)
        return changes.fact(versions.message, Seen) or changes.add(event, versions.message)

    if isinstance(event, Snapshot):
        named = _take_snapshot(changes, delivery, event, keyed)
    else:
        changes.skips_generations = 0 < task_state.generation < event.generation - 1
        if isinstance(event, ArtifactEvent):
            named = take_chunk(changes, delivery, event)
        else:
            assert versions.status
            named = take_status(changes, event, versions.status, keyed=keyed)
    task_state.generation = max(task_state.generation, event.generation)
    return named


def _take_snapshot(changes: Changes, delivery: Delivery, snapshot: Snapshot, keyed: bool) -> Seen:
    versions, task_state = delivery.versions, changes.state
    assert versions.status
    answer = delivery.as_of is not None
    overtaken = delivery.as_of is not None and task_state.seq > delivery.as_of
    older = is_older(changes, snapshot, versions.status, overtaken)

    turn = 0
    for key, message in zip(versions.history, snapshot.history, strict=True):
        position = _remember(changes, key, message)
        if message.role == "user":
            turn = max(turn, position)
    if snapshot.metadata and not (older and task_state.metadata):
        metadata = digest(as_doubles(snapshot.metadata))
        if metadata != task_state.metadata:
            task_state.metadata, changes.metadata = metadata, snapshot.metadata

    for artifact, version in zip(snapshot.artifacts, versions.artifacts, strict=True):
        take_artifact(changes, delivery, snapshot, artifact, version, older=older)
    if snapshot.status.state in TERMINAL and snapshot.artifacts and not older:
        task_state.needs_refetch = False

    status = StatusEvent(
        snapshot.task_id, snapshot.context_id, {}, snapshot.generation, snapshot.status
    )
    return take_status(
        changes, status, versions.status, keyed=keyed, turn=turn, answer=answer, overtaken=overtaken
    )


def _remember(changes: Changes, key: str, message: Message) -> int:
    """Put a message into the history, once. Returns its position there."""
    stored = changes.fact(key, InHistory)
    if stored is None:
        changes.state.history += 1
        stored = changes.facts[key] = InHistory(changes.state.history)
        changes.history.append((stored.position, message))
    return stored.position
