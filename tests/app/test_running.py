"""Entering and leaving `app.running()` in a host."""

import asyncio
import threading

import httpx
import pytest
from fastapi import FastAPI
from starlette.routing import Mount

from receiver import LedgerUnavailable, Receiver, ReceiverError, SetupError
from tests.opened import open_app
from tests.support import TOKEN, status, until


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, clean_environment):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECEIVER_TOKEN", TOKEN)


async def test_an_unset_secret_stops_the_start_of_a_mounted_app_alone(tmp_path):
    (tmp_path / "receiver.toml").write_text('[sources.billing]\ntokens = ["env:UNSET_TOKEN"]')
    app = Receiver()
    async with app.running(dispatch=False):
        assert await app.get_task("t1") is None
    Mount("/a2a", app.asgi)
    with pytest.raises(SetupError, match="UNSET_TOKEN"):
        async with app.running():
            pass


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
@pytest.mark.parametrize("path", ["/a2a/push", "/api/a2a/push"])
async def test_a_hosts_root_path_may_or_may_not_reach_it(path):
    app, host = Receiver(), FastAPI(root_path="/api")
    host.mount("/a2a", app.asgi)
    async with app.running(), httpx.AsyncClient(transport=httpx.ASGITransport(host)) as http:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        answer = await http.post(f"http://localhost{path}", json=status(), headers=headers)
    assert answer.status_code == 202


async def test_of_two_starts_at_once_one_is_refused():
    app = Receiver()

    async def start():
        async with app.running():
            return "ran"

    ran, refused = await asyncio.gather(start(), start(), return_exceptions=True)
    assert (ran, type(refused)) == ("ran", ReceiverError)


async def test_calls_under_way_at_the_end_are_told_that_the_ledger_is_closed(ledger_url):
    app = Receiver(ledger=ledger_url)
    async with app.running(dispatch=False):
        calls = [asyncio.create_task(app.get_task(str(n))) for n in range(200)]
        await asyncio.sleep(0)
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(each) for each in results if each is not None} == {LedgerUnavailable}


def test_a_plain_handler_that_never_returns_lets_the_event_loop_close(tmp_path):
    app, started, go = Receiver(), threading.Event(), threading.Event()

    @app.on_status()
    def work():
        started.set()
        go.wait()

    async def host():
        async with open_app(app, str(tmp_path / "a.db"), shutdown_grace=0) as r:
            await r.push(status())
            await until(started.is_set)

    program = threading.Thread(target=asyncio.run, args=(host(),))
    program.start()
    program.join(20)
    has_ended = not program.is_alive()
    go.set()
    assert has_ended
