"""An agent on the official SDK: `python -m tests.bench.agent PORT [streaming] [push]`.

To "work N" it answers after one second, and to "hold N" once /finish has been called. The answer
is `chunk_text(N)`, in two chunks. The other routes let the benchmark add tasks and count calls.
"""

import asyncio
import sys
from collections import Counter

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Task
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.bench.workload import chunk_text

finish = asyncio.Event()
tasks = InMemoryTaskStore()
counts = Counter(calls=0, streams=0, started=0)  # `streams` are those that are open now


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        counts["started"] += 1
        command, number = context.get_user_input().split()
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        await task.start_work()
        await (finish.wait() if command == "hold" else asyncio.sleep(1))
        text = chunk_text(int(number))
        await task.add_artifact([new_text_part(text[:8])], "answer")
        await task.add_artifact([new_text_part(text[8:])], "answer", append=True, last_chunk=True)
        await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def add_tasks(request):
    for task in await request.json():
        await tasks.save(ParseDict(task, Task()), ServerCallContext())
    return JSONResponse({})


async def finish_tasks(request):
    finish.set()
    return JSONResponse({})


async def read_counts(request):
    return JSONResponse(counts)


def counting(app):
    async def counted(scope, receive, send):
        is_stream = False

        async def watch(message):
            nonlocal is_stream
            if any(b"text/event-stream" in value for _, value in message.get("headers", ())):
                is_stream = True
                counts["streams"] += 1
            await send(message)

        counts["calls"] += scope["path"] == "/"
        try:
            await app(scope, receive, watch)
        finally:
            counts["streams"] -= is_stream

    return counted


def main(port, *capabilities):
    url = f"http://127.0.0.1:{port}/"
    card = AgentCard(
        name="Benchmark",
        capabilities=AgentCapabilities(
            streaming="streaming" in capabilities, push_notifications="push" in capabilities
        ),
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
    )
    routes = [
        *create_agent_card_routes(card),
        *create_jsonrpc_routes(DefaultRequestHandler(Executor(), tasks, card), "/"),
        Route("/tasks", add_tasks, methods=["POST"]),
        Route("/finish", finish_tasks, methods=["POST"]),
        Route("/counts", read_counts),
    ]
    uvicorn.run(
        counting(Starlette(routes=routes)),
        port=int(port),
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=1,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
