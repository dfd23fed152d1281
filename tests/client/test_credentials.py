"""Headers from files, OAuth, mutual TLS and proxies."""

import asyncio
import json
import ssl
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager
from urllib.parse import parse_qs

import httpx
import jwt
import pytest
import trustme

from receiver import AgentError, SetupError
from receiver.settings import OAuth
from tests.client.support import (
    URL,
    card,
    error,
    result,
    send,
    working,
)
from tests.support import snapshot

TOKEN_URL = "http://127.0.0.1:81/token"
OAUTH = {
    "agent_oauth": OAuth(
        token_url=TOKEN_URL, client_id="shop", client_secret="client-s3cret", scopes=("a2a", "x")
    ),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_header_follows_its_file(server, tmp_path, encoding):
    file = tmp_path / "token"
    async with server.client(source={"agent_headers": {"X-Key": f"file:{file}"}}) as client:
        with pytest.raises(AgentError, match=r"X-Key: the file .*token cannot be read"):
            await send(client)
        for value in ("first-s3cret", "second-s3cret"):
            file.write_text(f"{value}\r\n", encoding)
            await send(client)
            assert server.last.headers["X-Key"] == value

        server.always(error(-32000, "second-s3cret is revoked"))
        with pytest.raises(AgentError, match=r"\*\*\* is revoked"):
            await send(client)
        file.write_text("s3cret\nX-Other: 1")
        with pytest.raises(AgentError, match="one line") as failure:
            await send(client)
        assert "s3cret" not in str(failure.value)


def issue_tokens(server):
    asked = []

    def issue(request):
        asked.append(request)
        return httpx.Response(
            200, json={"access_token": f"token-{len(asked)}", "expires_in": "600"}
        )

    server.pages[TOKEN_URL] = issue
    return asked


async def test_an_oauth_token_is_shared_and_renewed_before_it_expires(server):
    asked = issue_tokens(server)
    async with server.client(source=OAUTH) as client:
        await asyncio.gather(*(send(client) for _ in range(5)))
        assert server.last.headers["Authorization"] == "Bearer token-1"
        server.clock.advance(550)
        await send(client)
        assert server.last.headers["Authorization"] == "Bearer token-2"

    assert asked[0].headers["Authorization"] == f"Basic {b64encode(b'shop:client-s3cret').decode()}"
    form = parse_qs(asked[0].content.decode())
    assert form == {"grant_type": ["client_credentials"], "scope": ["a2a x"]}


@pytest.mark.parametrize("refusal", [httpx.Response(401), error(-31401)])
async def test_an_oauth_token_is_renewed_once_after_it_is_refused(server, refusal):
    def answer(call):
        is_revoked = server.last.headers["Authorization"] == "Bearer token-1"
        return refusal if is_revoked else working(call)

    asked, server.answer = issue_tokens(server), answer
    async with server.client(source=OAUTH) as client:
        await send(client)
        server.always(httpx.Response(401, text="token-3 is not welcome"))
        with pytest.raises(AgentError, match=r"HTTP 401: '\*\*\* is not welcome'.*agent_oauth"):
            await send(client)

    assert (len(asked), len(server.posts) - len(asked)) == (3, 4)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (
            httpx.Response(
                401, json={"error": "invalid_client", "error_description": "client-s3cret"}
            ),
            r"HTTP 401: 'invalid_client: \*\*\*'",
        ),
        (httpx.Response(200, text="<html>"), "no usable access_token"),
        (httpx.Response(200, json={"access_token": "a\r\nb"}), "no usable access_token"),
        (httpx.Response(200, content=b" " * 2000), "max_body_bytes"),
    ],
)
async def test_a_token_endpoint_that_fails_is_named(server, response, words):
    server.pages[TOKEN_URL] = lambda _: response
    async with server.client(source=OAUTH, max_body_bytes=1000) as client:
        with pytest.raises(AgentError, match=f"token endpoint.*{words}") as failure:
            await send(client)

    assert not failure.value.lost
    assert not any(each.name for each in server.requests)


async def answer_one_request(reader, writer):
    """An agent without a card, which completes whatever it is sent."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if head.startswith(b"post"):
        await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
    status, body = (
        (b"200 OK", result(snapshot("t")).content) if head.startswith(b"post") else (b"404 No", b"")
    )
    writer.write(
        b"HTTP/1.1 %s\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s"
        % (status, len(body), body)
    )
    writer.close()
    await writer.wait_closed()


@asynccontextmanager
async def listening(handle, **options):
    async with await asyncio.start_server(handle, "127.0.0.1", 0, **options) as server:
        yield server.sockets[0].getsockname()[1]


async def test_mutual_tls(server, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("shop.example")
    files = {name: str(tmp_path / name) for name in ("agent_ca", "agent_cert", "agent_key")}
    authority.cert_pem.write_to_path(files["agent_ca"])
    client.cert_chain_pems[0].write_to_path(files["agent_cert"])
    client.private_key_pem.write_to_path(files["agent_key"])

    async def send_with(**source):
        async with server.client(f"https://127.0.0.1:{port}", mock=False, source=source) as client:
            return await send(client)

    async with listening(answer_one_request, ssl=context) as port:
        with pytest.raises(AgentError, match="CERTIFICATE_VERIFY_FAILED"):
            await send_with()
        with pytest.raises(AgentError, match="broke off"):
            await send_with(agent_ca=files["agent_ca"])
        with pytest.raises(SetupError, match="cannot load agent_cert and agent_key"):
            await send_with(**files | {"agent_key": files["agent_ca"]})
        assert (await send_with(**files)).task_id == "t"


async def test_a_socks_proxy_is_used(server, monkeypatch):
    async def proxy(reader, writer):
        await reader.readexactly(3)  # the greeting
        writer.write(b"\x05\x00")
        await reader.readexactly(10)  # the address, which it only pretends to connect to
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        await answer_one_request(reader, writer)

    for name in ("NO_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    async with listening(proxy) as port:
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
        async with server.client(url, mock=False) as client:
            assert (await send(client)).task_id == "t"

        monkeypatch.setenv("ALL_PROXY", f"socks4://127.0.0.1:{port}")
        with pytest.raises(SetupError, match="ALL_PROXY"):
            server.client(url, mock=False)


async def test_credentials_in_the_url_are_sent_and_not_stored(server):
    url = "http://shop:url-s3cret@127.0.0.1/a2a?code=query-s3cret"
    async with server.client(url) as client:
        await send(client)
        stored = server.stored

    assert server.last.headers["Authorization"] == f"Basic {b64encode(b'shop:url-s3cret').decode()}"
    assert server.last.url.params["code"] == "query-s3cret"
    assert json.loads(stored)["routes"]
    assert "s3cret" not in stored


async def test_a_key_in_the_url_is_not_stored_when_the_card_repeats_it(server):
    url = f"{URL}?key=t0psecret"
    server.serve_card(card(f"{url}&team=a"))
    async with server.client(url) as client:
        await send(client)
        assert dict(server.last.url.params) == {"key": "t0psecret", "team": "a"}

        stored = server.stored
        assert "t0psecret" not in stored


async def test_a_token_is_asked_for_with_its_audience_in_a_way_that_the_server_takes(server):
    def issue(request):
        is_in_form = b"client_secret" in request.content
        return httpx.Response(200 if is_in_form else 401, json={"access_token": "abc"})

    server.pages[TOKEN_URL] = issue
    oauth = OAuth(
        token_url=TOKEN_URL, client_id="shop", client_secret="a+b", audience="x", resource="urn:y"
    )
    async with server.client(source={"agent_oauth": oauth}) as client:
        assert await client.headers(None) == {"authorization": "Bearer abc"}

    pairs = [b64decode(each.headers.get("Authorization", "")[6:]) for each in server.requests]
    assert pairs == [b"shop:a+b", b"shop:a%2Bb", b""]
    form = parse_qs(server.last.content.decode())
    assert (form["audience"], form["resource"], form["client_secret"]) == (
        ["x"],
        ["urn:y"],
        ["a+b"],
    )


async def test_a_cookie_is_not_sent_back(server):
    server.always(httpx.Response(503, headers={"Set-Cookie": "session=abc"}))
    async with server.client() as client:
        for account in ("one", "another"):
            with pytest.raises(AgentError, match="503"):
                await send(client, account=account)
    assert "cookie" not in server.last.headers


def bearer(**claims):
    return {"Authorization": f"Bearer {jwt.encode(claims, 'k' * 32)}"}


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (bearer(iss="a", sub="b", exp=1), bearer(iss="a", sub="b", exp=2), True),
        (bearer(iss="a", sub="b"), bearer(iss="a", sub="c"), False),
        (bearer(iss="a", exp=1), bearer(iss="a", exp=2), False),
        (bearer(sub="b") | {"X-Api-Key": "1"}, bearer(sub="b") | {"X-Api-Key": "2"}, False),
        ({"Authorization": "Bearer a.b.c"}, {"Authorization": "Bearer a.d.c"}, False),
        ({"X-Api-Key": "1", "X-Trace": "1"}, {"x-api-key": "1", "Idempotency-Key": "2"}, True),
    ],
)
async def test_an_identity_changes_with_the_credentials_but_not_with_a_renewed_jwt(
    server, one, other, is_same
):
    identities = set()
    for headers in (one, other):
        async with server.client(source={"agent_headers": headers}) as client:
            identities.add(await client.identity(None))
    assert (len(identities) == 1) == is_same
