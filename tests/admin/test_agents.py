"""An agent's health on the page and in the metrics, against an agent on a real socket."""

from contextlib import asynccontextmanager

from fastapi import FastAPI, Request

from receiver.agents import scheduler
from receiver.server.http.listener import bind, listening
from receiver.settings import Settings, Source
from tests.admin.client import open_admin, with_agent
from tests.support import snapshot, until

COMPLAINT = "the quota of <b>shop</b> is used up"


@asynccontextmanager
async def polled_agent():
    """Yields an agent without push or streams, whose polls fail while `state.broken` is true."""
    agent = FastAPI()
    agent.state.broken = False

    @agent.get("/.well-known/agent-card.json")
    async def card():
        interface = {"url": agent.state.url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return {"name": "Scorer", "capabilities": {}, "supportedInterfaces": [interface]}

    @agent.post("/")
    async def call(request: Request):
        asked, task = await request.json(), snapshot("t1", "working")
        answer = {"jsonrpc": "2.0", "id": asked["id"]}
        if agent.state.broken:
            return answer | {"error": {"code": -32603, "message": COMPLAINT}}
        return answer | {"result": task if asked["method"] == "SendMessage" else task["task"]}

    with bind("127.0.0.1", 0, flag="--") as socket:
        agent.state.url = f"http://127.0.0.1:{socket.getsockname()[1]}/"
        async with listening(agent, socket, Settings()):
            yield agent.state


async def test_a_source_that_keeps_failing_shows_with_the_agents_words(ledger_url):
    async def failing_seconds():
        admin.ledger.clock.advance(5)
        return (await admin.metrics())["receiver_agent_failing_seconds", "scoring"]

    async def has_recovered():
        return await failing_seconds() == 0

    async with polled_agent() as agent:
        sources = {"default": Source(), "scoring": Source(agent=f"{agent.url}?key=hunter2")}
        async with open_admin(ledger_url, sources=sources) as admin:
            page = await admin.page("/agents")
            assert "scoring not called yet" in page.words
            assert "hunter2" not in page.html

            await admin.app.send("hello", key="k", source="scoring")
            words = (await admin.page("/agents")).words
            assert "scoring healthy Its tasks Name Scorer" in words
            assert "A2A 1.0 over JSONRPC Updates come by Polling" in words

            async with admin.components.agents.following():
                agent.broken = True
                await until(failing_seconds)
                for path in ("/", "/agents"):
                    page = await admin.page(path)
                    assert COMPLAINT in page.words
                    assert "hunter2" not in page.html
                agent.broken = False
                await until(has_recovered)
            assert "Nothing needs attention" in (await admin.page("/")).words


async def test_an_agent_that_has_come_back_stops_failing_without_a_call(
    tmp_path, agent, monkeypatch
):
    async def is_healthy():
        return "default healthy" in (await admin.page("/agents")).words

    monkeypatch.setattr(scheduler, "_RECHECK_FAILING", 0)
    async with open_admin(tmp_path / "receiver.db", **with_agent(agent)) as admin:
        await admin.fail_to_send(agent, 503, "k")
        assert "default failing" in (await admin.page("/agents")).words
        async with admin.components.agents.following():
            await until(is_healthy)
    assert len(agent.heard) == 1
