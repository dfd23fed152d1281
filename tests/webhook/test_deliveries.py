"""What a sender gets for what it pushes."""

import json
import sqlite3
from contextlib import ExitStack, closing

import pytest

from tests.server.forked import Forked
from tests.support import DATA, NO_HANDLERS, artifact, encode, eventually, status
from tests.webhook.wire import Wire, first_answered, request

HANDLERS = """
    import asyncio, json, os
    from receiver import Receiver, Reject

    app = Receiver()

    def note(name, value):
        with open(name, "a") as file:
            file.write(json.dumps(value) + "\\n")

    @app.on_update()
    async def everything(update, task):
        line = None
        if update.kind == "status":
            line = update.state + (f": {update.text}" if update.text else "")
            line += " (stale)" * update.stale + " (ambiguous)" * update.ambiguous
        artifacts = {artifact.id: artifact.text for artifact in task.artifacts}
        note("seen", [update.source, update.task_id, line, task.state, artifacts])

    @app.on_status("completed")
    async def finish(update):
        if update.task_id.startswith("rejected"):
            raise Reject("no")
        note("started", update.task_id)
        while update.task_id.startswith("blocked") and not os.path.exists("go"):
            await asyncio.sleep(0.01)
        note("finished", update.task_id)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Forked(tmp_path_factory.mktemp("deliveries"), HANDLERS) as sidecar:
        yield sidecar


def noted(sidecar, name):
    return [json.loads(line) for line in sidecar.lines(name)]


def settled(sidecar):
    runs = sidecar.json("status")["runs"]
    return runs["succeeded"] == sum(runs.values())


def test_every_recording_and_case_gives_its_expected_result(forked, ledger_url):
    files = {
        f"{folder}-{name.removesuffix('.jsonl').replace('.', '_')}": (DATA / folder / name, result)
        for folder in ("recordings", "cases")
        for name, result in json.loads((DATA / folder / "expected.json").read_text()).items()
    }
    assert len(files) == len([*DATA.glob("recordings/*.jsonl"), *DATA.glob("cases/*.jsonl")])
    toml = "".join(f'[sources.{source}]\ntokens = ["sample-token"]\n' for source in files)
    running = forked(HANDLERS, toml=toml, ledger=ledger_url)

    refused = dict.fromkeys(files, 0)
    for source, (path, _) in files.items():
        for line in path.read_bytes().splitlines():
            entry = json.loads(line)
            body = entry["body"].encode() if "body" in entry else line
            # The recordings carry the token as their SDK did.
            token = None if source.startswith("recordings") else "sample-token"
            answer = running.push(body, source=source, token=token, headers=entry.get("headers"))
            assert answer.status_code in (200, 202, 422), (source, answer.text)
            refused[source] += answer.status_code == 422
    eventually(lambda: settled(running), timeout=90)

    seen = noted(running, "seen")
    for source, (_, expected) in files.items():
        own = [entry[2:] for entry in seen if entry[0] == source]
        assert [line for line, _, _ in own if line] == expected["statuses"], source
        assert own[-1][1:] == [expected["state"], expected["artifacts"]], source
        assert refused[source] == expected.get("refused", 0), source


def race(sidecar, data, copies):
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(sidecar.port)) for _ in range(copies)]
        for wire in wires:
            wire.send(data[:-1])
        for wire in wires:
            wire.send(data[-1:])
        return [wire.reply() for wire in wires]


def test_racing_copies_run_once_and_stay_duplicates_after_a_restart(forked, ledger_url):
    running = forked(HANDLERS, ledger=ledger_url)
    replies = race(running, request(status(at=1)), 200)
    assert sorted(reply.status for reply in replies) == [200] * 199 + [202]
    (update,) = {reply.json()["update"] for reply in replies}
    eventually(lambda: settled(running))

    assert running.stop() == 0
    running.start()
    for reply in race(running, request(status(at=1)), 200):
        assert reply.status == 200
        assert reply.json() == {"result": "duplicate", "update": update, "outcome": "succeeded"}
    assert settled(running)
    assert noted(running, "started") == ["t1"]


def test_racing_copies_with_one_sender_key_are_one_chunk(shared, task):
    data = request(artifact(task, "ha", append=True), f"Idempotency-Key: {task}")
    assert sorted(reply.status for reply in race(shared, data, 50)) == [200] * 49 + [202]


def test_a_blocked_handler_delays_neither_answers_nor_other_tasks(shared, task):
    blocked = status("blocked", at=1)
    assert shared.push(blocked).status_code == 202
    eventually(lambda: "blocked" in noted(shared, "started"))

    assert shared.push(blocked).json()["outcome"] == "pending"
    assert shared.push(artifact("blocked")).status_code == 202
    assert shared.push(status(task)).status_code == 202
    eventually(lambda: task in noted(shared, "finished"))
    assert "blocked" not in noted(shared, "finished")

    (shared.folder / "go").touch()
    eventually(lambda: shared.push(blocked).json()["outcome"] == "succeeded")


def test_a_duplicate_tells_of_a_rejected_run(shared):
    assert shared.push(status("rejected")).status_code == 202
    eventually(lambda: shared.push(status("rejected")).json()["outcome"] == "failed")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "empty"),
        (b"{nope", "JSON"),
        (b'{"statusUpdate": {"status": {"state": "completed"}}}', "taskId"),
        (b'{"statusUpdate": {"taskId": "t", "status": 3}}', "status"),
        (encode(status("x" * 1025)), "taskId"),
        (encode(status(metadata={"n": float("nan")})), "JSON"),
        (b"[" * 100_000, "100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "body",
)
def test_a_malformed_body_gets_a_problem_document_that_names_the_field(shared, body, named):
    answer = shared.push(body)
    assert answer.status_code == answer.json()["status"] == 400
    assert answer.headers["content-type"] == "application/problem+json"
    assert answer.json()["title"] == "Bad Request"
    assert named in answer.json()["detail"]


def test_only_authenticated_refusals_are_kept(forked):
    running = forked()
    assert running.push(b"from a stranger", token="wrong").status_code == 401
    assert running.push(b"from a stranger", source="nobody").status_code == 404
    assert running.push(b"from a friend").status_code == 400
    with closing(sqlite3.connect(running.folder / "receiver.db")) as ledger:
        assert ledger.execute("SELECT body FROM ledger_refused").fetchall() == [(b"from a friend",)]


def test_the_content_type_and_a_byte_order_mark_do_not_matter(shared, task):
    body = b"\xef\xbb\xbf" + encode(status(task))
    answer = shared.push(body, headers={"content-type": "application/x-www-form-urlencoded"})
    assert answer.status_code == 202
    assert answer.json().keys() == {"result", "update"}
    assert shared.push(status(task)).json()["update"] == answer.json()["update"]


def test_a_sender_key_names_one_content(shared, task):
    def push(text, **headers):
        return shared.push(artifact(task, text, append=True), headers=headers).status_code

    assert push("ha", **{"Idempotency-Key": f'"{task}"'}) == 202
    assert push("ha", **{"Idempotency-Key": task, "webhook-id": "other"}) == 200
    assert push("ho", **{"webhook-id": task}) == 422
    assert push("ha", **{"webhook-id": f"{task}-2"}) == 202


def test_a_request_behind_one_with_its_key_gets_409(forked):
    running = forked(toml='key_wait = "100ms"')
    data = request(status(), "Idempotency-Key: k")
    with (
        closing(sqlite3.connect(running.folder / "receiver.db", timeout=30)) as other_program,
        Wire(running.port) as one,
        Wire(running.port) as other,
    ):
        other_program.execute("BEGIN IMMEDIATE")
        one.send(data)
        other.send(data)
        behind = first_answered(one, other)
        other_program.rollback()

        waited = behind.reply()
        assert (waited.status, waited.headers["retry-after"]) == (409, "1")
        ahead = other if behind is one else one
        assert ahead.reply().status == 202
        assert behind.ask(data).status == 200


def test_a_stalled_copy_does_not_hold_its_key(shared, task):
    data = request(status(task), f"Idempotency-Key: {task}")
    with Wire(shared.port) as stalled, Wire(shared.port) as whole:
        stalled.send(data[:-5])
        assert whole.ask(data).status == 202
        assert stalled.ask(data[-5:]).status == 200


def test_a_locked_ledger_spools_pushes_and_recovers(forked):
    impatient = f"""{NO_HANDLERS}
from receiver.intake import pending
from receiver.webhook import app as webhook
pending.COMMIT_TIMEOUT = webhook._PROBE_TIMEOUT = 0.3
"""
    running = forked(impatient, args=["--workers", 0])  # so that the sidecar imports the module
    eventually(lambda: running.http.get("/readyz").status_code == 200)
    with closing(sqlite3.connect(running.folder / "receiver.db", timeout=30)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        answer = running.push(status())
        assert (answer.status_code, answer.json()) == (202, {"result": "spooled"})
        assert "retry-after" not in answer.headers
        assert running.http.get("/readyz").status_code == 503
        assert running.http.get("/healthz").status_code == 200
    eventually(lambda: running.http.get("/readyz").status_code == 200)
    eventually(lambda: running.json("status")["updates"] == 1)  # the spool kept the first copy
    eventually(lambda: running.push(status()).status_code == 200)


def test_awkward_values_do_not_fail_the_deliveries_beside_them(forked, ledger_url):
    running = forked(HANDLERS, ledger=ledger_url)
    awkward = [
        status("nul\0"),
        status("half\ud83d"),
        artifact("a", "\0\ude00", artifact_id="\0\ud83d"),
        status("huge", metadata={"n": 10**400}),
        status("generation", generation=10**30),
        encode(status("exponent", metadata={"n": 1})).replace(b'"n": 1', b'"n": 1e999'),
    ]
    payloads = [each for n, odd in enumerate(awkward) for each in (odd, status(f"plain-{n}"))]
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(running.port)) for _ in payloads]
        for wire, payload in zip(wires, payloads, strict=True):
            wire.send(request(payload))
        answers = [wire.reply().status for wire in wires]
    assert answers[1::2] == [202] * len(awkward)
    assert answers[0:6:2] == [202] * 3
    assert set(answers) <= {202, 400}
    eventually(lambda: settled(running))
    assert {"nul\0", "half\ud83d"} < set(noted(running, "finished"))
