"""The rules for statuses."""

from msgspec.structs import replace

from receiver.dedupe.keys import StatusVersion
from receiver.dedupe.state import Changes, Current, Seen
from receiver.protocol.events import Snapshot, StatusEvent
from receiver.protocol.model import QUESTIONS, TERMINAL, State


def take_status(
    changes: Changes,
    event: StatusEvent,
    version: StatusVersion,
    *,
    keyed: bool,
    turn: int | None = None,
    answer: bool = False,
    overtaken: bool = False,
) -> Seen:
    """Record a status unless it is a duplicate. `turn` is given for a snapshot's (see `Current`).

    `keyed`: the delivery has a new sender key. `answer`: it is an agent's answer. `overtaken`: and
    a push arrived while that was on its way.
    """
    current = changes.state.current
    if current and current.ahead and not answer and current.core == version.core:
        current = changes.state.current = replace(current, ahead=False)
    earlier = changes.fact(version.full, Seen)
    if turn is not None and (asked := _emptied_question(changes, event, version)):
        return asked
    if version.bare:
        if earlier and (overtaken or not _is_new_turn(changes, event, version, keyed, turn)):
            return earlier
    elif earlier:
        return earlier
    elif turn is not None:
        same = changes.fact(version.core, Seen)
        if same and not _has_come_back(current, event, version):
            return same

    newer = _is_newer(current, event, version)
    if newer is None and overtaken and current and (named := changes.fact(current.full, Seen)):
        return named  # recorded as stale, it would turn its own push into a duplicate
    stale = newer is False or (newer is None and _led_up_to(current, event, turn))
    seen = changes.add(event, version.full, stale=stale, ambiguous=bool(earlier) and not keyed)
    for key in (version.core, version.plain):
        if not changes.fact(key, Seen):
            changes.facts[key] = seen
    if version.question:
        changes.facts[version.question] = seen
    if not stale:
        status = event.status
        if current and current.state in QUESTIONS and status.state not in QUESTIONS:
            changes.state.resumed = seen.seq
        changes.state.current = Current(
            status.state,
            seen.seq,
            version.core,
            version.full,
            status.timestamp,
            event.generation,
            turn,
            answer and status.state in QUESTIONS,
        )
    return seen


def is_older(changes: Changes, snapshot: Snapshot, version: StatusVersion, overtaken: bool) -> bool:
    """Whether the task is known to have moved on since the snapshot was taken."""
    task_state = changes.state
    current = task_state.current
    status = snapshot.status
    if current and task_state.ended:
        return status.state != current.state
    if status.state in TERMINAL:
        return False
    if snapshot.generation and task_state.generation:
        return snapshot.generation < task_state.generation
    if current is None or current.core == version.core:
        return overtaken
    if status.timestamp and current.timestamp and status.timestamp != current.timestamp:
        return status.timestamp < current.timestamp
    if version.bare:
        return overtaken or status.state is State.SUBMITTED
    return overtaken or changes.fact(version.core, Seen) is not None


def _emptied_question(changes: Changes, event: StatusEvent, version: StatusVersion) -> Seen | None:
    """When a reply arrives, the Python SDKs take the question's message out of the status."""
    current, status = changes.state.current, event.status
    if status.message or status.state not in QUESTIONS:
        return None
    if version.question:
        return changes.fact(version.question, Seen)
    had_words = current and current.timestamp is None and current.core != version.core
    if version.bare and current and had_words and current.state is status.state:
        return changes.fact(current.full, Seen)
    return None


def _led_up_to(current: Current | None, event: StatusEvent, turn: int | None) -> bool:
    """Whether a push is from before the question that an agent's answer has brought ahead of it."""
    status = event.status
    if not (current and current.ahead) or status.state in QUESTIONS:
        return False
    if turn and current.turn:
        return turn <= current.turn
    return status.timestamp is not None and status.timestamp == current.timestamp


def _is_new_turn(
    changes: Changes, event: StatusEvent, version: StatusVersion, keyed: bool, turn: int | None
) -> bool:
    """Whether the repeat of a bare status is a further turn, and not a redelivery."""
    current = changes.state.current
    state = event.status.state
    if current is None or changes.state.ended or state is State.SUBMITTED:
        return False
    if version.full not in (current.full, current.core):
        return True
    if turn is None:
        return keyed
    # A snapshot repeats the status whenever anything changes, so its key says nothing here.
    return state in QUESTIONS and current.turn is not None and turn > current.turn


def _has_come_back(current: Current | None, event: StatusEvent, version: StatusVersion) -> bool:
    """Whether a snapshot's generation, its only version, shows a return to an earlier state."""
    status = event.status
    if current is None or status.timestamp or (status.message and status.message.id):
        return False
    return (
        current.core != version.core
        and current.state not in TERMINAL
        and 0 < current.generation < event.generation
    )


def _is_newer(current: Current | None, event: StatusEvent, version: StatusVersion) -> bool | None:
    """Whether a new status displaces the current one. None if only their arrival tells."""
    status = event.status
    if current is None:
        return True
    if current.state in TERMINAL or (version.bare and status.state is State.SUBMITTED):
        return False
    if status.state in TERMINAL:
        return True
    if event.generation and current.generation and event.generation != current.generation:
        return event.generation > current.generation
    if status.timestamp and current.timestamp and status.timestamp != current.timestamp:
        return status.timestamp > current.timestamp
    return True if current.state is State.SUBMITTED else None
