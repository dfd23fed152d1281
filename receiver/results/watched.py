"""Which task a caller means, given a `Sent` or an id."""

from typing import Self

from msgspec import Struct

from receiver.agents.sent import Sent
from receiver.dedupe.keys import identify
from receiver.errors import InvalidPayload, SetupError
from receiver.protocol.digest import task_key
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import Message, State, Status, Task
from receiver.settings import DEFAULT_SOURCE


class Watched(Struct, frozen=True, kw_only=True):
    """A task, or the message with which an agent answered a send instead of starting one."""

    source: str
    key: str
    task_id: str | None = None
    message: Message | None = None  # only without a task

    @classmethod
    def of(cls, task: Sent | str, source: str | None) -> Self:
        if isinstance(task, str) and task:
            task = Sent(task, None, source=DEFAULT_SOURCE if source is None else source)
        if not isinstance(task, Sent):
            raise InvalidPayload(f"expected a task id or the result of `send`, not {task!r:.80}")
        if source not in (None, task.source):
            raise SetupError(f"this was sent to the source {task.source!r}, not to {source!r}")
        source = task.source
        if task.task_id is not None:
            return cls(source=source, key=task_key(source, task.task_id), task_id=task.task_id)
        if task.message is None:
            raise InvalidPayload("this `Sent` has neither a task nor a message")
        event = MessageEvent(task_id=None, context_id=task.context_id, message=task.message)
        return cls(source=source, key=identify(source, event).task, message=task.message)

    def message_as_task(self) -> Task:
        """A completed task without an id, so that callers read every answer in the same way."""
        assert self.message
        status = Status(state=State.COMPLETED, message=self.message)
        return Task(id="", source=self.source, context_id=self.message.context_id, status=status)
