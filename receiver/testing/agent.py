"""The agent behind every source of a harness. It accepts what it is sent, and does nothing."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal

import httpx
from msgspec import Struct

from receiver.client.errors import METHOD_NOT_FOUND, TASK_NOT_FOUND
from receiver.protocol.decode import decode
from receiver.protocol.events import MessageEvent
from receiver.protocol.jsontext import dumps, parse
from receiver.protocol.model import TERMINAL, Json, Message, State, Status, Task

_CONTEXT_ID = "context-1"
# With this code, for unsupported content, the client tries no other route or spelling.
_REFUSAL = {"code": -32005, "message": "the harness has refused this message"}


class AgentCall(Struct, frozen=True, kw_only=True):
    """One `send`, `reply` or `cancel` that reached the agent."""

    kind: Literal["send", "reply", "cancel"]
    source: str
    task_id: str  # for a send, the id that the agent gave the new task
    message: Message | None = None

    @property
    def text(self) -> str:
        """The text of the message, or "" for a cancel."""
        return self.message.text if self.message else ""


def agent_url(source: str) -> str:
    """It only tells the sources apart: requests go to `Agent.answer`, never to a socket."""
    return f"http://agent.invalid/{source}"


class Agent:
    """It has no card, so it is called by JSON-RPC and is expected to push."""

    def __init__(self, load_task: Callable[[str, str], Awaitable[Task | None]]) -> None:
        self.calls: list[AgentCall] = []
        self.faults: deque[int | Literal["lost"]] = deque()  # of the next messages. int: a status
        self._load_task = load_task

    async def answer(self, request: httpx.Request) -> httpx.Response:
        if request.method != "POST":
            return httpx.Response(404)
        call = parse(request.content)
        source, method, params = request.url.path.removeprefix("/"), call["method"], call["params"]
        result, error = None, {"code": TASK_NOT_FOUND, "message": "Task not found"}
        if method == "SendMessage":
            fault = self.faults.popleft() if self.faults else None
            if isinstance(fault, int):
                return _response(call, {"error": _REFUSAL}, fault)
            result = await self._receive(source, params["message"])
            if fault:
                raise httpx.ReadError("the harness has lost the answer")
        elif method == "CancelTask":
            result = await self._cancel(source, params["id"])
        elif method == "GetTask":
            result = await self._get(source, params["id"])
            if result is None:  # so that any task can be tracked
                result = _new_task(params["id"], State.WORKING, _CONTEXT_ID)
        else:
            error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
        return _response(call, {"result": result} if result else {"error": error})

    async def _receive(self, source: str, sent: Json) -> Json | None:
        event = decode(dumps({"message": sent}).encode())
        assert isinstance(event, MessageEvent)
        message = event.message
        if task_id := message.task_id:
            self.calls.append(
                AgentCall(kind="reply", source=source, task_id=task_id, message=message)
            )
            known = await self._get(source, task_id)
            return known and {"task": known}
        task_id = f"sent-{sum(call.kind == 'send' for call in self.calls) + 1}"
        self.calls.append(AgentCall(kind="send", source=source, task_id=task_id, message=message))
        return {"task": _new_task(task_id, State.SUBMITTED, message.context_id or _CONTEXT_ID)}

    async def _get(self, source: str, task_id: str) -> Json | None:
        """The task as the ledger has it, so that the answer adds no update."""
        task = await self._load_task(source, task_id)
        return task.to_dict() if task else None

    async def _cancel(self, source: str, task_id: str) -> Json | None:
        self.calls.append(AgentCall(kind="cancel", source=source, task_id=task_id))
        task = await self._load_task(source, task_id)
        if task is None or task.state in TERMINAL:
            return task.to_dict() if task else None
        return task.to_dict() | {"status": Status(state=State.CANCELED).to_dict()}


def _response(call: Json, outcome: Json, status: int = 200) -> httpx.Response:
    body = dumps({"jsonrpc": "2.0", "id": call["id"], **outcome})
    return httpx.Response(status, stream=httpx.ByteStream(body.encode()))


def _new_task(task_id: str, state: State, context_id: str) -> Json:
    return {"id": task_id, "contextId": context_id, "status": Status(state=state).to_dict()}
