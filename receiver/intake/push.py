"""A push that the webhook has admitted, and the keys by which its sender names it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from receiver.dedupe import format1
from receiver.errors import ReceiverError


class UnknownToken(ReceiverError):
    """A one-task token that could not be checked on arrival has turned out not to be ours."""


class WrongTask(ReceiverError):
    """A JWT is genuine, but does not admit a push for this task."""


class Sender(Struct, frozen=True, kw_only=True):
    """What the headers of an admitted request have shown. `Push` describes the fields."""

    token: str | None = None
    unchecked_tokens: tuple[str, ...] = ()
    needs_token: bool = False
    needs_known_task: bool = False
    claims: dict[str, Any] | None = None  # of its JWT
    verified: bool = True  # false while anyone could be the sender


class Push(Struct, frozen=True, kw_only=True):
    """All that is needed to record a push, now or later from the spool. It holds no credential.

    Spools store it by field name, so a new field needs a default.
    """

    # Stays the same in the spool, so that the ledger can tell a second try from a second push.
    id: str
    source: str
    body: bytes
    sender_key: str | None = None
    former_sender_key: str | None = None  # see `format1.former_sender_key`
    token: str | None = None  # the hash of a one-task token that the ledger knows
    unchecked_tokens: tuple[str, ...] = ()  # hashes that the ledger could not be asked about
    needs_token: bool = False  # true if it must be dropped unless one of those is known
    needs_known_task: bool = False  # true if its only credential is a JWT without an audience
    received_at: float = 0
    traceparent: str | None = None

    @property
    def is_unchecked(self) -> bool:
        """Whether the ledger has yet to show that its sender may push."""
        return self.needs_token or self.needs_known_task


def sender_keys(headers: Mapping[str, str], *, signed: bool) -> tuple[str | None, str | None]:
    """The key by which the sender names a delivery, and the key that it had in ledger format 1.

    A signature covers `webhook-id` but not `Idempotency-Key`, so with `signed` the first wins.
    Header names are in lower case.
    """
    key = headers.get("idempotency-key", "").strip()
    if len(key) > 1 and key[0] == key[-1] == '"':
        key = key[1:-1].replace('\\"', '"').replace("\\\\", "\\")
    webhook_id = headers.get("webhook-id", "").strip()
    if signed and webhook_id:
        return webhook_id, format1.former_sender_key(key, webhook_id)
    return key or webhook_id or None, None
