"""A durable receiver for A2A push notifications."""

from receiver.agents.sent import Sent
from receiver.app import Receiver
from receiver.dispatch.registry import Router
from receiver.dispatch.run import Run
from receiver.errors import (
    AgentError,
    InvalidPayload,
    KeyConflict,
    LedgerUnavailable,
    ReceiverError,
    Reject,
    RetryLater,
    SetupError,
)
from receiver.ledger.tasks.notice import Batch, Failure, SendFailure
from receiver.ledger.upkeep.erase import Erased
from receiver.protocol.model import (
    Artifact,
    ArtifactUpdate,
    Message,
    MessageUpdate,
    Part,
    Question,
    State,
    StatusUpdate,
    Task,
    Update,
)

__all__ = [
    "AgentError",
    "Artifact",
    "ArtifactUpdate",
    "Batch",
    "Erased",
    "Failure",
    "InvalidPayload",
    "KeyConflict",
    "LedgerUnavailable",
    "Message",
    "MessageUpdate",
    "Part",
    "Question",
    "Receiver",
    "ReceiverError",
    "Reject",
    "RetryLater",
    "Router",
    "Run",
    "SendFailure",
    "Sent",
    "SetupError",
    "State",
    "StatusUpdate",
    "Task",
    "Update",
]
