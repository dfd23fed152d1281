"""What a send returns."""

from msgspec import Struct

from receiver.errors import AgentError, InvalidPayload, SetupError
from receiver.ledger.sends.model import Send, SendState
from receiver.protocol.decode import decode_value
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import Message
from receiver.settings import DEFAULT_SOURCE


class Sent(Struct, frozen=True):
    """A send or a reply. Pass it to `app.wait` for the result.

    `task_id` is None while the send is queued, and if the agent has answered with a `message`
    alone.
    """

    task_id: str | None
    context_id: str | None
    message: Message | None = None
    source: str = DEFAULT_SOURCE
    key: str | None = None


def sent_from(send: Send, source: str, key: str | None) -> Sent:
    task_id, context_id, stored = send.read_answer()
    event = stored and decode_value({"message": stored})
    message = event.message if isinstance(event, MessageEvent) else None
    return Sent(task_id, context_id, message, source, key)


def as_sent(task: Sent | str, source: str | None) -> Sent:
    """What a caller means by a `Sent` or a task's id."""
    if isinstance(task, str) and task:
        return Sent(task, None, source=DEFAULT_SOURCE if source is None else source)
    if not isinstance(task, Sent):
        raise InvalidPayload(f"expected a task id or the result of `send`, not {task!r:.80}")
    if source not in (None, task.source):
        raise SetupError(f"this was sent to the source {task.source!r}, not to {source!r}")
    if task.task_id is None and task.message is None and task.key is None:
        raise InvalidPayload("this `Sent` has no task, no message and no key")
    return task


def failure_of(send: Send, cause: AgentError | None = None) -> AgentError:
    """The error for a caller whose send has not reached the agent, or may not have."""
    name, reason = repr(send.name or send.key), cause or send.error
    if send.state == SendState.DISCARDED:
        text = f"the send {name} was discarded" + (f": {reason}" if reason else "")
    elif send.state == SendState.REFUSED:
        text = f"the send {name} was refused: {reason}"
    else:
        text = (
            f"{reason}. The agent may have started the send {name}, and no task has been found "
            "yet. See `receiver sends`"
        )
    return AgentError(
        text,
        code=cause.code if cause else None,
        status=cause.status if cause else None,
        retry_after=cause.retry_after if cause else None,
        lost=send.unsure_at is not None or send.state == SendState.SENDING,
    )
