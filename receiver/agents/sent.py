"""What talking to an agent returns and raises. Kept apart, so that it imports without httpx."""

import msgspec

from receiver.errors import ReceiverError
from receiver.protocol.model import Message
from receiver.settings import DEFAULT_SOURCE


class Sent(msgspec.Struct, frozen=True):
    """An agent's answer to a send or a reply. Pass it to `app.wait` for the result.

    An agent may answer with a `message` alone, and then `task_id` may be None.
    """

    task_id: str | None
    context_id: str | None
    message: Message | None = None
    source: str = DEFAULT_SOURCE


class Reconciled(msgspec.Struct, kw_only=True):
    """What came of asking agents for their unfinished tasks."""

    tasks: int = 0  # unfinished tasks found
    updates: int = 0  # new updates in the answers
    gone: int = 0  # tasks that their agent no longer knows
    failed: int = 0  # tasks without an answer
    errors: list[str] = []  # the first few distinct reasons for those


class AgentError(ReceiverError):
    """A call to an agent failed. It is safe to repeat with the same key.

    `code` is the agent's JSON-RPC error code, or its equivalent over HTTP+JSON. `retry_after` is
    its `Retry-After` in seconds. `lost` is true when the agent may have acted, although no answer
    says so.
    """

    def __init__(
        self,
        message: str,
        *,
        code: int | None = None,
        retry_after: float | None = None,
        lost: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after
        self.lost = lost


class AgentUnreachable(AgentError):
    """No connection or no credential could be had, or the connection broke."""


class AgentSilent(AgentUnreachable):
    """The agent took the call, and has not answered in time."""
