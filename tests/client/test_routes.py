"""Which route a call takes, when it goes on to the next, and what is remembered."""

import httpx
import pytest
from hypothesis import given, settings, strategies

from receiver import AgentError, InvalidPayload
from receiver.client.card import describes, read_card
from receiver.client.errors import CannotFetch
from receiver.client.routes import routes_from_card
from receiver.settings import Source
from tests.client.support import HOST, OTHER, URL, WELL_KNOWN, card, error, get, send, working
from tests.support import snapshot


def only_at(url):
    return lambda call: working(call) if str(call.url) == url else httpx.Response(404)


def redirect(status, location):
    return lambda _: httpx.Response(status, headers={"Location": location})


@pytest.mark.parametrize(
    ("named", "endpoint"),
    [
        (f"{OTHER}/rpc", f"{URL}/rpc"),
        (f"{HOST}/rpc", f"{URL}/rpc"),
        (f"{OTHER}/inner/rpc", f"{URL}/rpc"),
        (f"{OTHER}/a2a/rpc", f"{URL}/rpc"),
        (f"{OTHER}/rpc", f"{HOST}/rpc"),
        (f"{HOST}/wrong", URL),
        (URL, f"{URL}/"),
        (f"{URL}/rpc/", f"{URL}/rpc"),
        (URL + WELL_KNOWN, URL),
    ],
)
@pytest.mark.parametrize("agent", [URL, URL + WELL_KNOWN])
async def test_an_endpoint_that_the_card_misnames_is_found_once(server, agent, named, endpoint):
    server.serve_card(card(named))
    server.answer = only_at(endpoint)
    async with server.client(agent) as client:
        await send(client)
    assert {each.url.host for each in server.requests} == {"127.0.0.1"}

    server.requests.clear()
    async with server.client(agent) as client:
        await send(client)
        await get(client)
    assert [str(each.url) for each in server.requests] == [endpoint] * 2


async def test_the_agent_at_the_root_does_not_get_its_neighbours_work(server):
    server.serve_card(card(f"{OTHER}/"))
    server.answer = only_at(f"{HOST}/")
    async with server.client() as client:
        with pytest.raises(AgentError, match="HTTP 404"):
            await send(client)


@pytest.mark.parametrize("parts", ["content", "parts"], ids=["0.3", "1.0"])
@pytest.mark.parametrize(
    ("agent", "served"),
    [
        (URL, None),
        (f"{URL}/v1", None),
        (URL, card()),
        (URL, card(f"{URL}/v1", "HTTP+JSON", "0.3")),
        (URL, card(f"{URL}/v1/message:send", "HTTP+JSON", "0.3")),
        (URL, card(f"{URL}/v1/message:send", "HTTP+JSON")),
    ],
)
async def test_http_json_is_found_without_a_card_and_despite_one(server, agent, served, parts):
    def take(call):
        return httpx.Response(200 if parts in call.params["message"] else 400, json=snapshot("t"))

    if served:
        server.serve_card(served)
    server.always(httpx.Response(405))
    server.pages[f"{URL}/v1/message:send"] = take
    async with server.client(agent) as client:
        assert (await send(client)).task_id == "t"
        assert (client.known.route.binding, client.known.lists) == ("HTTP+JSON", parts == "parts")


PIECES = [
    "http:",
    "x:",
    "/",
    "//",
    "..",
    "@",
    "?",
    "#",
    "[",
    "%",
    "é",
    ":9",
    "127.0.0.1",
    "127.0.0.2",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(strategies.lists(strategies.sampled_from([*PIECES, WELL_KNOWN]), max_size=6))
def test_no_url_in_a_card_leads_to_another_origin(pieces):
    try:
        found = read_card(card("".join(pieces)))
    except InvalidPayload:
        return
    found_at = httpx.URL(URL + WELL_KNOWN)
    assert describes(found, found_at, httpx.URL(URL))
    for route in routes_from_card(found, found_at, Source(agent=URL)):
        assert route.url.startswith(f"{HOST}/") or route.url == HOST


@pytest.mark.parametrize("refusal", [httpx.Response(400), error(-32602), error(-32600)])
async def test_a_refused_message_gets_one_try_in_the_other_version(server, refusal):
    server.always(refusal)
    async with server.client() as client:
        with pytest.raises(AgentError):
            await send(client)
        assert [each.name for each in server.posts] == ["SendMessage", "message/send"]

        server.answer = lambda call: working(call) if "/" in call.name else refusal
        await send(client)
        server.requests.clear()
        server.always(refusal)
        with pytest.raises(AgentError):
            await send(client)
        assert [each.name for each in server.requests] == ["message/send"]


async def test_a_message_that_the_other_version_cannot_carry_keeps_its_refusal(server):
    server.always(error(-32602, "too long"))
    async with server.client() as client:
        with pytest.raises(AgentError, match="too long"):
            await send(client, [{"data": [1]}])


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (error(-32603), None),
        (error(-32603, status=400), None),
        (httpx.Response(500), None),
        (httpx.Response(409), None),
        (httpx.Response(303, headers={"Location": "/done"}), None),
        (error(-32601, status=429), None),
        (error(-32602), {"taskId": "t"}),
    ],
)
async def test_a_message_that_may_have_been_taken_goes_no_further(server, refusal, message):
    server.always(refusal)
    async with server.client() as client:
        with pytest.raises(AgentError):
            await send(client, message=message)
    assert len(server.posts) == 1


@pytest.mark.parametrize("refusal", [error(-32004), error(-32601), error(400, "Stream it", 400)])
async def test_an_agent_that_takes_only_streaming_sends_gets_them(server, refusal):
    server.answer = lambda call: working(call) if "Streaming" in call.name else refusal
    async with server.client() as client:
        await send(client)
        assert client.known.route.streams_sends


async def test_an_agent_that_has_moved_is_found_by_its_new_card(server):
    async with server.client() as client:
        for url in (f"{HOST}/old", f"{HOST}/new"):
            server.serve_card(card(url))
            server.answer = only_at(url)
            await send(client)
    assert [each.url.path for each in server.posts] == ["/old", "/old", "/new"]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_card_is_fetched_through_any_redirect(server, status):
    server.pages[URL + WELL_KNOWN] = redirect(status, f"/new{WELL_KNOWN}?key=s3cret")
    server.serve_card(card(f"{OTHER}/"), at=f"{HOST}/new{WELL_KNOWN}")
    server.answer = only_at(f"{HOST}/new")
    async with server.client() as client:
        await send(client)
    assert "s3cret" not in server.stored


@pytest.mark.parametrize("status", [307, 308])
async def test_a_send_follows_a_redirect_within_the_allowed_origins(server, status):
    server.pages[URL] = redirect(status, f"{OTHER}/rpc")
    source = {"agent_origins": (OTHER,), "agent_headers": {"Authorization": "Bearer abc"}}
    async with server.client(source=source) as client:
        await send(client)
    assert (server.last.url, server.last.name) == (f"{OTHER}/rpc", "SendMessage")
    assert server.last.headers["Authorization"] == "Bearer abc"


@pytest.mark.parametrize(
    ("status", "location", "words"),
    [
        (307, f"{OTHER}/rpc?key=s3cret", f"'{OTHER}/rpc'.*agent_origins"),
        (302, "/a2a/", f"'{URL}/'.*only 307 and 308"),
        (308, "/a2a", "5 redirects"),
    ],
)
async def test_any_other_redirect_is_named(server, status, location, words):
    server.pages[URL] = redirect(status, location)
    server.answer = working if status == 302 else lambda _: httpx.Response(404)
    async with server.client() as client:
        with pytest.raises(AgentError, match=f"HTTP {status}, a redirect to .*{words}") as failure:
            await send(client)
    assert not failure.value.lost
    assert {each.url.host for each in server.requests} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "refusal", [*map(error, (-32601, -32600, -32004)), *map(httpx.Response, (400, 403, 404, 405))]
)
async def test_a_gateway_that_forwards_only_sends_is_remembered_until_a_get_works(server, refusal):
    server.answer = lambda call: working(call) if call.name == "SendMessage" else refusal
    server.serve_card(card())
    async with server.client() as client:
        await send(client)
        with pytest.raises(AgentError if refusal.status_code == 403 else CannotFetch):
            await get(client)
        assert not (await client.profile(fresh=True)).fetches

        server.answer = working
        await get(client)
        assert client.known.fetches


@pytest.mark.parametrize("before", [[], [send], [send, get]])
async def test_a_proxy_without_its_agent_rules_nothing_out(server, before):
    def start():
        server.serve_card(card(f"{URL}/rpc"))
        server.answer = only_at(f"{URL}/rpc")

    async with server.client() as client:
        start()
        for call in before:
            await call(client)
        server.pages.clear()
        server.always(httpx.Response(404, text="404 page not found"))
        for call in (get, lambda client: client.list_tasks(with_artifacts=False)):
            with pytest.raises(AgentError, match="HTTP 404") as failure:
                await call(client)
            assert not isinstance(failure.value, CannotFetch)
        assert (client.known.fetches, client.known.lists) == (True, True)

        start()
        server.clock.advance(31)
        await get(client)


async def test_a_version_that_has_refused_a_send_too_is_not_remembered(server):
    server.serve_card(card())
    server.answer = lambda call: (
        httpx.Response(400) if call.name == "SendMessage" else error(-32001)
    )
    async with server.client() as client:
        with pytest.raises(AgentError):
            await send(client)

        assert (len(server.posts), client.known.route.version) == (2, "1.0")
