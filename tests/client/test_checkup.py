"""What `receiver agents` finds."""

import httpx
import pytest

from receiver.agents.checkup import check
from receiver.settings import Settings, Source
from tests.client.support import URL, card, error


async def checked(server, url=URL, **source):
    settings = Settings(sources={"default": Source(agent=url, **source)})
    async with server.client(url, source=source) as client:
        return await check(client, settings, "default")


async def test_an_agent_that_answers_1_0_with_a_bare_400_is_reached_in_0_3(server):
    server.answer = lambda call: error(-32001) if "/" in call.name else httpx.Response(400)
    found = await checked(server)
    assert (found.error, found.version) == (None, "0.3")
    assert [each.name for each in server.posts] == ["GetTask", "tasks/get"]


@pytest.mark.parametrize(
    ("served", "response", "is_reachable"),
    [
        (card(), error(-32601), True),
        (card(binding="HTTP+JSON"), httpx.Response(404), True),
        (card(), httpx.Response(404), False),
        (card(), error(-31401), False),
        (None, error(-32601), False),
        (None, httpx.Response(404), False),
    ],
)
async def test_an_agent_that_does_not_answer_a_get(server, served, response, is_reachable):
    if served:
        server.serve_card(served)
    server.always(response)
    assert (await checked(server)).reachable == is_reachable


async def test_a_required_extension_must_be_asked_for(server):
    extensions = [{"uri": "urn:pay", "required": True}, {"uri": "urn:optional"}]
    server.serve_card(card(capabilities={"extensions": extensions}))
    server.always(error(-32001))

    found = await checked(server)
    assert not found.reachable
    assert found.error == "Its card requires the extension 'urn:pay'. Add that to agent_extensions"
    assert (await checked(server, agent_extensions=("urn:pay",))).reachable
    assert (await checked(server, agent_headers={"A2A-Extensions": "a, urn:pay"})).reachable


KEY = {"agent_headers": {"x-key": "abc"}}
BEARER = {"agent_headers": {"Authorization": "Bearer abc"}}


@pytest.mark.parametrize(
    ("scheme", "words", "wrong", "right"),
    [
        ({"type": "apiKey", "in": "header", "name": "X-Key"}, "'X-Key'", BEARER, KEY),
        ({"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}}, "'X-Key'", {}, KEY),
        ({"type": "apiKey", "in": "query", "name": "k"}, "query", KEY, {"url": f"{URL}?k=abc"}),
        ({"httpAuthSecurityScheme": {"scheme": "bearer"}}, "Authorization", KEY, BEARER),
        ({"type": "oauth2"}, "Bearer", {"url": "http://a:b@127.0.0.1/a2a"}, BEARER),
    ],
)
@pytest.mark.parametrize(
    "required",
    [
        {"security": [{"certificate": []}, {"main": []}]},
        {"securityRequirements": [{"schemes": {"certificate": {}}}, {"schemes": {"main": {}}}]},
    ],
)
async def test_one_of_the_security_requirements_must_be_met(
    server, required, scheme, words, wrong, right
):
    schemes = {"main": scheme, "certificate": {"type": "mutualTLS"}}
    server.serve_card(card(securitySchemes=schemes, **required))
    server.always(error(-32001))

    found = await checked(server, **wrong)
    assert "agent_cert), or the security scheme 'main'" in found.error
    assert words in found.error
    assert (await checked(server, **right)).error is None
