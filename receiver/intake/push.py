"""A push that the webhook has admitted, and the keys by which its sender names it."""

from collections.abc import Mapping

from msgspec import Struct

from receiver.dedupe import format1
from receiver.errors import ReceiverError


class UnknownToken(ReceiverError):
    """A token that could not be checked on arrival has turned out not to be ours."""


class WrongTask(ReceiverError):
    """A JWT is genuine, but does not admit a push for this task."""


class Push(Struct, kw_only=True):
    """All that is needed to record a push, now or later from the spool. It holds no credential.

    The webhook fills it in as it reads the request, and the intake adds `id` and `received_at`.
    Spools store it by field name, so a new field needs a default.
    """

    # Stays the same in the spool, so that the ledger can tell a second try from a second push.
    id: str = ""
    source: str
    body: bytes = b""
    sender_key: str | None = None
    former_sender_key: str | None = None  # see `format1.former_sender_key`
    token: str | None = None  # the hash of a one-task token that the ledger knows
    unchecked_tokens: tuple[str, ...] = ()  # hashes that the ledger could not be asked about
    needs_token: bool = False  # true if it must be dropped unless one of those is known
    needs_known_task: bool = False  # true if its only credential is a JWT that any customer can get
    claimed_task: str | None = None  # the `taskId` of its JWT, until the body is decoded
    received_at: float = 0
    traceparent: str | None = None

    @property
    def is_unchecked(self) -> bool:
        """Whether the ledger has yet to show that its sender may push."""
        return self.needs_token or self.needs_known_task

    @property
    def needs_lookup(self) -> bool:
        """Whether the ledger must be asked about its tokens or its task before it is recorded."""
        return self.needs_known_task or bool(self.unchecked_tokens)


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
