"""An agent on the official SDK: `python -m tests.crash.agent PORT URL LIMIT SECONDS KIND...`.

Each kind is served under /KIND, and callers reach it at URL/KIND. It works for SECONDS on each
prompt, and answers 429 while it has LIMIT tasks. The file `work` gets a line for each start.
"""

import asyncio
import sys

import httpx
import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from receiver.guard import Guard

# What each kind can do besides answering sends and GetTask.
KINDS = {
    "streams": {"stream", "list"},
    "pushes-and-lists": {"push", "list"},
    "pushes": {"push"},
    "lists": {"list"},
    "neither": set(),
    "guarded": {"guard"},
}


def note(file, text):
    with open(file, "a") as lines:
        print(text, file=lines)


class Agent(AgentExecutor):
    def __init__(self, kind, url, limit, seconds):
        self._can, self._limit, self._seconds = KINDS[kind], limit, seconds
        self._tasks = 0
        card = AgentCard(
            name=kind,
            capabilities=AgentCapabilities(
                streaming="stream" in self._can, push_notifications="push" in self._can
            ),
            supported_interfaces=[
                AgentInterface(url=f"{url}/", protocol_binding="JSONRPC", protocol_version="1.0")
            ],
        )
        configs = InMemoryPushNotificationConfigStore()
        pushes = BasePushNotificationSender(httpx.AsyncClient(trust_env=False), configs)
        handler = DefaultRequestHandler(
            self, InMemoryTaskStore(), card, push_config_store=configs, push_sender=pushes
        )
        self._app = Starlette(
            routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]
        )

    async def execute(self, context, event_queue):
        note("work", prompt := context.get_user_input())
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        await asyncio.sleep(self._seconds)
        await task.add_artifact([new_text_part(f"echo: {prompt}")], "answer")
        await task.complete()
        self._tasks -= 1

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    async def __call__(self, scope, receive, send):
        body, app = await Request(scope, receive).body(), self._app
        unread = [{"type": "http.request", "body": body}]

        async def again():
            return unread.pop() if unread else await receive()

        if b'"ListTasks"' in body and "list" not in self._can:
            app = Response(status_code=501)
        elif b'"SendMessage"' in body and self._tasks >= self._limit:
            note("refusals", 429)
            app = Response(status_code=429)
        elif b'"SendMessage"' in body:
            self._tasks += 1
        await app(scope, again, send)


def main(port, url, limit, seconds, *kinds):
    apps = {kind: Agent(kind, f"{url}/{kind}", int(limit), float(seconds)) for kind in kinds}
    apps |= {kind: Guard(apps[kind]) for kind in kinds if "guard" in KINDS[kind]}

    async def route(scope, receive, send):
        kind, _, path = scope["path"][1:].partition("/")
        await apps.get(kind, Response(status_code=404))(scope | {"path": f"/{path}"}, receive, send)

    uvicorn.run(route, port=int(port), lifespan="off", log_level="error", timeout_keep_alive=3600)


if __name__ == "__main__":
    main(*sys.argv[1:])
