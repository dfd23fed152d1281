"""A components with a stand-in agent, for what no SDK can be made to do."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx

from receiver import Receiver
from receiver.settings import Settings, Source
from tests.support import encode, snapshot, status, until


def result(value):
    return httpx.Response(200, content=encode({"jsonrpc": "2.0", "id": 1, "result": value}))


def error(code, message="no"):
    return httpx.Response(200, json={"error": {"code": code, "message": message}})


class ScriptedAgent:
    """A components whose agent is the function `answer`, which gets each call's params."""

    def __init__(self, ledger):
        self.ledger = ledger
        self.calls = []
        self.answer = self.working

    async def working(self, params):
        return result(snapshot(params.get("id", f"t{len(self.calls)}"), "working", at=1))

    def always(self, response):
        async def answer(params):
            return response

        self.answer = answer

    async def _handle(self, request):
        self.request = request
        self.calls.append(json.loads(request.content)["params"])
        return await self.answer(self.calls[-1])

    @asynccontextmanager
    async def open(self, *, protocol="1.0", url="http://127.0.0.1/a2a", mock=True, **settings):
        headers = {"Authorization": "Bearer s3cret"}
        source = Source(agent=url, agent_protocol=protocol, agent_headers=headers)
        sources = {"default": source, "other": source, "mute": Source()}
        settings = Settings(ledger=self.ledger, sources=sources, **{"send_wait": 0} | settings)
        async with Receiver().open(settings) as self.components:
            self.components.agent_transport = httpx.MockTransport(self._handle) if mock else None
            yield self.components.agents

    @asynccontextmanager
    async def reconciling(self, **settings):
        async with self.open(**settings) as agents:
            await self.push(status("at-start", "working", at=1))
            loop = asyncio.create_task(agents.reconcile_forever())
            try:
                await until(lambda: self.asked("at-start"))
                yield agents
            finally:
                loop.cancel()
                await asyncio.wait([loop])
            assert loop.cancelled()

    async def push(self, payload, source="default"):
        receipt = await self.components.intake.receive(encode(payload), source=source)
        assert receipt.result == "accepted"

    def asked(self, task_id):
        return self.calls.count({"id": task_id})
