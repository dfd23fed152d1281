"""The official Python SDK for A2A 0.3, with both bindings."""

import sys

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.apps.rest.rest_adapter import RESTAdapter
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Part, TextPart
from a2a.utils import new_task
from stand_in import work


class Echo(AgentExecutor):
    async def execute(self, context, queue):
        task, text = (
            TaskUpdater(queue, context.task_id, context.context_id),
            context.get_user_input(),
        )
        if not context.current_task:
            await queue.enqueue_event(new_task(context.message))
        await task.start_work()
        await work(text)
        if text == "ask":
            question = task.new_agent_message([Part(TextPart(text="Which colour?"))])
            return await task.requires_input(question, final=True)
        await task.add_artifact([Part(TextPart(text=f"echo: {text}"))])
        await task.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


port = int(sys.argv[1])
card = AgentCard(
    name="Echo",
    description="Echoes.",
    version="1",
    url=f"http://127.0.0.1:{port}/",
    additional_interfaces=[
        AgentInterface(url=f"http://127.0.0.1:{port}/rest", transport="HTTP+JSON")
    ],
    capabilities=AgentCapabilities(streaming=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[],
)
handler = DefaultRequestHandler(Echo(), InMemoryTaskStore())
app = A2AStarletteApplication(card, handler).build()
for (path, method), endpoint in RESTAdapter(card, handler).routes().items():

    async def route(request, endpoint=endpoint):
        return await endpoint(request)

    app.router.add_route(f"/rest{path}", route, methods=[method])
uvicorn.run(app, host="127.0.0.1", port=port)
