"""A durable receiver for A2A push notifications."""

from receiver.agents.sent import AgentError, Sent
from receiver.app import Receiver
from receiver.dispatch.registry import Router
from receiver.dispatch.run import Run
from receiver.errors import (
    InvalidPayload,
    KeyConflict,
    LedgerUnavailable,
    ReceiverError,
    Reject,
    RetryLater,
    SetupError,
)
from receiver.ledger.erase import Erased
from receiver.ledger.runs.notices import Failure
from receiver.protocol.model import (
    Artifact,
    ArtifactUpdate,
    Message,
    MessageUpdate,
    Part,
    State,
    StatusUpdate,
    Task,
    Update,
)

__all__ = [
    "AgentError",
    "Artifact",
    "ArtifactUpdate",
    "Erased",
    "Failure",
    "InvalidPayload",
    "KeyConflict",
    "LedgerUnavailable",
    "Message",
    "MessageUpdate",
    "Part",
    "Receiver",
    "ReceiverError",
    "Reject",
    "RetryLater",
    "Router",
    "Run",
    "Sent",
    "SetupError",
    "State",
    "StatusUpdate",
    "Task",
    "Update",
]
