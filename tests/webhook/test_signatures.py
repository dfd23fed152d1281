"""Standard Webhooks, signed by that project's own library."""

import base64
import gzip
import hmac
import json
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from tests.server.forked import Forked
from tests.support import artifact, status
from tests.webhook.wire import Wire, first_answered, head, request

NEW, OLD, FOREIGN = (
    "whsec_" + base64.b64encode(word * 8).decode() for word in (b"new!", b"old", b"else")
)

TOML = f"""
    max_body_bytes = 4000
    max_waiting_bytes = 8000

    [sources.signed]
    signing_secrets = ["{NEW}", "{OLD}"]

    [sources.both]
    tokens = ["both-token"]
    signing_secrets = ["{NEW}"]
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Forked(tmp_path_factory.mktemp("signatures"), toml=TOML) as sidecar:
        yield sidecar


@pytest.fixture
def body(task):
    return json.dumps(status(task, text="déjà vu"), ensure_ascii=False, indent=1)


def sign(body, message_id, secret=NEW, age=0):
    when = datetime.now(UTC) - timedelta(seconds=age)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(when.timestamp())),
        "webhook-signature": Webhook(secret).sign(message_id, when, body),
    }


def push(sidecar, body, headers, source="signed", token=None):
    return sidecar.push(body.encode(), source=source, token=token, headers=headers).status_code


@pytest.mark.parametrize(
    ("secret", "age", "code"),
    [
        (NEW, 0, 202),
        (OLD, 0, 202),
        (NEW, 280, 202),
        (NEW, -280, 202),
        (FOREIGN, 0, 401),
        (NEW, 320, 401),
        (NEW, -320, 401),
    ],
)
def test_a_signature_needs_a_known_secret_and_a_recent_time(shared, task, body, secret, age, code):
    assert push(shared, body, sign(body, task, secret, age)) == code


def test_one_of_several_signatures_is_enough(shared, task, body):
    headers = sign(body, task)
    foreign = sign(body, task, FOREIGN)["webhook-signature"]
    headers["webhook-signature"] = f"v1a,AAAA nonsense {foreign} {headers['webhook-signature']}"
    assert push(shared, body, headers) == 202


@pytest.mark.parametrize(
    "change",
    [
        {"webhook-id": "another"},
        {"webhook-id": ""},
        {"webhook-timestamp": "nan"},
        {"webhook-timestamp": "9" * 5000},
        {"webhook-timestamp": b"\xb2"},
        {"webhook-signature": "v1,"},
        {"webhook-signature": b"v1,\xff"},
    ],
)
def test_changed_headers_get_401(shared, task, body, change):
    assert push(shared, body, sign(body, task) | change) == 401


def test_the_signature_covers_the_raw_body(shared, task, body):
    assert push(shared, body + " ", sign(body, task)) == 401
    assert push(shared, body, sign(body, task)) == 202


def test_a_missing_signature_is_refused_before_the_body_is_read(shared):
    with Wire(shared.port) as wire:
        assert wire.ask(head(1000, path="/push/signed")).status == 401


def test_a_source_with_two_methods_needs_both(shared, task, body):
    assert push(shared, body, sign(body, task), "both") == 401
    assert push(shared, body, {}, "both", "both-token") == 401
    assert push(shared, body, sign(body, task), "both", "both-token") == 202


def test_unproven_bodies_leave_room_for_honest_senders(shared, task, body):
    def headers(secret):
        return [f"{name}: {value}" for name, value in sign(body, task, secret).items()]

    body = body.ljust(3900)
    stalled = head(4000, *headers(FOREIGN), path="/push/signed") + bytes(3999)
    with Wire(shared.port) as one, Wire(shared.port) as other, Wire(shared.port) as honest:
        one.send(stalled)
        other.send(stalled)
        assert first_answered(one, other).reply().status == 503

        signed = request(body.encode(), *headers(NEW), path="/push/signed")
        assert honest.ask(signed).status == 202
        assert shared.push(body.encode()).status_code == 202


def test_an_unsigned_idempotency_key_cannot_repeat_a_signed_chunk(shared, task):
    chunk = json.dumps(artifact(task, "ha", append=True))
    signed = sign(chunk, task)
    assert push(shared, chunk, signed | {"Idempotency-Key": f"{task}-a"}) == 202
    assert push(shared, chunk, signed | {"Idempotency-Key": f"{task}-b"}) == 200
    assert push(shared, chunk, sign(chunk, f"{task}-2") | {"Idempotency-Key": f"{task}-a"}) == 202


def test_a_chunk_stored_under_its_idempotency_key_stays_a_duplicate(forked, ledger_url):
    ha, ho = (json.dumps(artifact("t", text, append=True)) for text in ("ha", "ho"))
    key = {"Idempotency-Key": "k"}
    # Where nothing is verified, that key still wins, as it always did in version 0.1.0.
    unverified = forked(toml=TOML, ledger=ledger_url, args=["--no-auth"])
    assert push(unverified, ha, sign(ha, "first") | key) == 202
    verifying = forked(toml=TOML, ledger=ledger_url)
    assert push(verifying, ha, sign(ha, "first") | key) == 200
    assert push(verifying, ho, sign(ho, "second") | key) == 202


def test_a_signature_covers_a_compressed_body_as_it_was_sent(shared, body, task):
    compressed = gzip.compress(body.encode())
    headers = sign(body, task) | {"Content-Encoding": "gzip"}
    assert shared.push(compressed, source="signed", headers=headers).status_code == 401

    # The library signs only text.
    signed = f"{task}.{headers['webhook-timestamp']}.".encode() + compressed
    signature = base64.b64encode(hmac.digest(b"new!" * 8, signed, "sha256")).decode()
    headers["webhook-signature"] = f"v1,{signature}"
    assert shared.push(compressed, source="signed", headers=headers).status_code == 202
