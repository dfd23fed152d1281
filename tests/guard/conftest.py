import asyncio
import math
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from receiver.guard import Guard, middleware
from receiver.guard.proxy import Proxy
from tests.guard.agent import Agent
from tests.guard.support import Caller, listener, serving


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch, tmp_path):
    """Loading them takes longer than most of these tests, and none uses TLS."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def short_wait(monkeypatch):
    """For tests that expect a repeat to give up waiting."""
    monkeypatch.setattr(middleware, "SHORT_WAIT", 0.05)


@pytest.fixture
async def guarded(tmp_path):
    """Call it for an agent behind a guard: `agent`, `guard`, its `url`, and a `caller`.

    `wrap` goes around the agent. With `proxy=True`, the agent's own address is `agent_url`.
    """

    async def start(ledger=None, *, proxy=False, wrap=None, prefix="", **options):
        options = {"ledger": ledger or str(tmp_path / "guard.db"), "keep": "7d"} | options
        sock, url = listener()
        agent_url, agent = url, Agent(url + prefix)
        stack.push_async_callback(agent.handler.aclose)
        app = wrap(agent) if wrap else agent
        if proxy:
            await stack.enter_async_context(serving(app, sock, "off"))
            guard = await stack.enter_async_context(Proxy(url + prefix, **options))
            sock, url = listener()
        else:
            guard = Guard(app, **options)
        await stack.enter_async_context(serving(guard, sock, "off" if proxy else "on"))
        caller = await stack.enter_async_context(Caller(url))
        stack.callback(agent.gate.set)
        return SimpleNamespace(
            agent=agent, guard=guard, url=url, agent_url=agent_url, caller=caller
        )

    async with AsyncExitStack() as stack:
        yield start
    for task in asyncio.all_tasks():  # sse-starlette keeps one for each loop
        if "sse_starlette" in repr(task):
            task.cancel()


@pytest.fixture(params=["middleware", "proxy"])
async def both(request, guarded):
    """The guard in each of its forms, on SQLite."""
    return await guarded(proxy=request.param == "proxy")


@pytest.fixture(scope="session")
def shared_database(postgres):
    return postgres.create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "guard.db")
    if not (cluster := request.getfixturevalue("postgres")).running:
        cluster.start()
    return request.getfixturevalue("shared_database")


@pytest.fixture
async def stored(guarded, store_url):
    """The middleware on each database. Emptying one is much quicker than creating one."""
    at = await guarded(store_url)
    await at.guard._keys._change("guard_prune", now=math.inf, most=10**6)
    return at
