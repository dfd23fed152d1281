"""What talking to an agent returns. Kept apart, so that it imports without httpx."""

import msgspec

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
