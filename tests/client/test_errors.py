"""What an error proves, and that it has the agent's words."""

import socket

import httpx
import pytest

from receiver import AgentError
from receiver.client.errors import is_from_agent, is_temporary
from tests.client.support import error, result, send

LATER, REFUSED, UNSURE = (True, False), (False, False), (False, True)


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        *((httpx.Response(status), LATER) for status in (401, 403, 408, 429, 503)),
        (error(-31401), LATER),
        (error(-32000, status=429), LATER),
        *((httpx.Response(status), REFUSED) for status in (302, 400, 404, 409, 413, 422, 501)),
        *((error(code), REFUSED) for code in (-32700, -32600, -32601, -32602, -32008, -32009)),
        *((error(code), REFUSED) for code in range(-32005, -32000)),
        (error(-32602, status=500), REFUSED),
        (httpx.Response(413, content=b"x" * 200_000), REFUSED),
        *((httpx.Response(status), UNSURE) for status in (500, 502, 504)),
        *((error(code), UNSURE) for code in (-32603, -32006, -32000, 7)),
        (error(-32603, status=400), UNSURE),
        (httpx.Response(200, text="fine"), UNSURE),
        (httpx.Response(200, content=b" " * 2000), UNSURE),
        (result({"task": {"id": 5}}), UNSURE),
    ],
)
async def test_what_a_try_proves(server, response, outcome):
    server.always(response)
    async with server.client(max_body_bytes=1000) as client:
        with pytest.raises(AgentError) as failure:
            await send(client)

    assert (is_temporary(failure.value), failure.value.lost) == outcome
    assert failure.value.status == response.status_code
    assert is_from_agent(failure.value) == (response.status_code not in (408, 502, 503, 504))


async def test_a_send_that_never_left_is_not_lost(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        async with server.client(url, mock=False) as client:
            with pytest.raises(AgentError, match="cannot be reached") as failure:
                await send(client)
    assert (is_temporary(failure.value), is_from_agent(failure.value)) == (True, False)


def typed(status, kind, content):
    return httpx.Response(status, headers={"Content-Type": kind}, content=content)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (httpx.Response(400, json={"detail": "contextId is required"}), "HTTP 400.*contextId"),
        (httpx.Response(400, json={"errors": [{"msg": "No model"}]}), "No model"),
        (httpx.Response(400, json=["No model"]), "No model"),
        (httpx.Response(403, text="IP not on the list"), "HTTP 403.*IP not on the list"),
        (httpx.Response(429, json={"error": {"code": 429, "message": "Quota"}}), "HTTP 429.*Quota"),
        (httpx.Response(200, json={"error": {"code": -32601, "data": "Use v2"}}), "-32601.*Use v2"),
        (httpx.Response(200, json={"error": "No model", "status": 500}), "No model"),
        (httpx.Response(200, json={"detail": "No model"}), "No model"),
        (httpx.Response(200, text="Error: no model"), "said 'Error: no model'"),
        (httpx.Response(500, html="<style>p {}</style><p>No &amp; never</p>"), ": 'No & never'"),
        (typed(500, "text/plain; charset=latin-1", b"ferm\xe9"), "fermé"),
        (typed(500, "text/plain; charset=hex", b"No model"), "No model"),
        (typed(200, "text/event-stream", b"event: error\ndata: No model\n\n"), "No model"),
        (typed(400, "text/event-stream", b'data: {"detail": "No model"}\n\n'), "400.*No model"),
        (typed(503, "text/event-stream", b"No model"), "503.*No model"),
    ],
)
async def test_an_error_has_the_agents_own_words(server, response, words):
    server.always(response)
    async with server.client() as client:
        with pytest.raises(AgentError, match=words):
            await send(client)


CARD_NUMBER = "Refund the card 4111 1111 1111 1111"


@pytest.mark.parametrize(
    "response",
    [
        error(-32602, CARD_NUMBER),
        httpx.Response(422, json={"detail": [{"msg": "Field required", "input": {"n": "4111"}}]}),
        httpx.Response(200, text=f"Cannot do: {CARD_NUMBER}"),
        httpx.Response(200, text='{"result": {"text": "4111'),
    ],
)
async def test_an_error_does_not_repeat_a_payload(server, response):
    server.always(response)
    async with server.client() as client:
        with pytest.raises(AgentError) as failure:
            await send(client, CARD_NUMBER)
    assert "4111" not in str(failure.value)


@pytest.mark.parametrize(
    ("header", "seconds"), [("7", 7), ("0.5", 0.5), ("soon", None), ("9" * 400, 365 * 86400)]
)
async def test_retry_after_is_read(server, header, seconds):
    server.always(httpx.Response(429, headers={"Retry-After": header}))
    async with server.client() as client:
        with pytest.raises(AgentError) as failure:
            await send(client)
    assert failure.value.retry_after == seconds
