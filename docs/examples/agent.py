"""The agent that the examples talk to, on the official SDK: python agent.py [PORT]

It echoes a text, asks why before it grants a refund, and scores an order. It streams, and never
pushes. It prints its URL, and then a line for each task that it starts.
"""

import asyncio
import socket
import sys

import uvicorn
from a2a.helpers import get_data_parts, new_data_part, new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, TaskState
from starlette.applications import Starlette

HANGING_ORDER = 13


class Billing(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        text, orders = context.get_user_input(), get_data_parts(context.message.parts)
        if context.current_task:  # a reply to the question below
            return await refund(task, reason=text)
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        print("started", context.task_id, flush=True)
        if orders:
            await score(task, orders[0])
        elif "refund" in text:
            question = new_text_part("What is the reason for the refund?")
            await task.requires_input(task.new_agent_message([question]))
        else:
            await work(task, "Thinking")
            await task.add_artifact([new_text_part(f"You said: {text}")])
            await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def work(task: TaskUpdater, step: str) -> None:
    message = task.new_agent_message([new_text_part(step)])
    await task.update_status(TaskState.TASK_STATE_WORKING, message)
    await asyncio.sleep(0.5)


async def refund(task: TaskUpdater, reason: str) -> None:
    await work(task, "Checking the order")
    await work(task, "Paying")
    await task.add_artifact([new_data_part({"cents": 4200, "reason": reason})], name="refund")
    await task.complete()


async def score(task: TaskUpdater, order: dict) -> None:
    await work(task, "Scoring")
    if order["id"] == HANGING_ORDER:
        await asyncio.Event().wait()
    await task.add_artifact([new_data_part({"order": order["id"], "points": order["id"] * 10})])
    await task.complete()


listener = socket.create_server(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 9999))
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
card = AgentCard(
    name="Billing",
    description="Grants refunds and scores orders.",
    version="1",
    supported_interfaces=[
        AgentInterface(url=f"{url}/a2a", protocol_binding="JSONRPC", protocol_version="1.0")
    ],
    capabilities=AgentCapabilities(streaming=True),
    default_input_modes=["text/plain", "application/json"],
    default_output_modes=["text/plain", "application/json"],
    skills=[AgentSkill(id="refund", name="Refund", description="Refunds an order.", tags=["shop"])],
)
handler = DefaultRequestHandler(Billing(), InMemoryTaskStore(), card)
app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/a2a")])

print(url, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)).run(
    [listener]
)
