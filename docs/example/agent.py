"""A billing agent on the official SDK: it asks why, then grants the refund.

It listens on a free loopback port, and prints its URL.
"""

import socket

import httpx
import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette


class Billing(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            question = new_text_part("What is the reason for the refund?")
            await task.requires_input(task.new_agent_message([question]))
        else:
            await task.start_work()
            refund = new_data_part({"cents": 4200, "reason": context.get_user_input()})
            await task.add_artifact([refund], name="refund")
            await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", 0))
url = f"http://127.0.0.1:{listener.getsockname()[1]}/a2a"
card = AgentCard(
    name="Billing",
    description="Grants refunds.",
    version="1",
    supported_interfaces=[
        AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
    ],
    capabilities=AgentCapabilities(push_notifications=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain", "application/json"],
    skills=[AgentSkill(id="refund", name="Refund", description="Refunds an order.", tags=["shop"])],
)
configs = InMemoryPushNotificationConfigStore()
handler = DefaultRequestHandler(
    Billing(),
    InMemoryTaskStore(),
    card,
    push_config_store=configs,
    push_sender=BasePushNotificationSender(httpx.AsyncClient(trust_env=False), configs),
)
app = Starlette(routes=create_jsonrpc_routes(handler, "/a2a"))

print(url, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
