"""F1 of docs/identity.md: the rules that only tasks from a ledger of format 1 need.

That format misread some bodies, trusted every generation, and knew a message by its id alone.
What it recorded must stay a duplicate.
"""

from collections.abc import Callable

from msgspec.structs import replace

from receiver.dedupe.changes import Changes, Delivery, Known
from receiver.dedupe.keys import identify
from receiver.dedupe.state import Seen, TaskState
from receiver.protocol.events import Snapshot

Decide = Callable[[Known, Delivery, Seen | None], Changes]


def has_recorded(state: TaskState, seq: int) -> bool:
    """Whether the update with this seq was recorded in format 1."""
    return seq <= (state.first_format_seq or 0)


def decide_misread(
    decide: Decide, known: Known, delivery: Delivery, same_key: Seen | None
) -> Changes:
    """Decide on a body that the ledger may know by the keys of its earlier misreading."""
    if misread := _misread(delivery):
        before = decide(known, misread, same_key)
        if has_recorded(known.state, before.named.seq):
            if not (before.updates or before.history):
                return before
            if isinstance(delivery.event, Snapshot):  # it has news, but its status is none
                versions = replace(delivery.versions, status=misread.versions.status)
                delivery = replace(delivery, versions=versions)
    return decide(known, delivery, same_key)


def _misread(delivery: Delivery) -> Delivery | None:
    """The delivery as format 1 read it, if that was different."""
    event, versions = delivery.event, delivery.versions.uncorrected
    if event.corrections is None or versions is None:
        return None
    misread = event.corrections.uncorrected
    if delivery.is_fetched and isinstance(event, Snapshot):
        assert isinstance(misread, Snapshot)
        if misread.status.state is not event.status.state:
            return None  # otherwise, asking the agent could never mend an `unknown` state
    return replace(delivery, event=misread, versions=versions)


def was_misread_as(state: TaskState, delivery: Delivery, content: str, seq: int) -> bool:
    """Whether `content`, stored with a sender key, is format 1's digest of this delivery."""
    misread = delivery.versions.uncorrected
    return misread is not None and misread.content == content and has_recorded(state, seq)


def former_sender_key(idempotency_key: str, webhook_id: str) -> str | None:
    """Format 1 named a signed push by its Idempotency-Key, which the signature does not cover."""
    return idempotency_key if idempotency_key and idempotency_key != webhook_id else None


def same_generation(changes: Changes, delivery: Delivery) -> Seen | None:
    """The update that an event with a generation repeats, even if generations count no more."""
    if not changes.state.first_format_seq or isinstance(delivery.event, Snapshot):
        return None
    earlier = changes.fact(delivery.versions.update_key, Seen)
    return earlier if earlier and has_recorded(changes.state, earlier.seq) else None


def is_same_message(changes: Changes, source: str, same_id: Seen) -> bool:
    """Whether a message counts as a duplicate by its id alone.

    Where the stored message can still be read, its content is noted, and decides as usual.
    """
    state = changes.state
    if not has_recorded(state, same_id.seq):
        return False
    had_ended = state.current and state.ended and has_recorded(state, state.current.seq)
    stored = None if had_ended else changes.stored_event(same_id.seq)
    if stored is not None:
        changes.facts[identify(source, stored).content] = same_id
    return stored is None
