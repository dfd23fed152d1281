"""One delivery against what is known of its task."""

from msgspec.structs import replace

from receiver.dedupe.changes import Changes, Delivery, Known
from receiver.dedupe.chunks import take_chunk
from receiver.dedupe.generations import first_format_duplicate, without_shared_generation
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
    if known.state.first_format_seq and (uncorrected := _uncorrected(delivery)):
        # F1: the ledger may know this body by the keys of its earlier misreading.
        before = _decide(known, uncorrected, same_key)
        if before.is_of_first_format(before.named.seq):
            if not (before.updates or before.history):
                return before
            if isinstance(delivery.event, Snapshot):  # it has news, but its status is none
                versions = replace(delivery.versions, status=uncorrected.versions.status)
                delivery = replace(delivery, versions=versions)
    return _decide(known, delivery, same_key)


def _uncorrected(delivery: Delivery) -> Delivery | None:
    """The delivery as the first ledger format read it, if that was different."""
    event, versions = delivery.event, delivery.versions.uncorrected
    if event.corrections is None or versions is None:
        return None
    misread = event.corrections.uncorrected
    if delivery.is_fetched and isinstance(event, Snapshot):
        assert isinstance(misread, Snapshot)
        if misread.status.state is not event.status.state:
            return None  # otherwise, asking the agent could never mend an `unknown` state
    return replace(delivery, event=misread, versions=versions)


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
        if earlier := first_format_duplicate(changes, delivery):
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
