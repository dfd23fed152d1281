"""Tokens, one-task tokens, and the walls between sources."""

import base64
import json
import stat

import pytest

from tests.server.forked import Forked
from tests.support import TOKEN, artifact, eventually, status
from tests.webhook.wire import Wire, head

HANDLERS = """
    import json
    from receiver import Receiver

    app = Receiver()

    @app.on_status()
    async def note(update, task):
        with open("seen", "a") as file:
            texts = [artifact.text for artifact in task.artifacts]
            print(json.dumps([task.id, update.source, update.state, task.ref, texts]), file=file)
"""

TOML = """
    log_level = "debug"

    [sources.billing]
    tokens = ["env:BILLING_TOKEN", "older-secret", "agent:pass-secret"]

    [sources.strict]
    tokens = ["standing-secret"]
    expected_only = true

    [sources.bare]
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    env = {"BILLING_TOKEN": "billing-secret\n"}
    with Forked(tmp_path_factory.mktemp("tokens"), HANDLERS, toml=TOML, env=env) as sidecar:
        yield sidecar


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def seen(sidecar, task):
    return [entry[1:] for entry in map(json.loads, sidecar.lines("seen")) if entry[0] == task]


def one_task_token(sidecar, *args):
    return json.loads(sidecar.cli("push-config", "--one-task", *args).stdout)["token"]


@pytest.mark.parametrize(
    "headers",
    [
        {"X-A2A-Notification-Token": "billing-secret"},
        {"A2A-Notification-Token": "billing-secret"},
        {"Authorization": "Bearer billing-secret"},
        {"Authorization": "bearer  older-secret"},
        {"Authorization": "Basic billing-secret"},
        {"Authorization": "ApiKey billing-secret"},
        {"Authorization": "billing-secret"},
        {"Authorization": basic("billing-secret")},
        {"Authorization": basic("anyone:billing-secret")},
        {"Authorization": basic("agent:pass-secret")},
        {"Authorization": "Bearer for-a-proxy", "X-A2A-Notification-Token": "billing-secret"},
    ],
)
def test_every_carrier_and_every_token_in_rotation_passes(shared, task, headers):
    answer = shared.push(status(task), source="billing", token=None, headers=headers)
    assert answer.status_code == 202


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"X-A2A-Notification-Token": ""},
        {"X-A2A-Notification-Token": "billing-secre"},
        {"X-A2A-Notification-Token": "billing-secrets"},
        {"X-A2A-Notification-Token": "env:BILLING_TOKEN"},
        {"X-A2A-Notification-Token": TOKEN},
        {"X-A2A-Notification-Token": b"\xff\xe9"},
        {"Authorization": "Bearer"},
        {"Authorization": "Digest other-secret"},
        {"Authorization": b"Basic \xff==="},
        {"Authorization": "Basic /w=="},
        {"Authorization": basic("billing-secret:")},
    ],
)
def test_anything_else_gets_401_and_stores_nothing(shared, task, headers):
    answer = shared.push(status(task), source="billing", token=None, headers=headers)
    assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert shared.push(status(task), source="billing", token="older-secret").status_code == 202


def test_the_token_is_checked_before_the_body_is_read(shared):
    with Wire(shared.port) as wire:
        assert wire.ask(head(1000, "Expect: 100-continue", token="wrong")).status == 401


def test_one_source_cannot_alter_or_suppress_the_task_of_another(shared, task):
    def billing(payload, **options):
        return shared.push(payload, source="billing", token="older-secret", **options)

    key = {"Idempotency-Key": task}
    assert billing(artifact(task, "forged"), headers=key).status_code == 202
    early = billing(status(task, "completed", at=1))
    assert shared.push(artifact(task, "true"), headers=key).status_code == 202
    own = shared.push(status(task, "completed", at=1))

    assert (early.status_code, own.status_code) == (202, 202)
    assert early.json()["update"] != own.json()["update"]
    eventually(lambda: len(seen(shared, task)) == 2)
    assert sorted(seen(shared, task)) == [
        ["billing", "completed", None, ["forged"]],
        ["default", "completed", None, ["true"]],
    ]


def test_a_one_task_token_binds_to_its_first_task(forked, ledger_url):
    running = forked(HANDLERS, ledger=ledger_url)
    token = one_task_token(running, "--ref", "order-7")

    assert running.push(status("first", "working"), token=token).status_code == 202
    assert running.push(status("second"), token=token).status_code == 403
    assert running.push(status("first"), token=token).status_code == 202
    assert running.push(status("first"), token=token[:-1]).status_code == 401
    assert running.push(status("second")).status_code == 202

    eventually(lambda: len(running.lines("seen")) == 3)
    assert [entry[2] for entry in seen(running, "first")] == ["order-7", "order-7"]
    assert [entry[2] for entry in seen(running, "second")] == [None]


@pytest.mark.parametrize("source", ["strict", "bare"])
def test_some_sources_take_only_their_own_one_task_tokens(shared, task, source):
    for token in (None, "standing-secret", TOKEN, one_task_token(shared)):
        assert shared.push(status(task), source=source, token=token).status_code == 401
    token = one_task_token(shared, "--source", source)
    assert shared.push(status(task), source=source, token=token).status_code == 202


def test_no_credential_is_logged_stored_exported_or_repeated(shared, task):
    token = one_task_token(shared)
    answers = [
        shared.push(status(task), token=token),
        shared.push(b"not JSON", token=token),
        shared.push(status(task), source="billing", token="billing-secret"),
        shared.push(status(task), source="billing", token="mistyped-secret"),
        shared.push(status(task), source="misplaced-secret"),
    ]
    eventually(lambda: len(seen(shared, task)) == 2)
    exported = shared.cli("export").stdout
    assert task in exported

    files = [path for path in shared.folder.glob("receiver.db*") if path.is_file()]
    stored = b"".join(path.read_bytes() for path in files)
    texts = [shared.output, exported, stored.decode("latin-1"), *(each.text for each in answers)]
    for text in texts:
        for secret in (token, TOKEN, "-secret"):
            assert secret not in text


def test_with_no_token_set_one_is_generated_and_kept(forked):
    running = forked(env={"RECEIVER_TOKEN": None, "RECEIVER_NO_AUTH": "true"})
    kept = running.folder / "receiver.db.token"
    token = kept.read_text().strip()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert running.push(status(), token=None).status_code == 401
    assert running.push(status(), token=token).status_code == 202

    running.stop()
    running.start()
    assert running.push(status(), token=token).status_code == 200
    assert token not in running.output


def test_no_auth_turns_checking_off_and_keeps_refs(forked):
    running = forked(HANDLERS, args=["--no-auth"])
    assert running.push(status("open"), token=None).status_code == 202
    token = one_task_token(running, "--ref", "order-7")
    assert running.push(status("known"), token=token).status_code == 202
    assert eventually(lambda: seen(running, "known"))[0][2] == "order-7"
    assert running.events("server.no_auth")
