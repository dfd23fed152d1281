"""JWTs, against a JWKS server on loopback."""

import hashlib
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.decode import decode_value
from receiver.settings import Jwt, Source
from receiver.webhook.app import create_app
from tests.agents.scripted import ScriptedAgent, card, result
from tests.intake.embedded import embedded
from tests.server.forked import Forked
from tests.support import artifact, encode, eventually, snapshot, status
from tests.webhook.wire import Wire, head

RSA, FOREIGN = (rsa.generate_private_key(65537, 2048) for _ in range(2))
KEYS = {
    "RS256": RSA,
    "PS384": RSA,
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
SHARED_SECRET = "a shared secret that is long enough"

# A source for each test that changes or counts what its JWKS server does.
SOURCES = {
    "agent": 'issuer = "agent"',
    "older": "leeway = 60",
    "rotating": 'refetch_after = "1h"',
    "brief": 'keep_keys = "1ms", refetch_after = "1ms"',
    "down": 'refetch_after = "1ms"',
    "slow": "leeway = 60",
    "nameless": "leeway = 60",
}
USUAL = {"iat": 0, "aud": "hooks"}


def jwk(key, algorithm, kid):
    public = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
    return public | {"kid": kid}


class Jwks(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), JwksHandler)
        secret = jwt.get_algorithm_by_name("HS256").to_jwk(SHARED_SECRET, as_dict=True)
        keys = [7, {"kty": "RSA"}, secret | {"kid": "HS256"}]
        keys += [jwk(key, algorithm, algorithm) for algorithm, key in KEYS.items()]
        self.documents = {name: {"keys": keys} for name in SOURCES}
        self.fetches = []
        self.go_on = threading.Event()


class JwksHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        source = self.path[1:]
        self.server.fetches.append(source)
        if source == "slow":
            self.server.go_on.wait(30)
        document = self.server.documents[source]
        self.send_response(500 if document is None else 200)
        self.end_headers()
        self.wfile.write(encode(document))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def jwks():
    with Jwks() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(scope="module")
def shared(tmp_path_factory, jwks):
    url = f"http://127.0.0.1:{jwks.server_port}"
    toml = 'public_url = "https://hooks.example"\n'
    for name, options in SOURCES.items():
        keys = f'jwks_url = "{url}/{name}", audience = "hooks"'
        toml += f"[sources.{name}]\njwt = {{ {keys}, {options} }}\n"
    toml += f'[sources.both]\ntokens = ["both-token"]\njwt.jwks_url = "{url}/older"\n'
    toml += f'[sources.anyones]\njwt.jwks_url = "{url}/older"\n'
    folder = tmp_path_factory.mktemp("jwt")
    with Forked(folder, toml=toml, env={"NO_PROXY": "127.0.0.1"}) as sidecar:
        yield sidecar
        assert "eyJ" not in sidecar.output


def signed(algorithm="RS256", *, key=None, kid="", **claims):
    """Whole numbers for iat, exp and nbf count from now. None leaves a claim out."""
    claims = {name: value for name, value in (USUAL | claims).items() if value is not None}
    for name in claims.keys() & {"iat", "exp", "nbf"}:
        if isinstance(claims[name], int):
            claims[name] += int(time.time())
    headers = {} if kid is None else {"kid": kid or algorithm}
    return jwt.encode(claims, key or KEYS.get(algorithm), algorithm, headers)


def push(sidecar, source, payload, bearer, token=None):
    headers = {"Authorization": f"Bearer {bearer}"}
    return sidecar.push(payload, source=source, token=token, headers=headers).status_code


@pytest.mark.parametrize("kid", ["", None])
@pytest.mark.parametrize("algorithm", KEYS)
def test_asymmetric_algorithms_pass_with_or_without_a_kid(shared, task, algorithm, kid):
    assert push(shared, "older", status(task), signed(algorithm, kid=kid)) == 202


@pytest.mark.parametrize(
    "make",
    [
        lambda: signed("none"),
        lambda: signed("HS256", key=SHARED_SECRET),
        lambda: signed("HS256", key=SHARED_SECRET, kid="RS256"),
        lambda: signed(key=FOREIGN),
        lambda: signed(key=FOREIGN, kid=None),
        lambda: signed("ES256", kid="RS256"),
        lambda: signed()[:-4],
        lambda: "e30.e30.",
        lambda: "sample-token",
    ],
)
def test_forgeries_get_401(shared, task, make):
    assert push(shared, "older", status(task), make()) == 401


@pytest.mark.parametrize(
    ("claims", "code"),
    [
        ({}, 202),
        ({"aud": ["other", "hooks"]}, 202),
        ({"exp": None}, 202),
        ({"exp": -40}, 202),
        ({"iat": -340}, 202),
        ({"iat": 40}, 202),
        ({"aud": "other"}, 401),
        ({"aud": None}, 401),
        ({"iss": "age"}, 401),
        ({"iss": None}, 401),
        ({"exp": -80}, 401),
        ({"nbf": 80}, 401),
        ({"iat": -380}, 401),
        ({"iat": 80}, 401),
        ({"iat": None}, 401),
        ({"iat": "soon"}, 401),
        ({"iat": [1]}, 401),
        ({"iat": float("inf")}, 401),
    ],
)
def test_claims(shared, task, claims, code):
    token = signed(**{"aud": "hooks", "iss": "agent", "exp": 60} | claims)
    assert push(shared, "agent", status(task), token) == code


def test_a_task_id_claim_must_match_the_body(shared, task):
    assert push(shared, "older", status(task), signed(taskId="another")) == 403
    assert push(shared, "older", status(task), signed(taskId=task)) == 202


def test_an_older_agents_hash_is_of_the_compact_or_the_raw_body(shared, task):
    def hashing(data):
        return signed(request_body_sha256=hashlib.sha256(data).hexdigest())

    payload = status(task, text="déjà vu 😀")
    compact = json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode()
    assert push(shared, "older", status(task, "failed"), hashing(compact)) == 401
    assert push(shared, "older", b"[" * 100_000, hashing(compact)) == 401
    assert push(shared, "older", payload, hashing(compact)) == 202
    assert push(shared, "older", payload, hashing(encode(payload))) == 200


def test_the_jwt_is_checked_before_the_body_is_read(shared):
    with Wire(shared.port) as wire:
        assert wire.ask(head(1000, path="/push/older", token=signed(iat=-999))).status == 401


def test_a_token_and_a_jwt_are_both_needed(shared, task):
    assert push(shared, "both", status(task), signed(aud=None)) == 401
    assert push(shared, "both", status(task), "both-token") == 401
    assert push(shared, "both", status(task), signed(aud=None), "both-token") == 202


@pytest.mark.parametrize("aud", [None, "https://hooks.example/push/anyones"])
def test_with_no_audience_set_a_jwt_starts_no_task(shared, task, aud):
    headers = {"Authorization": f"Bearer {signed(aud=aud)}"}
    answer = shared.push(status(task), source="anyones", headers=headers)
    assert answer.status_code == 403
    assert "no audience" in answer.json()["detail"]

    token = shared.json("push-config", "--one-task", "--source", "anyones")["token"]
    assert push(shared, "anyones", status(task, "working"), signed(aud=aud), token) == 202
    assert push(shared, "anyones", status(task), signed(aud=aud)) == 202
    assert push(shared, "anyones", status(task), signed(aud="https://else.example")) == 401


@pytest.fixture
def private_jwks(tmp_path):
    """A JWKS URL whose certificate is from the authority in ca.pem."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Jwks() as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"https://127.0.0.1:{server.server_port}/older"
        server.shutdown()
        thread.join()


async def test_keys_are_fetched_with_the_sources_agent_ca(private_jwks, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    keys = Jwt(jwks_url=private_jwks, audience="hooks")
    sources = {"plain": Source(jwt=keys), "ca": Source(jwt=keys, agent_ca=str(tmp_path / "ca.pem"))}
    async with embedded(ledger=str(tmp_path / "receiver.db"), sources=sources) as app:
        for source, code in (("plain", 503), ("ca", 202)):
            answer = await app.push(status(), signed(aud="hooks"), source=source)
            assert answer.status_code == code


@pytest.fixture
async def older(ledger_url, tmp_path, jwks, monkeypatch):
    """A receiver whose only source takes JWTs, and a function that pushes without an audience."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    sources = {"default": Source(jwt=Jwt(jwks_url=f"http://127.0.0.1:{jwks.server_port}/older"))}
    async with embedded(ledger=ledger_url, spool=str(tmp_path / "spool"), sources=sources) as app:

        async def result(payload, **headers):
            answer = await app.push(payload, signed(aud=None), **headers)
            return answer.json().get("result", answer.status_code)

        yield app, result


async def test_a_one_task_token_beside_a_jwt_without_an_audience_is_enough(older):
    app, result = older
    token = await app.ledger.tokens.issue("default")
    assert await result(status(), **{"X-A2A-Notification-Token": "a2rt_forged"}) == 403
    assert await result(status(), **{"X-A2A-Notification-Token": token}) == "accepted"


async def test_pushes_that_overtake_a_sends_answer_wait_for_it(older):
    app, result = older
    token = await app.ledger.tokens.issue("default", labels=TaskLabels(ref="order-7"), send="key")
    for payload in (artifact("ours", "a"), artifact("ours", "b", append=True), status("foreign")):
        assert await result(payload) == "spooled"
    assert await app.ledger.tasks.load("default", "ours") is None

    answer = decode_value(snapshot("ours", "submitted"))
    await app.intake.receive(answer, source="default", as_of=0, token=token_hash(token))
    assert await result(artifact("ours", "c", append=True)) == "accepted"
    assert await app.text("ours") == "abc"
    assert (await app.ledger.tasks.load("default", "ours")).ref == "order-7"
    await app.recover()
    assert await app.ledger.tasks.load("default", "foreign") is None


async def test_an_agent_that_drops_the_token_may_push_before_it_answers_a_send(
    jwks, tmp_path, monkeypatch
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    agent = ScriptedAgent(str(tmp_path / "receiver.db"))
    keys = Jwt(jwks_url=f"http://127.0.0.1:{jwks.server_port}/older")

    async def answer(params):
        webhook = create_app(lambda: agent.components.push_route)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(webhook)) as client:
            headers = {"Authorization": f"Bearer {signed(aud=None)}"}
            pushed = await client.post("http://localhost/push", json=artifact("t"), headers=headers)
        assert pushed.status_code == 202
        return result(snapshot("t", "working"))

    agent.serve_card(card("pushNotifications"))
    agent.answer = answer
    source = {"jwt": keys, "updates": "push"}
    async with agent.open(source=source) as agents:
        sent = await agents.send("go", key="k", ref="order-7")
        task = await agent.task(sent.task_id)
        assert (task.artifacts[0].text, task.ref) == ("text", "order-7")
        assert (await agent.send("k")).state == "sent"


async def test_a_jwt_without_an_audience_is_checked_when_the_ledger_is_back(older):
    app, result = older
    await app.intake.receive(decode_value(snapshot("ours", "working")), source="default", as_of=0)
    app.mode = "down"
    assert [await result(artifact(task)) for task in ("ours", "foreign")] == ["spooled"] * 2
    await app.recover()
    assert await app.text("ours") == "text"
    assert await app.ledger.tasks.load("default", "foreign") is None


def test_an_unknown_kid_refetches_at_a_limited_rate(shared, jwks, task):
    assert [push(shared, "rotating", status(task), signed()) for _ in range(2)] == [202, 200]
    assert jwks.fetches.count("rotating") == 1

    jwks.documents["rotating"] = {"keys": [jwk(FOREIGN, "RS256", "next")]}
    assert push(shared, "rotating", status(task), signed(key=FOREIGN, kid="next")) == 200
    for number in range(20):
        assert push(shared, "rotating", status(task), signed(kid=f"made-up-{number}")) == 401
    assert jwks.fetches.count("rotating") == 3


def test_keys_outlive_an_outage_but_not_their_withdrawal(shared, jwks, task):
    assert push(shared, "brief", status(task), signed()) == 202
    for outage in (None, b"<html>", {"keys": 3}, b" " * 2**20 + b'{"keys": []}'):
        jwks.documents["brief"] = outage
        before = jwks.fetches.count("brief")
        while jwks.fetches.count("brief") == before:
            assert push(shared, "brief", status(task), signed()) == 200

    jwks.documents["brief"] = {"keys": []}
    eventually(lambda: push(shared, "brief", status(task), signed()) == 401)


def test_with_no_keys_yet_an_outage_is_503(shared, jwks, task):
    document, jwks.documents["down"] = jwks.documents["down"], None
    assert push(shared, "down", status(task), signed()) == 503
    assert shared.events("jwks.unavailable")[-1]["source"] == "down"
    jwks.documents["down"] = document
    eventually(lambda: push(shared, "down", status(task), signed()) == 202)


def test_a_slow_jwks_is_fetched_once_and_blocks_nobody_else(shared, jwks, task):
    with ThreadPoolExecutor(5) as pool:
        waiting = [pool.submit(push, shared, "slow", status(task), signed()) for _ in range(5)]
        eventually(lambda: "slow" in jwks.fetches)
        assert shared.push(status(task)).status_code == 202
        assert not any(future.done() for future in waiting)
        jwks.go_on.set()
        assert sorted(future.result() for future in waiting) == [200] * 4 + [202]
    assert jwks.fetches.count("slow") == 1


def test_a_key_without_an_id_fits_a_token_that_names_one(shared, jwks, task):
    nameless = jwk(RSA, "RS256", None)
    del nameless["kid"]
    jwks.documents["nameless"] = {"keys": [nameless]}
    assert push(shared, "nameless", status(task), signed(key=FOREIGN)) == 401
    assert push(shared, "nameless", status(task), signed()) == 202
