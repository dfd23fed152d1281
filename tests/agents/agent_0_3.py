"""The test agent on a2a-sdk 0.3. It prints its port."""

import httpx
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.apps.rest.rest_adapter import RESTAdapter
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCapabilities, AgentCard, InvalidParamsError, Part, TextPart
from a2a.utils import new_agent_text_message, new_task
from a2a.utils.errors import ServerError
from script import Front, Pushes, Script, serve


class Turn:
    def __init__(self, context, queue):
        self.context, self.queue = context, queue
        self.updater = TaskUpdater(queue, context.task_id, context.context_id)

    def part(self, text):
        return Part(TextPart(text=text))

    async def create(self):
        await self.queue.enqueue_event(new_task(self.context.message))

    async def say(self, text):
        await self.queue.enqueue_event(new_agent_text_message(text, self.context.context_id))

    async def ask(self, message):
        await self.updater.requires_input(message, final=True)

    def refuse(self, reason):
        raise ServerError(InvalidParamsError(message=reason))


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        await script.play(context.task_id, context.get_user_input(), Turn(context, event_queue))

    async def cancel(self, context, event_queue):
        await Turn(context, event_queue).updater.cancel()


async def state(task_id):
    return (await tasks.get(task_id)).status.state.value


script, pushes = Script(), Pushes()
tasks, configs = InMemoryTaskStore(), InMemoryPushNotificationConfigStore()
handler = DefaultRequestHandler(
    Executor(),
    tasks,
    push_config_store=configs,
    push_sender=BasePushNotificationSender(httpx.AsyncClient(transport=pushes), configs),
)
card = AgentCard(
    name="test",
    description="",
    url="http://127.0.0.1/",
    version="1",
    capabilities=AgentCapabilities(push_notifications=True, streaming=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[],
)
app = A2AStarletteApplication(card, handler).build()
for (path, method), endpoint in RESTAdapter(card, handler).routes().items():

    async def route(request, endpoint=endpoint):
        return await endpoint(request)

    app.router.add_route(f"/rest{path}", route, methods=[method])
serve(Front(script, pushes, app, state, tasks.delete))
