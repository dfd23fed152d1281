"""What passes through the guard, and what it changes on the way."""

import asyncio
import gzip
import json
import subprocess
import sys

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount

from receiver.errors import SetupError
from receiver.guard import Guard, card
from receiver.guard.asgi import MAX_BODY_BYTES, Answer, with_headers
from tests.guard.agent import Agent
from tests.guard.support import DIALECTS, documents, events, request, task_id
from tests.support import ROOT, until

EXTENSION = "urn:a2a-receiver:idempotent-send:1"
CARD = "/.well-known/agent-card.json"


def echo(agent):
    async def app(scope, receive, send):
        if scope["type"] != "http":
            return await agent(scope, receive, send)
        body = bytearray()
        while (event := await receive()).get("more_body"):
            body += event["body"]
        body += event.get("body", b"")
        await send({"type": "http.response.start", "status": 418, "headers": [(b"x-own", b"1")]})
        await send({"type": "http.response.body", "body": bytes(body)})

    return app


@pytest.mark.parametrize("proxy", [False, True])
async def test_what_is_no_send_or_cannot_be_read_goes_to_the_agent_unchanged(guarded, proxy):
    at = await guarded(wrap=echo, proxy=proxy)
    at.guard._keys.find = None  # the store is not asked
    send = request("one")["json"]
    bodies = [b"", b"\xff\xfe", b"{", b"{}", b"[" * 9999, b'{"a":' * 9999, b'{"method": []}']
    bodies += [
        json.dumps(each).encode()
        for each in (
            [send],
            send | {"method": "GetTask"},
            send | {"params": "text"},
            send | {"params": {"message": {"messageId": 5}}},
            request("no key", "")["json"],
        )
    ]
    for path in ("/", "/rest/message:send"):
        for body in bodies:
            answer = await at.caller.post(path, content=body)
            assert (answer.status_code, answer.content, answer.headers["x-own"]) == (418, body, "1")
    upload = b"x" * (MAX_BODY_BYTES + 1)
    assert (await at.caller.post("/upload", content=upload)).content == upload


async def test_a_send_that_we_cannot_decode_is_still_guarded(guarded):
    at = await guarded()
    at.agent.faults["send"], at.agent.lists = [504], False
    for status in (504, 409):
        assert (await at.caller.say("one", extensions=5, contextId=[])).status_code == status


async def test_a_body_over_the_limit_gets_413(both):
    for dialect in ("rpc 1.0", "rest 1.0"):
        assert (await both.caller.say("x" * MAX_BODY_BYTES, dialect=dialect)).status_code == 413
    bomb = gzip.compress(b" " * (MAX_BODY_BYTES + 1), compresslevel=1)
    answer = await both.caller.post("/", content=bomb, headers={"Content-Encoding": "gzip"})
    assert answer.status_code == 413
    assert both.agent.requests == []


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_stream_is_passed_on_event_by_event(both, dialect):
    async with both.caller.stream(**request("wait", dialect=dialect, mode="streamed")) as stream:
        lines = stream.aiter_lines()
        while "echo: " not in await anext(lines):
            pass
        assert task_id(await both.caller.say("wait", mode="at once"))
        both.agent.gate.set()
        assert "completed" in "".join([line async for line in lines]).lower()
    assert both.agent.heard == ["wait"]


@pytest.mark.parametrize("proxy", [False, True])
@pytest.mark.parametrize("is_repeat", [False, True])
async def test_nothing_stays_open_for_a_caller_that_has_left_its_stream(guarded, proxy, is_repeat):
    def counted(agent):
        async def app(scope, receive, send):
            open_requests.append(scope["type"])
            try:
                await agent(scope, receive, send)
            finally:
                open_requests.remove(scope["type"])

        return app

    open_requests = []
    at = await guarded(wrap=counted, proxy=proxy)
    if is_repeat:
        await at.caller.say("wait", mode="at once")
    async with at.caller.stream(**request("wait", mode="streamed")) as stream:
        lines = stream.aiter_lines()
        await anext(lines)
        await lines.aclose()
    await until(lambda: "http" not in open_requests)
    await until(lambda: not any("run_asgi" in repr(each) for each in asyncio.all_tasks()))


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
async def test_a_streams_first_event_is_found_wherever_it_is_split(ending):
    lines = b": hi||event: ping|data: 1||data:||data: {|data: }||data: 2||".replace(b"|", ending)
    for size in (1, 2, 3, 100):
        answer, headers = Answer(), [(b"Content-Type", b"text/event-stream")]
        await answer.add({"type": "http.response.start", "status": 200, "headers": headers})
        for at in range(0, len(lines), size):
            body = lines[at : at + size]
            await answer.add({"type": "http.response.body", "body": body, "more_body": True})
        assert (answer.is_complete, answer.document()) == (True, {})


@pytest.mark.parametrize("proxy", [False, True])
async def test_an_agent_that_compresses_whatever_is_asked(guarded, proxy):
    def compressing(agent):
        app, accept = GZipMiddleware(agent, minimum_size=1), {b"accept-encoding": b"gzip"}

        async def always(scope, *channels):
            await app(with_headers(scope, accept), *channels)

        return always

    at = await guarded(wrap=compressing, proxy=proxy)
    first = await at.caller.say("one")
    assert first.headers["Content-Encoding"] == "gzip"
    assert task_id(await at.caller.say("one")) == task_id(first)
    assert EXTENSION in (await at.caller.get(CARD)).text


async def test_a_compressed_or_oddly_spelt_send_is_recognised(guarded):
    at = await guarded()
    first, send = task_id(await at.caller.say("one")), request("one")
    send["headers"]["Content-Encoding"] = "gzip"
    body = gzip.compress(json.dumps(send.pop("json")).encode())
    assert task_id(await at.caller.request(**send, content=body)) == first
    del send["headers"]["Content-Encoding"]
    odd = b"\xef\xbb\xbf\n" + gzip.decompress(body).replace(b"essage", b"\\u0065ssage")
    assert task_id(await at.caller.request(**send, content=odd)) == first


async def test_each_card_gains_the_extension_and_names_the_guard(both):
    own = await both.caller.get(both.agent_url + CARD)
    call = {"jsonrpc": "2.0", "id": 1, "method": "GetExtendedAgentCard", "params": {}}
    headers = {"A2A-Version": "1.0", "If-None-Match": own.headers.get("ETag", "*")}
    public = await both.caller.get(CARD, headers=headers)
    assert "ETag" not in public.headers
    for found in (
        public.json(),
        (await both.caller.get("/rest/extendedAgentCard", headers=headers)).json(),
        documents(await both.caller.post("/", json=call, headers=headers))[0]["result"],
    ):
        [extension] = found["capabilities"]["extensions"]
        assert (extension["uri"], extension["params"]) == (EXTENSION, {"keep": 7 * 86400})
        assert "failed halfway" in extension["description"]
        assert found["capabilities"]["streaming"]
        urls = [each["url"] for each in found["supportedInterfaces"]]
        assert urls == [both.url + "/", both.url + "/rest"]
    assert (await both.caller.get("/nothing/agent.json")).status_code == 404


def test_a_signed_card_keeps_its_signatures_only_if_it_needs_no_change():
    signed = {"url": "http://a/", "signatures": [{"signature": "s"}]}
    changed = card.guarded(signed, 60.0, str)
    assert "signatures" not in changed
    assert card.guarded(signed | changed, 60.0, str) is None
    assert card.guarded(signed | {"capabilities": 5}, 60.0, str) is None


async def test_agents_under_two_paths_of_one_app_have_their_own_keys(guarded):
    other = Agent("")
    at = await guarded(wrap=lambda one: Starlette(routes=[Mount("/a", one), Mount("/b", other)]))
    for dialect in DIALECTS:
        for prefix in ("/a", "/b"):
            send = request("one", dialect=dialect)
            assert task_id(await at.caller.request(**send | {"url": prefix + send["url"]}))
    assert at.agent.heard == other.heard == ["one"]
    await other.handler.aclose()


async def test_it_works_mounted_without_a_lifespan_and_outlasts_a_cancelled_request(tmp_path):
    """ASGITransport cancels the app with the call, as some servers do at a hang-up."""
    agent = Agent("")
    guard = Guard(agent, ledger=tmp_path / "guard.db")
    transport = httpx.ASGITransport(Starlette(routes=[Mount("/agent", guard)]))
    async with httpx.AsyncClient(transport=transport, base_url="http://test/agent") as caller:
        send = request("silent", dialect="rest 1.0")
        first = asyncio.create_task(caller.request(**send))
        await until(lambda: agent.heard)
        first.cancel()
        await asyncio.wait([first])
        agent.gate.set()
        assert events(await caller.request(**send))[0].status.state == "completed"
    assert (agent.heard, agent.calls("list")) == (["silent"], [])
    await agent.handler.aclose()
    await guard._close()


def test_without_a_lifespan_the_store_closes_with_its_loop(tmp_path):
    async def agent(*call):
        await JSONResponse({"result": {"message": {"messageId": "a", "parts": []}}})(*call)

    async def send():
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as caller:
            return (await caller.request(**request(texts.pop()))).status_code

    guard = Middleware(Guard, ledger=tmp_path / "guard.db")
    transport = httpx.ASGITransport(Starlette(routes=[Mount("/", agent)], middleware=[guard]))
    texts = ["two", "one"]
    assert [asyncio.run(send()), asyncio.run(send())] == [200, 422]


async def test_a_websocket_and_the_lifespan_reach_the_agent(tmp_path):
    async def agent(scope, receive, send):
        for _ in range(2):
            await send({"type": (await receive())["type"] + ".complete"})

    for kind, names in (("websocket", ["connect", "disconnect"]), ("lifespan", LIFESPAN)):
        sent = await converse(Guard(agent, ledger=tmp_path / "guard.db"), kind, names)
        assert sent == [{"type": f"{kind}.{name}.complete"} for name in names]


LIFESPAN = ["startup", "shutdown"]


async def converse(app, kind, names):
    incoming, sent = asyncio.Queue(), asyncio.Queue()
    for name in names:
        incoming.put_nowait({"type": f"{kind}.{name}"})
    await app({"type": kind, "path": CARD}, incoming.get, sent.put)
    return [sent.get_nowait() for _ in range(sent.qsize())]


async def test_a_wrong_argument_is_named_at_once_or_at_startup(tmp_path):
    for name, value in (("keep", "a week"), ("keep", 0), ("ledger", "mysql://host/db")):
        with pytest.raises(SetupError, match=f"{name} must be"):
            Guard(None, **{name: value})
    [failed] = await converse(Guard(None, ledger=tmp_path), "lifespan", LIFESPAN)
    assert failed["type"] == "lifespan.startup.failed"
    assert "it is a folder" in failed["message"]


def test_importing_the_guard_loads_no_web_framework_sdk_or_sidecar():
    program = "import sys, receiver.guard; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert {"litestar", "uvicorn", "a2a", "receiver.server", "receiver.cli"}.isdisjoint(loaded)
