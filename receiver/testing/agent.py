"""The agent behind every source of a harness. It accepts what it is sent, and does nothing."""

from collections.abc import Awaitable, Callable
from typing import Literal

import httpx
from msgspec import Struct

from receiver.protocol.decode import decode
from receiver.protocol.events import MessageEvent
from receiver.protocol.jsontext import dumps, parse
from receiver.protocol.model import TERMINAL, Json, Message, State, Status, Task

_TASK_NOT_FOUND = -32001


class AgentCall(Struct, frozen=True, kw_only=True):
    """One `send`, `reply` or `cancel` that reached the agent."""

    kind: Literal["send", "reply", "cancel"]
    source: str
    task_id: str  # for a send, the id that the agent gave the new task
    message: Message | None = None

    @property
    def text(self) -> str:
        return self.message.text if self.message else ""


def agent_url(source: str) -> str:
    """It only tells the sources apart: requests go to `Agent.answer`, never to a socket."""
    return f"http://agent.invalid/{source}"


class Agent:
    def __init__(self, load_task: Callable[[str, str], Awaitable[Task | None]]) -> None:
        self.calls: list[AgentCall] = []
        self._load_task = load_task

    async def answer(self, request: httpx.Request) -> httpx.Response:
        call = parse(request.content)
        source, params = request.url.path.removeprefix("/"), call["params"]
        if call["method"] == "SendMessage":
            result = await self._receive(source, params["message"])
        else:
            result = await self._task(source, params["id"], cancel=call["method"] == "CancelTask")
        missing = {"error": {"code": _TASK_NOT_FOUND, "message": "Task not found"}}
        body = {"jsonrpc": "2.0", "id": call["id"]} | ({"result": result} if result else missing)
        return httpx.Response(200, stream=httpx.ByteStream(dumps(body).encode()))

    async def _receive(self, source: str, sent: Json) -> Json | None:
        event = decode(dumps({"message": sent}).encode())
        assert isinstance(event, MessageEvent)
        message = event.message
        if task_id := message.task_id:
            self.calls.append(
                AgentCall(kind="reply", source=source, task_id=task_id, message=message)
            )
            known = await self._task(source, task_id)
            return known and {"task": known}
        task_id = f"sent-{sum(call.kind == 'send' for call in self.calls) + 1}"
        self.calls.append(AgentCall(kind="send", source=source, task_id=task_id, message=message))
        context_id = message.context_id or "context-1"
        status = Status(state=State.SUBMITTED).to_dict()
        return {"task": {"id": task_id, "contextId": context_id, "status": status}}

    async def _task(self, source: str, task_id: str, *, cancel: bool = False) -> Json | None:
        """The task as the ledger has it, so that the answer adds no update but a cancellation."""
        if cancel:
            self.calls.append(AgentCall(kind="cancel", source=source, task_id=task_id))
        task = await self._load_task(source, task_id)
        if task and cancel and task.state not in TERMINAL:
            return task.to_dict() | {"status": Status(state=State.CANCELED).to_dict()}
        return task.to_dict() if task else None
