"""What the two test agents share: their behaviour, and a front through which tests steer them.

It runs in the agent's process, on either SDK, and imports nothing of the receiver.
"""

import asyncio
import json
import re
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
        self.steps = asyncio.Semaphore(0)  # each lets a "paced" task send one chunk
        self.tasks = {}  # task id: the texts that it was sent

    async def play(self, task_id, text, agent):
        heard = self.tasks.setdefault(task_id, [])
        heard.append(text)
        play = heard[0].split(" ")[0]
        if play == "chat":
            await agent.say("Hello.")
            return
        if play == "silent":  # like CrewAI, which says nothing until its work is done
            await self.gate.wait()
        if play == "echo":
            await agent.create()
            await agent.updater.add_artifact(agent.context.message.parts, artifact_id="answer")
            await agent.updater.complete()
            return
        if play == "picky" and text == "blue":  # like Strands, which wants a data part
            agent.refuse("Answer with a data part.")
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
        if play in ("ask", "draft", "picky") and len(heard) < 3:
            question = agent.updater.new_agent_message([agent.part(f"Question {len(heard)}?")])
            await agent.ask(question)
            return
        for index, chunk in enumerate(CHUNKS):
            if play == "paced":
                await self.steps.acquire()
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
        if self.mode == "drop" or (
            self.mode == "drop chunks" and b"artifactUpdate" in request.content
        ):
            return httpx.Response(200)
        if self.mode == "by the specification":
            del request.headers["X-A2A-Notification-Token"]
        self.under_way += 1
        try:
            if self.mode == "twice":
                await (await super().handle_async_request(request)).aread()
            return await super().handle_async_request(request)
        finally:
            self.under_way -= 1


class Front:
    """Serves the card that a test has set, records each call, and applies the queued faults."""

    def __init__(self, script, pushes, app, state, forget):
        self.script, self.pushes, self.state, self.forget = script, pushes, state, forget
        self.app = app
        self.sdk = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sdk")
        self.calls = []
        self.faults = {}
        self.card = None
        self.streams = set()

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        if request.url.path == "/steer":
            response = await self.steer(request)
        elif request.method == "GET" and "/tasks" not in request.url.path:
            has_card = self.card and request.url.path == "/.well-known/agent-card.json"
            response = JSONResponse(self.card) if has_card else Response(status_code=404)
        else:
            response = await self.call(request, send)
        if response:
            await response(scope, receive, send)

    async def steer(self, request):
        order = await request.json()
        if order.get("reset"):
            self.script.__init__()
            self.calls, self.faults, self.pushes.mode, self.card = [], {}, "once", None
        self.card = order.get("card", self.card)
        self.faults.update(order.get("faults", {}))
        self.pushes.mode = order.get("pushes", self.pushes.mode)
        if order.get("break_streams"):
            for stream in self.streams:
                stream.cancel()
        if order.get("open_gate"):
            self.script.gate.set()
        for _ in range(order.get("steps", 0)):
            self.script.steps.release()
        if "forget" in order:
            await self.forget(order["forget"])
        state = await self.state(order["look"]) if "look" in order else None
        seen = {"calls": self.calls, "tasks": self.script.tasks, "pushing": self.pushes.under_way}
        return JSONResponse(seen | {"state": state, "streams": len(self.streams)})

    async def call(self, request, send):
        body, path = await request.body(), request.url.path
        call = json.loads(body or "{}")
        name = call.get("method", "list" if path.endswith("/tasks") else path).lower()
        found = re.search("stream|subscribe|cancel|list|send(?!stream)", name)
        verb = found[0] if found else "get"
        seen = {"verb": verb, "params": call.get("params", call), "path": path}
        self.calls.append(seen | {"traceparent": request.headers.get("traceparent")})
        fault = self.faults[verb].pop(0) if self.faults.get(verb) else None
        if fault == "refuse":
            return Response(status_code=503)
        if fault == "lack":
            return Response(status_code=501)
        if fault == "lose request":
            return Response(status_code=504)
        if verb in ("stream", "subscribe"):
            return await self.stream(request, body, send)
        answer = await self.sdk.request(
            request.method,
            path,
            params=request.url.query,
            content=body,
            headers=request.headers.items(),
        )
        if fault == "hang":
            await request.receive()  # returns when the caller has gone
        # An answer that is shorter than it says makes the server drop the connection.
        headers = {"content-length": "1000000"} if fault == "lose answer" else None
        return Response(answer.content, answer.status_code, headers, "application/json")

    async def stream(self, request, body, send):
        """Pass it on unbuffered. If it is cancelled, the server drops the connection."""
        unread = [{"type": "http.request", "body": body}]

        async def receive():
            return unread.pop() if unread else await request.receive()

        async def send_and_count(message):
            await send(message)
            if message.get("body"):
                self.streams.add(passing)

        passing = asyncio.create_task(self.app(request.scope, receive, send_and_count))
        await asyncio.wait([passing])
        self.streams.discard(passing)


def serve(front):
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    # By default it closes an idle connection after 5 s, just when httpx may still reuse it.
    config = uvicorn.Config(front, lifespan="off", log_level="warning", timeout_keep_alive=3600)
    uvicorn.Server(config).run([listener])
