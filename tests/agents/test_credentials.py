"""Headers from files, OAuth, mutual TLS, proxies and traces."""

import asyncio
import json
import ssl
from base64 import b64encode
from contextlib import asynccontextmanager
from urllib.parse import parse_qs

import httpx
import pytest
import trustme

from receiver import AgentError, SetupError
from receiver.agents.push_config import push_config
from receiver.settings import Jwt, OAuth
from tests.agents.scripted import URL, card, error, result
from tests.support import snapshot, status, until

TOKEN_URL = "http://127.0.0.1:81/token"
OAUTH = {
    "agent_headers": {},
    "agent_oauth": OAuth(
        token_url=TOKEN_URL, client_id="shop", client_secret="client-s3cret", scopes=("a2a", "x")
    ),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_header_follows_its_file(quick, tmp_path, encoding):
    file = tmp_path / "token"
    async with quick.open(source={"agent_headers": {"X-Key": f"file:{file}"}}) as agents:
        with pytest.raises(AgentError, match=r"X-Key: the file .*token cannot be read"):
            await agents.send("go", key="k")
        for value in ("first-s3cret", "second-s3cret"):
            file.write_text(f"{value}\r\n", encoding)
            await agents.send("go", key=value)
            assert quick.request.headers["X-Key"] == value

        quick.always(error(-32000, "second-s3cret is revoked"))
        with pytest.raises(AgentError, match=r"\*\*\* is revoked"):
            await agents.send("go", key="k")
        file.write_text("s3cret\nX-Other: 1")
        with pytest.raises(AgentError, match="one line") as failure:
            await agents.send("go", key="k")
        assert "s3cret" not in str(failure.value)


def issue_tokens(quick):
    asked = []

    def issue(request):
        asked.append(request)
        return httpx.Response(
            200, json={"access_token": f"token-{len(asked)}", "expires_in": "600"}
        )

    quick.pages[TOKEN_URL] = issue
    return asked


async def test_an_oauth_token_is_shared_and_renewed_before_it_expires(quick):
    asked = issue_tokens(quick)
    async with quick.open(source=OAUTH) as agents:
        await asyncio.gather(*(agents.send("go", key=str(number)) for number in range(5)))
        assert quick.request.headers["Authorization"] == "Bearer token-1"
        quick.components.clock.advance(550)
        await agents.send("go", key="later")
        assert quick.request.headers["Authorization"] == "Bearer token-2"

    assert asked[0].headers["Authorization"] == f"Basic {b64encode(b'shop:client-s3cret').decode()}"
    form = parse_qs(asked[0].content.decode())
    assert form == {"grant_type": ["client_credentials"], "scope": ["a2a x"]}


async def test_an_oauth_token_is_renewed_once_after_a_401(quick):
    async def answer(params):
        is_revoked = quick.request.headers["Authorization"] == "Bearer token-1"
        return httpx.Response(401) if is_revoked else await quick.working(params)

    asked, quick.answer = issue_tokens(quick), answer
    async with quick.open(source=OAUTH) as agents:
        await agents.send("go", key="k")
        quick.always(httpx.Response(401, text="token-3 is not welcome"))
        with pytest.raises(AgentError, match=r"HTTP 401: '\*\*\* is not welcome'.*agent_oauth"):
            await agents.send("go", key="k2")

    assert (len(asked), len(quick.calls)) == (3, 4)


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
async def test_a_token_endpoint_that_fails_is_named(quick, response, words):
    quick.pages[TOKEN_URL] = lambda _: response
    async with quick.open(source=OAUTH, max_body_bytes=1000) as agents:
        with pytest.raises(AgentError, match=f"token endpoint.*{words}") as failure:
            await agents.send("go", key="k")

    assert not failure.value.lost
    assert not quick.calls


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


async def test_mutual_tls(quick, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("shop.example")
    files = {name: str(tmp_path / name) for name in ("agent_ca", "agent_cert", "agent_key")}
    authority.cert_pem.write_to_path(files["agent_ca"])
    client.cert_chain_pems[0].write_to_path(files["agent_cert"])
    client.private_key_pem.write_to_path(files["agent_key"])

    async def send(**source):
        async with quick.open(url=f"https://127.0.0.1:{port}", mock=False, source=source) as agents:
            return await agents.send("go", key="k")

    async with listening(answer_one_request, ssl=context) as port:
        with pytest.raises(AgentError, match="CERTIFICATE_VERIFY_FAILED"):
            await send()
        with pytest.raises(AgentError, match="broke off"):
            await send(agent_ca=files["agent_ca"])
        with pytest.raises(SetupError, match="cannot load agent_cert and agent_key"):
            await send(**files | {"agent_key": files["agent_ca"]})
        assert (await send(**files)).task_id == "t"


async def test_a_socks_proxy_is_used(quick, monkeypatch):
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
        async with quick.open(url=url, mock=False) as agents:
            assert (await agents.send("go", key="k")).task_id == "t"

        monkeypatch.setenv("ALL_PROXY", f"socks4://127.0.0.1:{port}")
        async with quick.open(url=url, mock=False) as agents:
            with pytest.raises(SetupError, match="ALL_PROXY"):
                await agents.send("go", key="k2")


async def test_credentials_in_the_url_are_sent_and_not_stored(quick):
    url = "http://shop:url-s3cret@127.0.0.1/a2a?code=query-s3cret"
    async with quick.open(url=url, source={"agent_headers": {}}) as agents:
        await agents.send("go", key="k")
        stored = await quick.components.ledger.following.records.profile("default")

    assert (
        quick.request.headers["Authorization"] == f"Basic {b64encode(b'shop:url-s3cret').decode()}"
    )
    assert quick.request.url.params["code"] == "query-s3cret"
    assert json.loads(stored)["routes"]
    assert "s3cret" not in stored


@pytest.mark.parametrize(
    ("protocol", "source", "scheme"),
    [
        ("1.0", {}, {"scheme": "Bearer"}),
        ("0.3", {}, {"schemes": ["Bearer"]}),
        (None, {}, None),
        ("1.0", {"jwt": Jwt(jwks_url="http://127.0.0.1/keys")}, None),
    ],
)
async def test_a_push_config_has_authentication_on_request(quick, protocol, source, scheme):
    async with quick.open(source=source):
        settings, ledger = quick.components.settings, quick.components.ledger
        config = await push_config(
            settings, ledger, source="default", one_task=True, ref=None, protocol=protocol
        )

    assert config.get("authentication") == (scheme and scheme | {"credentials": config["token"]})


async def test_a_key_in_the_url_is_not_stored_when_the_card_repeats_it(quick):
    url = f"{URL}?key=t0psecret"
    quick.serve_card(card(url=f"{url}&team=a"))
    async with quick.open(url=url) as agents:
        await agents.send("go", key="k")
        assert dict(quick.request.url.params) == {"key": "t0psecret", "team": "a"}

        stored = await quick.components.ledger.following.records.profile("default")
        assert "t0psecret" not in f"{stored} {await agents.check('default')}"


async def test_a_refusing_token_endpoint_pauses_the_polling_of_its_source(quick):
    asked_at = []

    def refuse(request):
        asked_at.append(quick.components.clock.now())
        return httpx.Response(403)

    async with quick.open(source=OAUTH, reconcile_concurrency=1) as agents:
        quick.pages[TOKEN_URL] = refuse
        for task_id in "ab":
            await quick.push(status(task_id, "working", at=1))
        async with agents.following():
            await until(lambda: len(asked_at) > 1)

    assert asked_at[1] - asked_at[0] > 0.9
