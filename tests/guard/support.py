"""Servers in the test's own loop, and a caller that speaks each binding and version."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager, contextmanager

import httpx
import uvicorn

from receiver.protocol.decode import decode_value
from tests.ports import is_listening
from tests.server.forked import _Child
from tests.support import ROOT, environment, until

DIALECTS = ("rpc 1.0", "rest 1.0", "rpc 0.3", "rest 0.3")
MODES = ("blocking", "at once", "streamed")


def listener():
    sock = socket.create_server(("127.0.0.1", 0))
    return sock, f"http://127.0.0.1:{sock.getsockname()[1]}"


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def serving(app, sock, lifespan="on"):
    config = uvicorn.Config(app, lifespan=lifespan, log_config=None, ws="none", interface="asgi3")
    config.load()
    server = _Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([sock])
    try:
        yield
    finally:
        for each in server.servers:
            each.close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        for task in (tasks := list(server.server_state.tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await server.lifespan.shutdown()


async def _listening(child, port):
    def listens():
        assert child.poll() is None
        return is_listening(port)

    await until(listens, timeout=120)
    return child


@asynccontextmanager
async def process(*args, port, cwd=ROOT):
    """`python -m ARGS`, once it listens."""
    words = [sys.executable, "-m", *map(str, args)]
    with subprocess.Popen(
        words, cwd=cwd, env=environment(), stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield await _listening(child, port)
        finally:
            child.kill()


@asynccontextmanager
async def command(agent, port, folder, *options):
    """`receiver guard` in a forked process, once it listens."""
    args = ["guard", "--agent", agent, "--port", port, *options]
    child = _Child(folder, environment(), [os.devnull, *[folder / "output"] * 2], args)
    try:
        yield await _listening(child, port)
    finally:
        child.send_signal(signal.SIGKILL)
        child.wait(60)


def request(text, key="m1", dialect="rpc 1.0", mode="blocking", headers=(), options=(), **fields):
    """httpx's arguments for a send. `fields` go into the message."""
    binding, version = dialect.split()
    streams = mode == "streamed"
    message = {"messageId": key, "role": "ROLE_USER", "parts": [{"text": text}], **fields}
    configuration = {"returnImmediately": mode == "at once"}
    method = "SendStreamingMessage" if streams else "SendMessage"
    path = "/message:stream" if streams else "/message:send"
    if version == "0.3":
        configuration = {"blocking": mode != "at once"}
        method, path = "message/stream" if streams else "message/send", f"/v1{path}"
        if binding == "rpc":
            message |= {"kind": "message", "role": "user"}
            message["parts"] = [{"kind": "text", "text": text}]
        else:
            message["content"] = message.pop("parts")
    body = {"message": message, "configuration": configuration | dict(options)}
    if binding == "rpc":
        body = {"jsonrpc": "2.0", "id": str(uuid.uuid4()), "method": method, "params": body}
    url = "/" if binding == "rpc" else f"/rest{path}"
    headers = {"A2A-Version": version, **dict(headers)}
    return {"method": "POST", "url": url, "json": body, "headers": headers}


def documents(response):
    """The body, or each event of a stream."""
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["content-type"]:
        return [response.json()]
    return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]


def events(response):
    return [decode_value(each) for each in documents(response)]


def task_id(response):
    return events(response)[0].task_id


class Caller(httpx.AsyncClient):
    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, timeout=60, verify=False)

    async def say(self, *args, **options):
        return await self.request(**request(*args, **options))
