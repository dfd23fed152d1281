"""The webhook inside another program's app and server."""

import asyncio
import logging
import socket
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from litestar import Litestar, asgi

from receiver import Receiver
from tests.support import TOKEN, status, until
from tests.webhook.wire import H2C, Wire, request


def in_fastapi(app):
    host = FastAPI()
    host.mount("/hooks/a2a", app.asgi)
    return host


def in_litestar(app):
    mount = asgi("/hooks/a2a", is_mount=True, copy_scope=True)(app.asgi)
    return Litestar([mount], logging_config=None)


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECEIVER_TOKEN", TOKEN)
    return Receiver()


@asynccontextmanager
async def hosted(host, **options):
    server = uvicorn.Server(uvicorn.Config(host, log_config=None, ws="none", **options))
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
        serving = asyncio.create_task(server.serve([sock]))
        try:
            await until(lambda: server.started)
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}/hooks/a2a",
                headers={"Authorization": f"Bearer {TOKEN}"},
                trust_env=False,
            ) as client:
                yield client
        finally:
            server.should_exit = True
            await serving


@pytest.mark.parametrize("root_path", ["", "/behind-a-proxy"])
@pytest.mark.parametrize("mount", [in_fastapi, in_litestar])
async def test_it_serves_under_a_prefix_while_the_receiver_runs(app, mount, root_path):
    root = logging.getLogger()
    logging_before = (root.level, list(root.handlers))
    async with hosted(mount(app), root_path=root_path) as client:
        for code in (202, 200):
            assert (await client.post("/push", json=status())).status_code == 503
            assert (await client.get("/readyz")).status_code == 503
            async with app.running():
                assert (await client.post("/push", json=status())).status_code == code
                assert (await client.post("/push/default", json=status())).status_code == 200
                assert (await client.post("/push/nobody", json=status())).status_code == 404
                assert (await client.get("/push?validationToken=x")).text == "x"
                assert (await client.get("/readyz")).status_code == 200
                assert (await client.get("/metrics")).json()["status"] == 404
    assert (root.level, root.handlers) == logging_before


@pytest.mark.parametrize(("parser", "code"), [("h11", 202), ("httptools", 400)])
async def test_a_host_that_drops_upgrade_bodies_is_told_the_cure(app, parser, code):
    def push(port):
        with Wire(port) as wire:
            return wire.ask(request(status(), *H2C, path="/hooks/a2a/push"))

    async with app.running(), hosted(in_fastapi(app), http=parser) as client:
        reply = await asyncio.to_thread(push, client.base_url.port)
    assert reply.status == code
    assert (b"--http h11" in reply.body) == (code == 400)


async def test_a_server_can_run_it_without_a_host(app):
    async with app.running(), hosted(app.asgi, lifespan="on") as client:
        url = client.base_url.copy_with(path="/push")
        assert (await client.post(url, json=status())).status_code == 202
