"""What goes into the ledger from the intake, and what comes back."""

from typing import Literal

from msgspec import Struct

from receiver.dedupe import Delivery
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.protocol.model import Update


class Reconciling(Struct, frozen=True):
    """For a source whose agent can be asked."""

    after: float  # seconds without an update, after which the agent is asked
    hold: float  # seconds for which an ending's runs wait for the agent's answer
    listening_since: float  # an older task may lack pushes that came while the webhook was down


class Body(Struct, frozen=True):
    """A delivery as it came."""

    source: str
    sender_key: str | None
    token: str | None  # hash of a one-task token
    content: bytes
    max_kept: tuple[int, int] | None  # refused bodies, and their bytes. None: do not keep it


class Entry(Struct, frozen=True, kw_only=True):
    """A decoded delivery, with all that recording it needs."""

    delivery: Delivery
    body: Body
    sender_key: str | None  # digest
    # The digest of a signed push's Idempotency-Key, by which the first ledger format knew it.
    former_sender_key: str | None = None
    reconciling: Reconciling | None = None
    labels: TaskLabels = NO_LABELS
    ending_grace: float = 0  # seconds for which a pushed `completed` waits for its artifacts


class Invalid(Struct, frozen=True):
    """A body that is no A2A update."""

    body: Body
    reason: str


class Receipt(Struct, frozen=True):
    """What became of a delivery."""

    result: Literal["accepted", "duplicate", "invalid", "forbidden", "conflict"]
    task_id: str | None = None
    update: str | None = None
    outcome: str | None = None  # of a duplicate
    reason: str | None = None  # of a refusal
    new: tuple[Update, ...] = ()
    unrecognised_parts: int = 0  # how many of a new delivery's parts were kept whole, as data
