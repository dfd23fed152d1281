"""The rules for statuses."""

from msgspec.structs import replace

from receiver.dedupe import format1
from receiver.dedupe.changes import Changes, Delivery
from receiver.dedupe.keys import StatusVersion
from receiver.dedupe.state import CurrentStatus, Seen
from receiver.protocol.events import Snapshot, StatusEvent, timestamp_of
from receiver.protocol.model import QUESTIONS, TERMINAL, State
from receiver.protocol.timestamps import is_later


def take_status(
    changes: Changes,
    delivery: Delivery,
    event: StatusEvent,
    *,
    turn: int | None = None,
    overtaken: bool = False,
) -> Seen:
    """Record a status unless it is a duplicate.

    `turn` is given for a snapshot's status: see `CurrentStatus`. `overtaken`: that snapshot was
    fetched, and another update of the task was recorded while it was on its way.
    """
    version, current = delivery.versions.status, changes.state.current
    assert version
    if current and current.ahead and not delivery.is_polled and _is_current(current, version):
        current = changes.state.current = replace(current, ahead=False)  # S6

    earlier = changes.fact(version.metadata_key, Seen)
    if earlier and event.status.state in TERMINAL:
        return _take_second_ending(changes, event, version, earlier)
    if turn is not None and (asked := _emptied_question(changes, event, version)):
        return asked  # S4
    if version.bare:  # S2
        if earlier and (overtaken or not _is_new_turn(changes, delivery, event, version, turn)):
            return earlier
    elif earlier:  # S3
        return earlier
    elif turn is not None:  # S3, for a snapshot
        same = changes.fact(version.base_key, Seen)
        if same and not _has_come_back(current, event, version):
            return same

    newer = _is_newer(current, delivery, event)  # S5
    if newer is None and overtaken and current:
        # Recorded as stale, this status would turn its own push into a duplicate.
        named = changes.fact(current.metadata_key, Seen)
        if named:
            return named
    stale = newer is False or (newer is None and _led_up_to(current, delivery, event, turn))
    ambiguous = earlier is not None and not (delivery.is_keyed or delivery.streamed)  # S2, K2, O1
    seen = changes.add(event, version.metadata_key, stale=stale, ambiguous=ambiguous)
    for key in (version.base_key, version.generation_key):
        if key != version.metadata_key and not changes.fact(key, Seen):
            changes.facts[key] = seen
    if other_key := version.question_key or version.answer_key:
        changes.facts[other_key] = seen
    if not stale:
        _make_current(changes, delivery, event, version, seen, turn)
    return seen


def is_older(changes: Changes, snapshot: Snapshot, version: StatusVersion, overtaken: bool) -> bool:
    """Whether the task is known to have moved on since the snapshot was taken."""
    state, status = changes.state, snapshot.status
    current = state.current
    if current and state.ended:
        return status.state != current.state
    if status.state in TERMINAL:
        return False
    if snapshot.generation and state.generation and snapshot.generation != state.generation:
        return snapshot.generation < state.generation
    if current is None or _is_current(current, version):
        return overtaken and not snapshot.generation
    if (status.state is State.SUBMITTED) != (current.state is State.SUBMITTED):
        # F1: only in the first ledger format can `submitted` have displaced this status.
        is_known = changes.fact(version.base_key, Seen) is not None
        return status.state is State.SUBMITTED or overtaken or is_known
    if (later := is_later(timestamp_of(snapshot), current.time)) is not None:
        return not later
    if snapshot.generation and state.generation:
        return False
    if version.bare:
        return overtaken or status.state is State.SUBMITTED
    return overtaken or changes.fact(version.base_key, Seen) is not None


def _is_current(current: CurrentStatus, version: StatusVersion) -> bool:
    return current.base_key == version.base_key


def _make_current(
    changes: Changes,
    delivery: Delivery,
    event: StatusEvent,
    version: StatusVersion,
    seen: Seen,
    turn: int | None,
) -> None:
    status, before = event.status, changes.state.current
    if before and before.state in QUESTIONS and status.state not in QUESTIONS:
        changes.state.resumed_seq = seen.seq
    changes.state.current = CurrentStatus(
        state=status.state,
        seq=seen.seq,
        base_key=version.base_key,
        metadata_key=version.metadata_key,
        timestamp=status.timestamp,
        timestamp_text=event.timestamp_text,
        generation=event.generation,
        turn=turn,
        ahead=delivery.is_polled and status.state in QUESTIONS,
        streamed=delivery.streamed,
    )


def _take_second_ending(
    changes: Changes, event: StatusEvent, version: StatusVersion, first: Seen
) -> Seen:
    """S1: it is a duplicate, unless its message has other content. Then it is stale."""
    if version.answer_key is None or format1.has_recorded(changes.state, first.seq):
        return first
    return changes.fact(version.answer_key, Seen) or changes.add(
        event, version.answer_key, stale=True
    )


def _emptied_question(changes: Changes, event: StatusEvent, version: StatusVersion) -> Seen | None:
    """S4: when a reply arrives, the Python SDKs take the question's message out of the status."""
    current, status = changes.state.current, event.status
    if status.message or status.state not in QUESTIONS:
        return None
    if version.question_key:
        return changes.fact(version.question_key, Seen)
    if not (version.bare and current and current.state is status.state):
        return None
    had_message = current.timestamp is None and not _is_current(current, version)
    return changes.fact(current.metadata_key, Seen) if had_message else None


def _led_up_to(
    current: CurrentStatus | None, delivery: Delivery, event: StatusEvent, turn: int | None
) -> bool:
    """S6: whether a status is from before the question that was fetched ahead of it."""
    status = event.status
    if not (current and current.ahead) or status.state in QUESTIONS:
        return False
    if turn and current.turn:
        return turn <= current.turn
    if delivery.streamed and turn is None:
        return True  # the stream has yet to reach the question
    return status.timestamp is not None and status.timestamp == current.timestamp


def _is_new_turn(
    changes: Changes,
    delivery: Delivery,
    event: StatusEvent,
    version: StatusVersion,
    turn: int | None,
) -> bool:
    """S2: whether the repeat of a bare status is a further turn, and not a redelivery."""
    current, state = changes.state.current, event.status.state
    if current is None or changes.state.ended or state is State.SUBMITTED:
        return False
    if version.metadata_key not in (current.metadata_key, current.base_key):
        return True
    if turn is None:
        is_asked_again = delivery.streamed and state in QUESTIONS and current.turn is None  # O1
        return delivery.is_keyed or is_asked_again  # K2
    # A snapshot repeats the status whenever anything changes, so its key says nothing here.
    return state in QUESTIONS and current.turn is not None and turn > current.turn


def _has_come_back(
    current: CurrentStatus | None, event: StatusEvent, version: StatusVersion
) -> bool:
    """S3: whether a snapshot's generation, its only version, shows a return to an earlier state."""
    status = event.status
    if current is None or status.timestamp or (status.message and status.message.id):
        return False
    return (
        not _is_current(current, version)
        and current.state not in TERMINAL
        and 0 < current.generation < event.generation
    )


def _is_newer(current: CurrentStatus | None, delivery: Delivery, event: StatusEvent) -> bool | None:
    """S5: whether a new status displaces the current one. None if only their arrival tells."""
    state = event.status.state
    if current is None:
        return True
    if current.state in TERMINAL:
        return False
    if state in TERMINAL:
        return True
    if (state is State.SUBMITTED) != (current.state is State.SUBMITTED):
        return current.state is State.SUBMITTED
    if event.generation and current.generation and event.generation != current.generation:
        return event.generation > current.generation
    if delivery.streamed and current.streamed and isinstance(delivery.event, StatusEvent):
        return True  # O1
    later = is_later(timestamp_of(event), current.time)
    if later is None and state is State.SUBMITTED:
        assert delivery.versions.status
        return not delivery.versions.status.bare
    return later
