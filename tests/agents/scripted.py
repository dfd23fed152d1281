"""A receiver with a stand-in agent, for what no SDK can be made to do."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx

from receiver import Receiver
from receiver.ledger.runs.model import RunId
from receiver.ledger.sends.model import send_key
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.notice import SendFailure
from receiver.protocol.model import TERMINAL
from receiver.settings import Settings, Source
from receiver.testing.harness import _StillClock as StillClock
from tests.support import encode, snapshot, status, until

URL = "http://127.0.0.1/a2a"


def card(*capabilities, url=URL, binding="JSONRPC", version="1.0"):
    interface = {"url": url, "protocolBinding": binding, "protocolVersion": version}
    return {"supportedInterfaces": [interface], "capabilities": dict.fromkeys(capabilities, True)}


def stream(*events):
    """An event stream. Each item is a result, or bytes as they are, or something to await."""

    async def pieces():
        for event in events:
            if callable(event):
                await event()
            else:
                yield event if isinstance(event, bytes) else b"data: %s\n\n" % result(event).content

    return httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=pieces())


async def forever():
    await asyncio.Event().wait()


def result(value):
    return httpx.Response(200, content=encode({"jsonrpc": "2.0", "id": 1, "result": value}))


def error(code, message="no"):
    return httpx.Response(200, json={"error": {"code": code, "message": message}})


class ScriptedAgent:
    """A receiver whose agent is the function `answer`, which gets each call's params.

    `pages` holds what GET requests find, by URL, so it has no card unless a test gives it one.
    """

    def __init__(self, ledger):
        self.ledger = ledger
        self.calls = []
        self.requests = []
        self.pages = {}
        self.has_list = False
        self.answer = self.working

    async def working(self, params):
        return result(snapshot(params.get("id", f"t{len(self.calls)}"), "working", at=1))

    def always(self, response):
        async def answer(params):
            return response

        self.answer = answer

    async def _handle(self, request):
        self.requests.append(request)
        if page := self.pages.get(str(request.url.copy_with(query=None))):
            return page(request)
        if request.method == "GET" or b'"jsonrpc"' not in request.content:
            return httpx.Response(404)
        self.request, call = request, json.loads(request.content)
        self.method = call["method"]
        if self.method == "ListTasks" and not self.has_list:
            return error(-32601, "Method not found")
        self.calls.append(call["params"])
        return await self.answer(self.calls[-1])

    def serve_card(self, card, at=f"{URL}/.well-known/agent-card.json"):
        self.pages[at] = lambda _: httpx.Response(200, json=card)

    @asynccontextmanager
    async def open(
        self, *, protocol="1.0", url=URL, mock=True, source=None, still=False, **settings
    ):
        """With `still`, time passes and the scheduler works only in `drain` and `advance`."""
        fields = {"agent_headers": {"Authorization": "Bearer s3cret"}} | (source or {})
        source = Source(agent=url, agent_protocol=protocol, **fields)
        sources = {"default": source, "other": source, "mute": Source()}
        settings = Settings(ledger=self.ledger, sources=sources, **{"send_wait": 0} | settings)
        self.app = app = Receiver()
        app.on_batch_done(name="batch_done")(lambda batch: None)
        app.on_send_failure(name="send_failed")(lambda send: None)
        async with app._open(settings, clock=StillClock() if still else None) as self.components:
            self.components.results.follows = not still
            self._scheduler = None
            self.components.agent_transport = httpx.MockTransport(self._handle) if mock else None
            yield self.components.agents

    @asynccontextmanager
    async def reconciling(self, **settings):
        async with self.open(**settings) as agents:
            await self.push(status("at-start", "working", at=1))
            async with agents.following():
                await until(lambda: self.asked("at-start"))
                yield agents

    async def drain(self):
        self._scheduler = self._scheduler or self.components.agents.scheduler("default")
        return await self._scheduler.drain()

    async def advance(self, seconds):
        clock = self.components.clock
        end = clock.now() + seconds
        while (next_at := await self.drain()) and clock.now() < end:
            clock.advance(min(next_at, end) - clock.now())

    @property
    def messages(self):
        return [call["message"] for call in self.calls if "message" in call]

    @property
    def keys(self):
        return [key for each in self.requests if (key := each.headers.get("Idempotency-Key"))]

    def token(self, index):
        """The one-task token in the push config of a send."""
        sends = [call for call in self.calls if "message" in call]
        return token_hash(sends[index]["configuration"]["taskPushNotificationConfig"]["token"])

    async def send(self, key, kind="send"):
        return await self.components.ledger.sends.get(send_key("default", key, kind))

    async def failures(self):
        return [SendFailure(**each) for each in await self.notices("send_failed")]

    async def notices(self, handler):
        """What the runs of the handler `send_failed` or `batch_done` are told."""
        reports = self.components.ledger.reports
        runs = (await reports.runs(handler=handler)).items
        found = [await reports.timeline_at(RunId.parse(run.id).task) for run in reversed(runs)]
        return [each.updates[0].payload for each in found]

    async def push(self, payload, source="default", **options):
        receipt = await self.components.intake.receive(encode(payload), source=source, **options)
        assert receipt.result == "accepted"

    def asked(self, task_id):
        return self.calls.count({"id": task_id})

    async def task(self, task_id, source="default"):
        return await self.components.ledger.tasks.load(source, task_id)

    async def ended(self, task_id, source="default"):
        async def has_ended():
            task = await self.task(task_id, source)
            return task and task.state in TERMINAL and task

        return await until(has_ended)
