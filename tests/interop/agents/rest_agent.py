"""The official Python SDK, with only the HTTP+JSON binding, and with its push sender."""

import sys

import httpx
import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_rest_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from stand_in import work
from starlette.applications import Starlette


class Echo(AgentExecutor):
    async def execute(self, context, queue):
        task = TaskUpdater(queue, context.task_id, context.context_id)
        await queue.enqueue_event(new_task_from_user_message(context.message))
        await work(context.get_user_input())
        await task.add_artifact([new_text_part(f"echo: {context.get_user_input()}")])
        await task.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


port = int(sys.argv[1])
card = AgentCard(
    name="Echo",
    description="Echoes.",
    version="1",
    capabilities=AgentCapabilities(streaming=True, push_notifications=True),
    supported_interfaces=[
        AgentInterface(
            url=f"http://127.0.0.1:{port}", protocol_binding="HTTP+JSON", protocol_version="1.0"
        )
    ],
)
store = InMemoryPushNotificationConfigStore()
handler = DefaultRequestHandler(
    Echo(),
    InMemoryTaskStore(),
    card,
    push_config_store=store,
    push_sender=BasePushNotificationSender(httpx.AsyncClient(trust_env=False), store),
)
uvicorn.run(
    Starlette(routes=[*create_agent_card_routes(card), *create_rest_routes(handler)]),
    host="127.0.0.1",
    port=port,
)
