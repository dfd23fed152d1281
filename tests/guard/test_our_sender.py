"""Our sender against a guarded agent that neither pushes nor lists."""

import asyncio
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from receiver import AgentError, Receiver
from receiver.errors import LedgerUnavailable
from receiver.ledger.sends.model import send_key
from receiver.settings import Settings, Source
from tests.support import until


@asynccontextmanager
async def losing_the_first_answer(url, lost):
    """A TCP proxy. It breaks the first send's connection once `lost()`, and passes no answer."""

    async def serve(from_caller, to_caller):
        async def upward():
            while piece := await from_caller.read(65536):
                to_agent.write(piece)
                if b'"messageId"' in piece and not broken:
                    broken.append(to_caller)
                    await until(lost)
                    return

        async def downward():
            while piece := await from_agent.read(65536):
                if to_caller not in broken:
                    to_caller.write(piece)

        from_agent, to_agent = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
        pumps = [asyncio.create_task(upward()), asyncio.create_task(downward())]
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for each in (to_agent, to_caller):
            each.close()
        for pump in pumps:
            with suppress(ConnectionError):
                await pump

    broken = []
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    assert broken


def opened(app, tmp_path, agent):
    sources = {"default": Source(agent=agent)}
    settings = Settings(ledger=str(tmp_path / "receiver.db"), sources=sources, send_wait=0.2)
    return app._open(settings, dispatch=True, background=True)


@pytest.mark.parametrize("text", ["one", "silent"])
async def test_a_send_whose_answer_is_lost_runs_once_and_ends_sent(
    both, text, tmp_path, short_wait
):
    """The silent agent has no task at the first repeat, which gets 409."""
    app, handled, failures = Receiver(), [], []
    both.agent.lists = False

    @app.on_status("completed")
    async def completed(task):
        handled.append(task.text)

    @app.on_send_failure()
    async def failed(send):
        failures.append(send)

    async with (
        losing_the_first_answer(both.url, lambda: both.agent.heard) as url,
        opened(app, tmp_path, url) as components,
    ):
        sent = await app.enqueue(text, key="k")

        async def stored():
            return await components.ledger.sends.get(send_key("default", "k"))

        if text == "silent":

            async def was_told_to_wait():
                return "no task yet" in ((await stored()).error or "")

            await until(was_told_to_wait)
            both.agent.gate.set()
        assert (await app.wait(sent, timeout=60)).text == f"echo: {text}"
        await until(lambda: handled)
        assert (await stored()).state == "sent"
    assert (both.agent.heard, handled, failures) == ([text], [f"echo: {text}"], [])


@pytest.mark.parametrize("path", ["/", "/rest"])
async def test_the_guards_refusals_are_read_as_nothing_started(
    guarded, tmp_path, path, monkeypatch
):
    async def down(*key):
        raise LedgerUnavailable("down")

    async def refusal(text):
        with pytest.raises(AgentError) as raised:
            await app.send(text, key="k")
        assert not raised.value.lost
        assert {scope["path"].startswith("/rest") for scope in at.agent.calls("send")} == {
            path == "/rest"
        }
        return raised.value

    at, app = await guarded(), Receiver()
    async with opened(app, tmp_path / "earlier", at.url + path):
        await app.send("one", key="k")
    async with opened(app, tmp_path, at.url + path):
        error = await refusal("two")
        assert (error.status, "other content" in str(error)) == (422, True)
        monkeypatch.setattr("receiver.guard.asgi.MAX_BODY_BYTES", 2000)
        error = await refusal("x" * 2000)
        assert (error.status, "larger than 2000 bytes" in str(error)) == (413, True)
        monkeypatch.setattr(at.guard._keys, "find", down)
        error = await refusal("three")
        assert (error.status, error.retry_after) == (503, 1)
    assert at.agent.heard == ["one"]
