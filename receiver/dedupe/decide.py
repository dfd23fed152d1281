"""One delivery against what is known of its task."""

from msgspec.structs import replace

from receiver.dedupe import format1
from receiver.dedupe.changes import Changes, Delivery, Known
from receiver.dedupe.chunks import take_chunk
from receiver.dedupe.generations import without_shared_generation
from receiver.dedupe.keys import ExportKey
from receiver.dedupe.messages import take_message
from receiver.dedupe.snapshots import take_snapshot
from receiver.dedupe.state import Arrivals, Seen
from receiver.dedupe.statuses import take_status
from receiver.protocol.events import ArtifactEvent, MessageEvent, Snapshot, StatusEvent

_REPLAYS_KEPT = 8  # so many replays of one task may overlap in time


def wanted_facts(delivery: Delivery) -> set[str]:
    """What to load before `decide`, which seldom needs more."""
    keys = delivery.versions.likely_keys()
    if exported := ExportKey.parse(delivery.sender_key):
        keys.add(exported.update)
    if delivery.arrival:
        keys.add(delivery.arrival)
    return keys


def decide(known: Known, delivery: Delivery, same_key: Seen | None = None) -> Changes:
    """What the delivery adds. `same_key` is what an earlier one with its sender key named."""
    if delivery.event.corrections and known.state.first_format_seq:
        return format1.decide_misread(_decide, known, delivery, same_key)
    return _decide(known, delivery, same_key)


def _decide(known: Known, delivery: Delivery, same_key: Seen | None) -> Changes:
    changes = Changes(known)
    if delivery.arrival and (recorded := changes.fact(delivery.arrival, Seen)):
        changes.named = recorded  # the very same push, recorded a second time
        return changes
    exported = ExportKey.parse(delivery.sender_key)
    if exported and same_key is None:  # K1, R2
        same_key = changes.fact(exported.update, Seen)

    is_answer = delivery.is_fetched and isinstance(delivery.event, Snapshot)
    if delivery.versions.unversioned and not is_answer:
        changes.named = _count_arrival(changes, delivery, same_key)
    else:
        changes.named = same_key or _take(changes, delivery)
    if delivery.arrival:
        changes.facts[delivery.arrival] = changes.named
    if exported and exported.ambiguous:  # R2
        changes.updates = [replace(update, ambiguous=True) for update in changes.updates]
    return changes


def _count_arrival(changes: Changes, delivery: Delivery, same_key: Seen | None) -> Seen:
    """R1: a replay's nth copy of a content is a duplicate if that content has arrived n times."""
    key = delivery.versions.arrivals_key
    arrivals = changes.fact(key, Arrivals)
    count, replays = (arrivals.count, dict(arrivals.replays)) if arrivals else (0, {})
    nth = count + 1
    if delivery.replay:
        nth = replays[delivery.replay] = replays.pop(delivery.replay, 0) + 1
        replays = dict(list(replays.items())[-_REPLAYS_KEPT:])
    if arrivals and nth <= count and not delivery.is_keyed:
        named = arrivals.named
    else:
        named = same_key or _take(changes, delivery)
    changes.facts[key] = Arrivals(count=max(count, nth), named=named, replays=replays)
    return named


def _take(changes: Changes, delivery: Delivery) -> Seen:
    if isinstance(delivery.event, MessageEvent):
        return take_message(changes, delivery, delivery.event)
    if delivery.event.generation:
        if earlier := format1.same_generation(changes, delivery):
            return earlier
        delivery = without_shared_generation(changes, delivery)

    event, state = delivery.event, changes.state
    assert not isinstance(event, MessageEvent)
    if isinstance(event, Snapshot):
        named = take_snapshot(changes, delivery, event)
    else:
        changes.skips_generations = 0 < state.generation < event.generation - 1
        if isinstance(event, ArtifactEvent):
            named = take_chunk(changes, delivery, event)
        else:
            assert isinstance(event, StatusEvent)
            named = take_status(changes, delivery, event)
    state.generation = max(state.generation, event.generation)
    return named
