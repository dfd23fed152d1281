"""What goes into the ledger from the intake, and what comes back."""

from typing import Literal

from msgspec import Struct

from receiver.dedupe import Delivery
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.model import Update


class Rules(Struct, frozen=True, kw_only=True):
    """The settings that recording follows. Periods are in seconds."""

    first_check: float  # without an update, after which the agent is asked
    reconcile_hold: float  # for which an ending's runs wait for the agent's answer
    reconcile_max: float  # for which they wait instead, if a sent task lacks its result
    ending_grace: float  # for which a pushed `completed` waits for its artifacts
    listening_since: float  # an older task may lack pushes that came while the webhook was down
    max_task_bytes: int
    max_refused: int
    max_refused_bytes: int


class Entry(Delivery, frozen=True, kw_only=True):
    """A decoded delivery, with all that recording it needs."""

    body: bytes  # empty for an agent's answer
    token: str | None  # the hash of a one-task token
    labels: TaskLabels
    key_digest: str | None  # of the sender key
    former_key_digest: str | None  # see `dedupe.format1.former_sender_key`
    has_agent: bool  # whether the source has an agent that can be asked
    rules: Rules
    invalid: str | None = None  # why the body is no A2A update. `event` then means nothing.


class Receipt(Struct, frozen=True):
    """What became of a delivery."""

    result: Literal[
        "accepted", "duplicate", "spooled", "invalid", "forbidden", "conflict", "too_large"
    ]
    task_id: str | None = None
    update: str | None = None
    outcome: str | None = None  # of a duplicate
    reason: str | None = None  # of a refusal
    new: tuple[Update, ...] = ()
    unrecognised_parts: int = 0  # how many of a new delivery's parts were kept whole, as data
