"""A push that the webhook has admitted, and the keys by which its sender names it."""

import itertools
import secrets
from collections.abc import Mapping

from msgspec import Struct

from receiver.errors import ReceiverError


class UnknownToken(ReceiverError):
    """A one-task token that could not be checked on arrival has turned out not to be ours."""


class Push(Struct, frozen=True, kw_only=True):
    """All that is needed to record a push, now or later from the spool. It holds no credential."""

    # Stays the same in the spool, so that the ledger can tell a second try from a second push.
    id: str
    source: str
    body: bytes
    sender_key: str | None = None
    former_sender_key: str | None = None  # see `sender_keys`
    token: str | None = None  # the hash of a one-task token that the ledger knows
    unchecked_tokens: tuple[str, ...] = ()  # hashes that the ledger could not be asked about
    needs_token: bool = False  # true if it must be dropped unless one of those is known
    traceparent: str | None = None


class PushIds:
    """Makes ids that no other process or restart makes."""

    def __init__(self) -> None:
        self._prefix = f"d{secrets.token_hex(8)}"
        self._numbers = itertools.count()

    def new(self) -> str:
        return f"{self._prefix}{next(self._numbers):x}"


def sender_keys(headers: Mapping[str, str], *, signed: bool) -> tuple[str | None, str | None]:
    """The key by which the sender names a delivery, and the key that it had in version 0.1.0.

    A signature covers `webhook-id` but not `Idempotency-Key`, so with `signed` the first wins.
    Older ledgers hold such deliveries under the second. Header names are in lower case.
    """
    key = headers.get("idempotency-key", "").strip()
    if len(key) > 1 and key[0] == key[-1] == '"':
        key = key[1:-1].replace('\\"', '"').replace("\\\\", "\\")
    webhook_id = headers.get("webhook-id", "").strip()
    if signed and webhook_id and key != webhook_id:
        return webhook_id, key or None
    return key or webhook_id or None, None


def sender_key(headers: Mapping[str, str]) -> str | None:
    """The key of a delivery without a verified signature."""
    return sender_keys(headers, signed=False)[0]
