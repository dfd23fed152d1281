"""Finding an agent from its URL, also where its card is wrong, broken or names other hosts."""

import asyncio
import json

import httpx
import pytest

from receiver import AgentError
from receiver.client.model import IDEMPOTENT_SEND
from receiver.protocol.digest import digest
from tests.client.support import (
    HOST,
    OTHER,
    URL,
    WELL_KNOWN,
    card,
    send,
    working,
)


@pytest.mark.parametrize(
    ("agent", "card_at", "named", "origins", "called"),
    [
        (HOST, HOST + WELL_KNOWN, f"{HOST}/rpc", (), f"{HOST}/rpc"),
        (URL, f"{URL}/v1/card", f"{HOST}/rpc", (), f"{HOST}/rpc"),
        (URL, f"{URL}/extendedAgentCard", f"{HOST}/rpc", (), f"{HOST}/rpc"),
        (f"{URL}/v1/card", f"{URL}/v1/card", f"{OTHER}/", (), URL),
        (HOST, f"{HOST}/.well-known/agent.json", f"{HOST}/rpc", (), f"{HOST}/rpc"),
        (f"{HOST}/bot/", f"{HOST}/bot{WELL_KNOWN}", "/bot/rpc", (), f"{HOST}/bot/rpc"),
        (f"{HOST}/cards/bot.json", f"{HOST}/cards/bot.json", URL, (), URL),
        (f"{HOST}/card", f"{HOST}/card", URL, (), URL),
        (URL, HOST + WELL_KNOWN, f"{HOST}/neighbour", (), URL),
        (URL, URL + WELL_KNOWN, f"{OTHER}/rpc", (), URL),
        (URL, URL + WELL_KNOWN, "https://127.0.0.1/a2a", (), URL),
        (URL, URL + WELL_KNOWN, "http://127.0.0.1@127.0.0.2/a2a", (), URL),
        (URL + WELL_KNOWN, URL + WELL_KNOWN, f"{OTHER}/rpc", (), URL),
        (URL, URL + WELL_KNOWN, f"{OTHER}/rpc", (OTHER,), f"{OTHER}/rpc"),
        (f"{HOST}?code=abc", HOST + WELL_KNOWN, f"{HOST}/rpc", (), f"{HOST}/rpc?code=abc"),
    ],
)
async def test_the_card_says_what_to_call_within_the_named_origins(
    server, agent, card_at, named, origins, called
):
    server.serve_card(card(named), at=card_at)
    async with server.client(agent, source={"agent_origins": origins}) as client:
        await send(client)

    assert str(server.last.url) == called
    others = [each for each in server.requests if each.url.host != "127.0.0.1"]
    assert len(others) == len(origins)


async def test_agent_protocol_outranks_the_card(server):
    server.serve_card(card(version="1.0"))
    async with server.client(source={"agent_protocol": "0.3"}) as client:
        await send(client)

    assert server.last.name == "message/send"
    assert server.last.params["configuration"] == {"blocking": False, "acceptedOutputModes": []}


async def test_a_card_that_offers_only_grpc_says_so(server):
    server.serve_card(card("127.0.0.1:50051", binding="GRPC"))
    async with server.client() as client:
        with pytest.raises(AgentError, match=r"only 'GRPC'.*JSON-RPC and HTTP\+JSON"):
            await send(client)

    assert not server.posts


async def endless():
    yield b"{"
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"<html>", "not JSON"),
        (lambda: b"[]", "Expected `object`"),
        (lambda: b'{"name": "x"}', "neither supportedInterfaces nor url"),
        (lambda: b'{"supportedInterfaces": [{"url": 7}]}', r"supportedInterfaces\[0\].url"),
        (lambda: b'{"url": "http://x:port"}', "not valid"),
        (lambda: b" " * 2000, "max_body_bytes"),
        (endless, "agent_timeout"),
    ],
)
async def test_a_broken_card_is_named_and_an_endpoint_works_without_it(server, content, words):
    server.pages[URL + WELL_KNOWN] = lambda _: httpx.Response(200, content=content())
    limits = {"max_body_bytes": 1000, "agent_timeout": 0.1 if content is endless else 30}
    async with server.client(URL + WELL_KNOWN, **limits) as client:
        with pytest.raises(AgentError, match=f"its card .*{words}") as failure:
            await send(client)
        assert not failure.value.lost

    async with server.client(**limits) as client:
        assert (await send(client)).task_id == "t"
        server.always(httpx.Response(404))
        with pytest.raises(AgentError, match=f"HTTP 404.*Its card .*{words}"):
            await send(client)


async def test_a_card_behind_a_credential_is_read_once_the_credential_is_right(server):
    server.pages[URL + WELL_KNOWN] = lambda _: httpx.Response(401)
    server.always(httpx.Response(401))
    async with server.client() as client:
        with pytest.raises(AgentError, match="HTTP 401"):
            await send(client)

    server.serve_card(card(f"{HOST}/rpc"))
    server.answer = working
    async with server.client() as client:
        await send(client)
    assert server.last.url.path == "/rpc"


async def test_the_card_is_asked_for_in_each_version(server):
    def serve(request):
        is_known = request.headers["A2A-Version"] == "0.3"
        return httpx.Response(200 if is_known else 400, json=card(f"{HOST}/rpc"))

    server.pages[URL + WELL_KNOWN] = serve
    async with server.client() as client:
        assert (await client.profile()).route.url == f"{HOST}/rpc"
    assert [each.headers["A2A-Version"] for each in server.requests] == ["1.0", "0.3"]


async def test_a_card_beside_the_endpoint_is_found_behind_a_prefix(server):
    server.serve_card(card(f"{OTHER}/rpc", name="shop"), at=URL + WELL_KNOWN)
    async with server.client(f"{URL}/rpc") as client:
        profile = await client.profile()
    assert (profile.name, profile.route.url) == ("shop", f"{URL}/rpc")


async def test_a_card_is_read_again_after_an_hour_and_after_a_change_of_settings(server):
    server.serve_card(card())
    for protocol, later, reads in [(None, 0, 1), (None, 0, 1), (None, 4000, 2), ("1.0", 0, 3)]:
        server.clock.advance(later)
        async with server.client(source={"agent_protocol": protocol}) as client:
            await asyncio.gather(send(client), send(client))
        assert len(server.requests) - len(server.posts) == reads


@pytest.mark.parametrize("stored", ["{", "[]", "0.2"])
async def test_a_stored_profile_of_another_format_is_found_anew(server, stored):
    route = {"url": f"{HOST}/old", "binding": "JSONRPC", "version": "1.0"}
    old = {"routes": [route], "basis": digest(URL, None, ()), "found_at": server.clock.now()}
    server.stored = json.dumps(old) if stored == "0.2" else stored
    async with server.client() as client:
        assert (await client.profile()).route.url == URL


@pytest.mark.parametrize("agent", [URL, URL + WELL_KNOWN])
async def test_a_known_card_stays_in_use_while_it_cannot_be_read(server, agent):
    server.serve_card(card(f"{HOST}/rpc"))
    for later in (0, 4000):
        server.clock.advance(later)
        async with server.client(agent) as client:
            await send(client)
        assert server.last.url.path == "/rpc"
        server.pages[URL + WELL_KNOWN] = lambda _: httpx.Response(503)


async def test_a_card_with_an_overlong_url_is_ignored(server):
    server.serve_card(card("a" * 65530))
    async with server.client() as client:
        profile = await client.profile()
    assert (profile.route.url, "length <= 2000" in profile.card_problem) == (URL, True)


@pytest.mark.parametrize(
    ("params", "seconds"),
    [({"keep": 60}, 60), ({"keep": "long"}, None), ({"keep": -1}, None), (7, None)],
)
async def test_the_card_says_how_long_repeats_are_recognised(server, params, seconds):
    extensions = [3, {"uri": IDEMPOTENT_SEND, "params": params}]
    server.serve_card(card(capabilities={"extensions": extensions}, security="nonsense"))
    async with server.client() as client:
        profile = await client.profile()
    assert (profile.card_problem, profile.keeps_keys_for) == (None, seconds)
