"""Reading back the payloads that the ledger wrote.

A payload is an A2A 1.0 `StreamResponse`, or else a difference (see deliveries/growing_text.py):
`{"base": SEQ, "omitted": [...], "rest": ...}`. There, `rest` is the `StreamResponse` without the
text of the update `base`, and `omitted` says how many characters of that text each part lacks.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.dedupe.state import TaskState
from receiver.errors import InvalidPayload, LedgerDamaged
from receiver.protocol import decode
from receiver.protocol.events import Single, Snapshot, to_update
from receiver.protocol.fields import Fields, Reading
from receiver.protocol.jsontext import parse, parse_as
from receiver.protocol.model import Json, Message, Update

# Payloads are written in one form, and what was accepted stays readable when a limit is lowered.
_AS_STORED = Reading(max_id_length=sys.maxsize, correct=False)
_UNREADABLE = (InvalidPayload, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class StoredUpdate(Struct, frozen=True, kw_only=True):
    """An update as its row holds it. `Tasks.read_update` makes an `Update` of it."""

    task_number: int
    seq: int
    source: str
    id: str
    stale: bool
    ambiguous: bool
    payload: str

    def to_update(self, event: Single) -> Update:
        return to_update(
            event, source=self.source, id=self.id, stale=self.stale, ambiguous=self.ambiguous
        )


class TaskRow(Struct):
    number: int
    source: str
    task_id: str | None
    context_id: str | None
    ref: str | None
    topic: str | None
    account: str | None
    memory: str
    held_until: float | None
    pruned_at: float | None
    overdue_at: float | None
    gone_at: float | None
    error: str | None


class UpdateRow(Struct):
    task: int
    seq: int
    id: str
    stale: int
    ambiguous: int
    replaces: int
    payload: str


class _Text(Struct, frozen=True):
    """An update's text: that of the update `base`, if any, followed by `rest`."""

    base: int | None
    rest: str


def damaged(task_number: int, what: str) -> LedgerDamaged:
    # Not the cause's own words, which may quote the payload.
    return LedgerDamaged(
        f"the ledger is damaged: {what} of task number {task_number} cannot be read. Other tasks "
        "are not affected. Run `receiver check`, then restore a backup or erase the task"
    )


@contextmanager
def reading(task_number: int, what: str) -> Iterator[None]:
    """Raise `LedgerDamaged` for whatever stored value the block cannot read."""
    try:
        yield
    except _UNREADABLE:
        raise damaged(task_number, what) from None


def read_task_state(memory: str) -> TaskState:
    """Read the column `memory` of a task's row."""
    try:
        state: TaskState = parse_as(memory, TaskState)
    except _UNREADABLE:
        raise LedgerDamaged(
            "the ledger is damaged: this task's row cannot be read. Other tasks are not affected. "
            "Run `receiver check`, then restore a backup"
        ) from None
    return state


def is_difference(payload: str) -> bool:
    return payload[:8] == '{"base":'


def wire_parts(body: Json) -> list[Json]:
    """The parts of a `StreamResponse` that the ledger has written."""
    (event,) = body.values()
    holder = event.get("artifact") or (
        event["status"].get("message") if "status" in event else event
    )
    parts: list[Json] = holder["parts"] if holder else []
    return parts


def read_event(payload: str) -> Single:
    """As much as the payload holds by itself, which is enough to check it for damage."""
    stored = parse(payload)
    return _to_event(stored["rest"] if is_difference(payload) else stored)


def read_whole_event(task_number: int, seq: int, payload: str) -> Single:
    """Read a payload that is no difference."""
    try:
        return _to_event(parse(payload))
    except _UNREADABLE:
        raise damaged(task_number, f"update {seq}") from None


def read_history(payload: str) -> Message:
    return decode.read_message(Fields(parse(payload), "", _AS_STORED))


class PayloadReader:
    """Reads one task's payloads within a transaction, and makes the differences whole."""

    def __init__(self, tx: Transaction, task_number: int) -> None:
        self._tx = tx
        self._task_number = task_number
        self._payloads: dict[int, str] = {}
        self._texts: dict[int, _Text] = {}

    async def event(self, seq: int, payload: str) -> Single:
        self._payloads[seq] = payload
        if not is_difference(payload):
            return read_whole_event(self._task_number, seq, payload)
        with reading(self._task_number, f"update {seq}"):
            difference = parse(payload)
            base_text, position = await self._text(difference["base"]), 0
            parts = wire_parts(difference["rest"])
            for part, omitted in zip(parts, difference["omitted"], strict=True):
                if omitted:
                    part["text"] = base_text[position : position + omitted] + part["text"]
                    position += omitted
            if position != len(base_text):
                raise ValueError("the base has another length than it had")
            return _to_event(difference["rest"])

    async def load(self, seq: int) -> Single | None:
        """The event of an update, unless it was pruned."""
        await self._load_chain(seq)
        return await self.event(seq, self._payloads[seq]) if seq in self._payloads else None

    async def _load_chain(self, seq: int) -> None:
        rows = await self._tx.run("payload_chain", task=self._task_number, seq=seq)
        self._payloads.update((row[0], row[1]) for row in rows)

    async def _text(self, last: int) -> str:
        pieces: list[str] = []
        seq: int | None = last
        while seq is not None:
            if seq not in self._payloads:
                await self._load_chain(seq)
            if seq not in self._texts:
                self._texts[seq] = _read_text(seq, parse(self._payloads[seq]))
            pieces.append(self._texts[seq].rest)
            seq = self._texts[seq].base
        return "".join(reversed(pieces))


def _read_text(seq: int, stored: Json) -> _Text:
    base = stored.get("base")
    if base is not None and base >= seq:
        raise ValueError("a base is an earlier update")
    parts = wire_parts(stored.get("rest", stored))
    return _Text(base=base, rest="".join([part.get("text", "") for part in parts]))


def _to_event(body: Any) -> Single:
    event = decode.read_event(body, _AS_STORED)
    if isinstance(event, Snapshot):
        raise ValueError("a snapshot is never stored")
    return event
