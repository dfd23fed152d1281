"""The test agent on a2a-sdk 1.x. It prints its port."""

import httpx
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCapabilities, AgentCard, TaskState
from a2a.utils.errors import InvalidParamsError
from script import Front, Pushes, Script, serve
from starlette.applications import Starlette


class Turn:
    part = staticmethod(new_text_part)

    def __init__(self, context, queue):
        self.context, self.queue = context, queue
        self.updater = TaskUpdater(queue, context.task_id, context.context_id)

    async def create(self):
        await self.queue.enqueue_event(new_task_from_user_message(self.context.message))

    async def say(self, text):
        await self.queue.enqueue_event(new_text_message(text, context_id=self.context.context_id))

    async def ask(self, message):
        await self.updater.requires_input(message)

    def refuse(self, reason):
        raise InvalidParamsError(message=reason)


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        await script.play(context.task_id, context.get_user_input(), Turn(context, event_queue))

    async def cancel(self, context, event_queue):
        await Turn(context, event_queue).updater.cancel()


async def state(task_id):
    task = await tasks.get(task_id, ServerCallContext())
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower().replace("_", "-")


async def forget(task_id):
    await tasks.delete(task_id, ServerCallContext())


async def accepts_push_url(url):
    return pushes.mode != "refuse URL"


script, pushes = Script(), Pushes()
tasks, configs = InMemoryTaskStore(), InMemoryPushNotificationConfigStore()
handler = DefaultRequestHandler(
    Executor(),
    tasks,
    AgentCard(name="test", capabilities=AgentCapabilities(push_notifications=True, streaming=True)),
    push_config_store=configs,
    push_url_validator=accepts_push_url,
    push_sender=BasePushNotificationSender(httpx.AsyncClient(transport=pushes), configs),
)
app = Starlette(
    routes=[
        *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True),
        *create_jsonrpc_routes(handler, "/only-1.0"),
        *create_rest_routes(handler, path_prefix="/rest", enable_v0_3_compat=True),
    ]
)
serve(Front(script, pushes, app, state, forget))
