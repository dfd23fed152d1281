"""The rules for messages, and for a task's history."""

from msgspec.structs import replace

from receiver.dedupe import format1
from receiver.dedupe.changes import Changes, Delivery
from receiver.dedupe.keys import ExportKey, HistoryVersion
from receiver.dedupe.state import InHistory, Seen
from receiver.dedupe.texts import is_text, size_beyond, text_bytes, text_digest
from receiver.protocol.events import MessageEvent, Snapshot
from receiver.protocol.model import Message


def take_message(changes: Changes, delivery: Delivery, event: MessageEvent) -> Seen:
    """M1: record a message unless one with its id and its content was recorded."""
    versions = delivery.versions
    assert versions.message_key
    same_id = changes.fact(versions.message_key, Seen)
    if same_id and format1.is_same_message(changes, delivery.source, same_id):
        return same_id
    if earlier := changes.fact(versions.content, Seen):
        is_further_chunk = delivery.streamed and event.task_id and not changes.state.ended  # O1
        if not (is_further_chunk or ExportKey.parse(delivery.sender_key)):  # R2
            return earlier
    for version in versions.history:
        length = changes.state.history_length
        _put_in_history(changes, version, event.message, is_further=same_id is not None)
        if changes.state.history_length > length:
            changes.state.history_seq = changes.state.seq
    seen = changes.facts[versions.content] = changes.add(event, versions.message_key)
    return seen


def take_history(changes: Changes, delivery: Delivery, snapshot: Snapshot) -> int:
    """M2: store each message once. Returns the position of the last user message, or 0."""
    known_length, turn = changes.state.history_length, 0
    listed: set[str] = set()
    for version, message in zip(delivery.versions.history, snapshot.history, strict=True):
        position = _put_in_history(changes, version, message, may_grow=version.key not in listed)
        listed.add(version.key)
        if message.role == "user":
            turn = max(turn, position)
        # The user's messages in the first history may be older than the statuses that came before.
        if position > known_length and (known_length or message.role != "user"):
            changes.state.history_seq = changes.state.seq
    return turn


def _put_in_history(
    changes: Changes,
    version: HistoryVersion,
    message: Message,
    *,
    is_further: bool = False,
    may_grow: bool = False,
) -> int:
    """Returns the message's position. `is_further`: it is known to follow another with its id."""
    first = changes.fact(version.key, InHistory)
    if first is None:
        first = changes.facts[version.key] = _store(changes, version, message)
        return first.position
    if first.parts_digest == version.parts_digest or not (first.parts_digest or is_further):
        return first.position

    content_key = f"{version.key}:{version.parts_digest}"
    if same := changes.fact(content_key, InHistory):
        return same.position
    if may_grow and _is_all_text(message):
        beyond = size_beyond(text_bytes(message.parts), [first.text])
        if beyond is not None and beyond > 0:  # a later snapshot has more of the same message
            changes.facts[f"{version.key}:{first.parts_digest}"] = replace(first, text=None)
            changes.facts[version.key] = _store(changes, version, message, first.position)
            changes.state.history_edits += 1
            return first.position
    # Once others with its id follow the first, a whole text belongs after them all.
    changes.facts[version.key] = replace(first, text=None)
    other = changes.facts[content_key] = _store(changes, version, message)
    return other.position


def _store(
    changes: Changes, version: HistoryVersion, message: Message, position: int | None = None
) -> InHistory:
    if position is None:
        position = changes.state.history_length = changes.state.history_length + 1
    changes.history[position] = message
    text = text_digest(text_bytes(message.parts)) if _is_all_text(message) else None
    return InHistory(position=position, parts_digest=version.parts_digest, text=text)


def _is_all_text(message: Message) -> bool:
    return all(is_text(part) for part in message.parts)
