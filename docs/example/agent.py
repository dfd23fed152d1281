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
from a2a.types import AgentCapabilities, AgentCard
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


configs = InMemoryPushNotificationConfigStore()
handler = DefaultRequestHandler(
    Billing(),
    InMemoryTaskStore(),
    AgentCard(name="Billing", capabilities=AgentCapabilities(push_notifications=True)),
    push_config_store=configs,
    push_sender=BasePushNotificationSender(httpx.AsyncClient(trust_env=False), configs),
)
app = Starlette(routes=create_jsonrpc_routes(handler, "/a2a"))

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/a2a", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
