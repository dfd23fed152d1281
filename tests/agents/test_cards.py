"""Finding an agent from its URL, also where its card is wrong, broken or names other hosts."""

import httpx
import pytest

from receiver import AgentError
from tests.agents.scripted import URL, card, error, forever, result
from tests.support import snapshot

HOST = "http://127.0.0.1"
WELL_KNOWN = "/.well-known/agent-card.json"
OTHER = "http://127.0.0.2:9000"


@pytest.mark.parametrize(
    ("agent", "card_at", "named", "origins", "called"),
    [
        (HOST, HOST + WELL_KNOWN, f"{HOST}/rpc", (), f"{HOST}/rpc"),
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
    quick, agent, card_at, named, origins, called
):
    quick.serve_card(card(url=named), at=card_at)
    async with quick.open(url=agent, protocol=None, source={"agent_origins": origins}) as agents:
        await agents.send("go", key="k")

    assert str(quick.request.url) == called
    others = [each for each in quick.requests if each.url.host != "127.0.0.1"]
    assert len(others) == len(origins)


async def test_the_path_of_a_card_for_another_host_is_tried_on_the_agents_own(quick):
    async def answer(params):
        is_right = quick.request.url.path == "/rpc"
        return await quick.working(params) if is_right else httpx.Response(405)

    quick.answer = answer
    quick.serve_card(card(url=f"{OTHER}/rpc"), at=HOST + WELL_KNOWN)
    async with quick.open(url=HOST, protocol=None) as agents:
        await agents.send("go", key="1")
        await agents.send("go", key="2")

    assert [each.url.path for each in quick.requests] == [WELL_KNOWN, "/", "/", "/rpc", "/rpc"]
    assert {each.url.host for each in quick.requests} == {"127.0.0.1"}


async def test_agent_protocol_outranks_the_card(quick):
    quick.serve_card(card(version="1.0"))
    async with quick.open(protocol="0.3") as agents:
        await agents.send("go", key="k")

    assert quick.method == "message/send"
    assert quick.calls[0]["configuration"] == {"blocking": False, "acceptedOutputModes": []}


async def test_a_card_is_read_again_after_an_hour_and_after_a_change_of_settings(stand):
    stand.serve_card(card())
    for key, protocol, later, reads in [
        (1, None, 0, 1),
        (2, None, 0, 1),
        (3, None, 4000, 2),
        (4, "1.0", 4000, 3),
    ]:
        async with stand.open(protocol=protocol) as agents:
            stand.components.clock.advance(later)
            await agents.send("go", key=str(key))
        assert sum(each.method == "GET" for each in stand.requests) == reads


async def test_a_card_that_offers_only_grpc_says_so(quick):
    quick.serve_card(card(url="127.0.0.1:50051", binding="GRPC"))
    async with quick.open() as agents:
        with pytest.raises(AgentError, match=r"only 'GRPC'.*JSON-RPC and HTTP\+JSON"):
            await agents.send("go", key="k")
        [status] = await quick.components.ledger.following.agents()

    assert "GRPC" in status.last_error
    assert not quick.calls


async def endless():
    yield b"{"
    await forever()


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
async def test_a_broken_card_is_named_and_an_endpoint_works_without_it(quick, content, words):
    quick.pages[URL + WELL_KNOWN] = lambda _: httpx.Response(200, content=content())
    limits = {"max_body_bytes": 1000, "agent_timeout": 0.5 if content is endless else 30}
    async with quick.open(url=URL + WELL_KNOWN, **limits) as agents:
        with pytest.raises(AgentError, match=f"its card .*{words}") as failure:
            await agents.send("go", key="k")
        assert not failure.value.lost

    async with quick.open(**limits) as agents:
        assert (await agents.send("go", key="k")).task_id == "t1"
        quick.always(httpx.Response(404))
        with pytest.raises(AgentError, match=f"HTTP 404.*Its card .*{words}"):
            await agents.send("go", key="k2")


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (httpx.Response(400, json={"detail": "contextId is required"}), "HTTP 400.*contextId"),
        (httpx.Response(403, text="IP not on the list"), "HTTP 403.*IP not on the list"),
        (httpx.Response(429, json={"error": {"code": 429, "message": "Quota"}}), "HTTP 429.*Quota"),
        (
            httpx.Response(
                200, json={"error": {"code": -32601, "message": "No", "data": "Use v2"}}
            ),
            "-32601.*No: Use v2",
        ),
    ],
)
async def test_an_error_has_the_agents_own_words(quick, response, words):
    quick.always(response)
    async with quick.open(protocol=None) as agents:
        with pytest.raises(AgentError, match=words):
            await agents.send("go", key="k")


async def test_an_error_does_not_repeat_the_message(quick):
    text = "Refund the card 4111 1111 1111 1111"
    data = [{"loc": ["parts"], "msg": "Field required", "input": {"order": "secret order"}}]
    quick.always(
        httpx.Response(200, json={"error": {"code": -32602, "message": text, "data": data}})
    )
    async with quick.open() as agents:
        with pytest.raises(AgentError, match="Field required") as failure:
            await agents.send(text, key="k")

    assert "4111" not in str(failure.value)
    assert "secret order" not in str(failure.value)


@pytest.mark.parametrize(("updates", "is_sent"), [("auto", True), ("push", False)])
async def test_an_agent_without_push_gets_the_send_without_a_config(quick, updates, is_sent):
    async def answer(params):
        has_config = "taskPushNotificationConfig" in params["configuration"]
        return error(-32003, "no push") if has_config else result(snapshot("t", "working"))

    quick.answer = answer
    async with quick.open(source={"updates": updates}) as agents:
        if is_sent:
            assert (await agents.send("go", key="k")).task_id == "t"
        else:
            with pytest.raises(AgentError, match="no push"):
                await agents.send("go", key="k")
    assert len(quick.calls) == 1 + is_sent


async def test_a_task_id_stays_one_segment_of_a_rest_path(quick):
    quick.serve_card(card(binding="HTTP+JSON"))
    quick.always(httpx.Response(404))
    async with quick.open() as agents:
        for task_id in ("..", "a/b?c#d"):
            with pytest.raises(AgentError, match="HTTP 404"):
                await agents.track(task_id)

    paths = [each.url.raw_path for each in quick.requests if b"/tasks/" in each.url.raw_path]
    assert paths == [b"/a2a/tasks/%2E%2E", b"/a2a/tasks/a%2Fb%3Fc%23d"]


async def test_a_file_that_the_old_sdk_encodes_twice_is_decoded(quick):
    task = snapshot("t")["task"]
    task["artifacts"] = [{"artifactId": "a", "parts": [{"file": {"fileWithBytes": "QVA4PQ=="}}]}]
    quick.serve_card(card(binding="HTTP+JSON", version="0.3"))
    quick.pages[f"{URL}/v1/tasks/t"] = lambda _: httpx.Response(200, json=task)
    async with quick.open(protocol=None) as agents:
        await agents.track("t")
        assert (await quick.task("t")).artifacts[0].parts[0].raw == b"\x00\xff"


async def test_a_card_behind_a_credential_is_read_once_the_credential_is_right(quick):
    quick.pages[URL + WELL_KNOWN] = lambda _: httpx.Response(401)
    quick.always(httpx.Response(401))
    async with quick.open() as agents:
        with pytest.raises(AgentError, match="HTTP 401"):
            await agents.send("go", key="k")

    quick.serve_card(card(url=f"{HOST}/rpc"))
    quick.answer = quick.working
    async with quick.open() as agents:
        await agents.send("go", key="k")
    assert quick.request.url.path == "/rpc"


@pytest.mark.parametrize("agent", [URL, URL + WELL_KNOWN])
async def test_a_known_card_stays_in_use_while_it_cannot_be_read(quick, agent):
    quick.serve_card(card(url=f"{HOST}/rpc"))
    for key, later in (("first", 0), ("second", 4000)):
        async with quick.open(url=agent) as agents:
            quick.components.clock.advance(later)
            await agents.send("go", key=key)
        assert quick.request.url.path == "/rpc"
        quick.pages[URL + WELL_KNOWN] = lambda _: httpx.Response(503)


async def test_a_card_with_an_overlong_url_is_ignored(quick):
    quick.serve_card(card(url="a" * 65530))
    async with quick.open() as agents:
        [checkup] = await agents.check("default")

    assert (checkup.url, "length <= 2000" in checkup.notes[0]) == (URL, True)
