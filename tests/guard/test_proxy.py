"""What only the proxy does."""

import asyncio
import json

import httpx
import pytest
from click.testing import CliRunner
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Mount

from receiver.cli.guard import guard
from receiver.guard.proxy import Proxy
from tests.guard.support import DIALECTS, Caller, command, listener, request, serving, task_id
from tests.ports import free_port

CARD = "/.well-known/agent-card.json"


async def raw(url, head):
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
    writer.write(head.replace("\n", "\r\n").encode() + b"Connection: close\r\n\r\n")
    answer = await reader.read()
    writer.close()
    return answer.decode()


async def test_it_calls_only_the_agent_whatever_a_request_names(guarded, monkeypatch):
    elsewhere = await guarded()
    for name in ("HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    at, host = await guarded(proxy=True), elsewhere.url.removeprefix("http://")
    for target in ("/x", f"http://{host}/x", f"//{host}/x", f"/@{host}/x", "/a%2Fb?c=%26&d"):
        await raw(at.url, f"GET {target} HTTP/1.1\nHost: {host}\n")
    seen = [(scope["raw_path"], scope["query_string"]) for _, scope in at.agent.requests]
    assert (len(seen), seen[-1]) == (5, (b"/a%2Fb", b"c=%26&d"))
    hosts = {dict(scope["headers"])[b"host"].decode() for _, scope in at.agent.requests}
    assert hosts == {at.agent_url.removeprefix("http://")}
    assert elsewhere.agent.requests == []


async def test_hop_by_hop_headers_stay_behind_in_both_directions(guarded):
    def mirror(agent):
        async def app(scope, receive, send):
            seen = {name.decode(): value.decode() for name, value in scope["headers"]}
            headers = {"Connection": "X-Hop", "X-Hop": "1", "Keep-Alive": "timeout=9"}
            response = JSONResponse(seen, headers=headers)
            response.set_cookie("a", "1")
            response.set_cookie("b", "2")
            await response(scope, receive, send)

        return app

    at = await guarded(proxy=True, wrap=mirror)
    hops = {"Connection": "x-hop", "X-Hop": "1", "TE": "trailers", "Proxy-Authorization": "p"}
    for _ in range(2):
        at.caller.cookies.clear()
        answer = await at.caller.get("/", headers=hops | {"X-Own": "1", "X-Forwarded-For": "::1"})
        seen = answer.json()
        assert {"connection", "x-hop", "te", "proxy-authorization", "cookie"}.isdisjoint(seen)
        assert (seen["x-own"], "transfer-encoding" in seen) == ("1", False)
        assert {"x-hop", "keep-alive"}.isdisjoint(answer.headers)
        assert len(answer.headers.get_list("set-cookie")) == 2


async def test_a_send_in_chunks_reaches_the_agent_whole(guarded):
    async def chunks():
        for at in range(0, len(body), 50):
            yield body[at : at + 50]

    at, send = await guarded(proxy=True), request("one", dialect="rest 1.0")
    body = json.dumps(send.pop("json")).encode()
    assert len({task_id(await at.caller.request(**send, content=chunks())) for _ in "12"}) == 1
    assert at.agent.heard == ["one"]


async def test_an_agent_below_a_path(guarded):
    at = await guarded(
        proxy=True, prefix="/agent", wrap=lambda agent: Starlette(routes=[Mount("/agent", agent)])
    )
    forwarded = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "agent.example"}
    card = (await at.caller.get(CARD, headers=forwarded)).json()
    assert card["supportedInterfaces"][1]["url"] == "https://agent.example/agent/rest"
    for dialect in DIALECTS:
        send = request("one", dialect=dialect)
        for url in (send["url"], "/agent" + send["url"]):
            assert task_id(await at.caller.request(**send | {"url": url}, follow_redirects=True))
    assert at.agent.heard == ["one"]
    for target in ("/../x", "/agent/%2e%2e/x"):
        assert " 400 " in await raw(at.url, f"GET {target} HTTP/1.1\nHost: a\n")


async def test_a_redirect_is_not_followed_and_does_not_lead_around_the_guard(guarded):
    def redirecting(agent):
        async def app(scope, receive, send):
            await RedirectResponse(targets.pop())(scope, receive, send)

        return app

    targets = []
    at = await guarded(proxy=True, wrap=redirecting)
    targets += [at.agent_url + "/b?c", "/b"]
    assert [(await at.caller.say("one")).headers["Location"] for _ in "12"] == [
        "/b",
        at.url + "/b?c",
    ]


async def test_an_agent_that_is_down_has_not_started_and_one_that_breaks_off_may_have(tmp_path):
    async def break_off(reader, writer):
        calls.append(await reader.readuntil(b"}"))
        if b"ListTasks" in calls[-1] or b"GetTask" in calls[-1]:
            writer.write(b"HTTP/1.1 404 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        elif b"Streaming" in calls[-1]:
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
            writer.write(b"Transfer-Encoding: chunked\r\n\r\n3\r\n:\n\n\r\n")
        writer.close()

    (sock, url), port, calls = listener(), free_port(), []
    async with (
        Proxy(f"http://127.0.0.1:{port}", ledger=str(tmp_path / "guard.db"), keep="1h") as proxy,
        serving(proxy, sock, "off"),
        Caller(url) as caller,
    ):
        assert (await caller.say("one")).status_code == 503
        async with await asyncio.start_server(break_off, "127.0.0.1", port):
            assert (await caller.say("two")).status_code == 502
            with pytest.raises(httpx.TransportError):
                await caller.say("two", "m2", mode="streamed")
            assert [(await caller.say("two", key)).status_code for key in ("m1", "m2")] == [409] * 2
    assert sum(b'"Send' in each for each in calls) == 2


@pytest.mark.parametrize("url", ["localhost:9999", "http://me:secret@host", "http://host/?secret"])
def test_a_wrong_agent_url_is_refused_without_repeating_it(url):
    result = CliRunner().invoke(guard, ["--agent", url])
    assert (result.exit_code, "secret" in result.output) == (2, False)
    assert "'--agent': it must" in result.output


async def test_the_command_ends_a_quiet_stream_when_its_caller_leaves(guarded, tmp_path):
    ended = asyncio.Event()

    def watched(agent):
        async def app(scope, receive, send):
            await agent(scope, receive, send)
            ended.set()

        return app

    at, port = await guarded(proxy=True, wrap=watched), free_port()
    async with (
        command(at.agent_url, port, tmp_path),
        Caller(f"http://127.0.0.1:{port}") as caller,
    ):
        async with caller.stream(**request("wait", mode="streamed")) as stream:
            lines = stream.aiter_lines()
            while "echo: " not in await anext(lines):
                pass
            await lines.aclose()
        await asyncio.wait_for(ended.wait(), 10)  # sooner than the agent's first keep-alive
