"""What the two test agents share: their behaviour, and a front through which tests steer them.

It runs in the agent's process, on either SDK, and imports nothing of the receiver.
"""

import asyncio
import json
import socket

import httpx
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

CHUNKS = ["Well, ", "ha", "ha", "ha", "!"]


class Script:
    """The first word of a task's first message chooses what the agent does."""

    def __init__(self):
        self.gate = asyncio.Event()
        self.tasks = {}  # task id: the texts that it was sent

    async def play(self, task_id, text, agent):
        heard = self.tasks.setdefault(task_id, [])
        heard.append(text)
        play = heard[0].split(" ")[0]
        if play == "stumble" and len(self.tasks) == 1:
            raise RuntimeError("not ready")
        if play == "chat":
            await agent.say("Hello.")
            return
        if len(heard) == 1:
            await agent.create()
        if play == "draft" and len(heard) == 2:  # goes on without saying that it is working
            await agent.updater.add_artifact([agent.part("draft")], artifact_id="answer")
            await self.gate.wait()
            await agent.updater.complete()
            return
        await agent.updater.start_work()
        if play in ("wait", "crash"):
            await self.gate.wait()
        if play == "crash":
            raise RuntimeError("the executor broke")
        if play in ("ask", "draft") and len(heard) < 3:
            question = agent.updater.new_agent_message([agent.part(f"Question {len(heard)}?")])
            await agent.ask(question)
            return
        for index, chunk in enumerate(CHUNKS):
            await agent.updater.add_artifact(
                [agent.part(chunk)],
                artifact_id="answer",
                append=index > 0,
                last_chunk=index == len(CHUNKS) - 1,
            )
        await agent.updater.complete()


class Pushes(httpx.AsyncHTTPTransport):
    """The way from the SDK's push sender to the receiver: it can drop or double what passes."""

    mode = "once"
    under_way = 0

    async def handle_async_request(self, request):
        if self.mode == "drop":
            return httpx.Response(200)
        self.under_way += 1
        try:
            if self.mode == "twice":
                await (await super().handle_async_request(request)).aread()
            return await super().handle_async_request(request)
        finally:
            self.under_way -= 1


class Front:
    """Records each call, and applies the faults that a test has queued for its method."""

    def __init__(self, script, pushes, app, state, forget):
        self.script, self.pushes, self.state, self.forget = script, pushes, state, forget
        self.sdk = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sdk")
        self.calls = []
        self.faults = {}

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        route = self.steer if request.url.path == "/steer" else self.call
        await (await route(request))(scope, receive, send)

    async def steer(self, request):
        order = await request.json()
        if order.get("reset"):
            self.script.gate, self.script.tasks = asyncio.Event(), {}
            self.calls, self.faults, self.pushes.mode = [], {}, "once"
        self.faults.update(order.get("faults", {}))
        self.pushes.mode = order.get("pushes", self.pushes.mode)
        if order.get("open_gate"):
            self.script.gate.set()
        if "forget" in order:
            await self.forget(order["forget"])
        state = await self.state(order["look"]) if "look" in order else None
        seen = {"calls": self.calls, "tasks": self.script.tasks, "pushing": self.pushes.under_way}
        return JSONResponse(seen | {"state": state})

    async def call(self, request):
        body = await request.body()
        call = json.loads(body)
        verb = next(v for v in ("send", "get", "cancel") if v in call["method"].lower())
        self.calls.append({"verb": verb, "params": call["params"]})
        fault = self.faults[verb].pop(0) if self.faults.get(verb) else None
        if fault == "refuse":
            return Response(status_code=503)
        if fault == "lose request":
            return Response(status_code=504)
        answer = await self.sdk.post("/", content=body, headers=request.headers.items())
        if fault == "hang":
            await request.receive()  # returns when the caller has gone
        # An answer that is shorter than it says makes the server drop the connection.
        headers = {"content-length": "1000000"} if fault == "lose answer" else None
        return Response(answer.content, answer.status_code, headers, "application/json")


def serve(front):
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    # By default it closes an idle connection after 5 s, just when httpx may still reuse it.
    config = uvicorn.Config(front, lifespan="off", log_level="warning", timeout_keep_alive=3600)
    uvicorn.Server(config).run([listener])
