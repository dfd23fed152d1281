"""Reading back the payloads that the ledger wrote."""

import sys

from msgspec import Struct

from receiver.protocol.decode import decode_value, read_message
from receiver.protocol.events import Single, Snapshot, to_update
from receiver.protocol.fields import Fields
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Message, Update

_NO_LIMIT = sys.maxsize  # what was accepted once stays readable when a limit is lowered


class StoredUpdate(Struct, frozen=True, kw_only=True):
    """An update as its row holds it. `Tasks.read_update` makes an `Update` of it."""

    task_number: int
    seq: int
    source: str
    id: str
    stale: bool
    ambiguous: bool
    payload: str


def read_event(payload: str) -> Single:
    event = decode_value(parse(payload), max_id_length=_NO_LIMIT)
    assert not isinstance(event, Snapshot)
    return event


def read_update(source: str, id: str, stale: int, ambiguous: int, payload: str) -> Update:
    return to_update(read_event(payload), source, id, bool(stale), bool(ambiguous))


def read_history(payload: str) -> Message:
    return read_message(Fields(parse(payload), "", _NO_LIMIT))
