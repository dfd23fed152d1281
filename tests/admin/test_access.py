import pytest

from receiver.ledger.sends.tokens import token_hash
from tests.admin.client import ORIGIN, open_admin
from tests.support import status

PATHS = [
    *("/", "/tasks", "/tasks/1", "/tasks/1/json", "/tasks/1/answer", "/runs", "/handlers"),
    *(
        "/agents",
        "/sends",
        "/api/sends",
        "/refused",
        "/refused/1",
        "/api/openapi.json",
        "/api/task?task_id=bad",
    ),
]


@pytest.fixture
async def admin(tmp_path):
    async with open_admin(tmp_path / "receiver.db") as client:
        await client.push(status("bad"), b"{")
        yield client


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:8081", "[::1]:8081"])
async def test_loopback_names_get_in(admin, host):
    answer = await admin.get("/", headers={"Host": host})
    assert answer.status_code == 200
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "host", ["example.com", "localhost.example.com", "127.0.0.1.test", "[", ""]
)
async def test_a_foreign_host_is_refused_everywhere(admin, host):
    for path in [*PATHS, "/metrics"]:
        assert (await admin.get(path, headers={"Host": host})).status_code == 403
    assert (await admin.post("/push-configs", headers={"Host": host})).status_code == 403


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"Origin": ORIGIN}, True),
        ({"Origin": "https://behind-a-proxy.example.com", "Sec-Fetch-Site": "same-origin"}, True),
        ({}, False),
        ({"Origin": "null"}, False),
        ({"Origin": "https://example.com"}, False),
        ({"Origin": "http://127.0.0.1:3000"}, False),
        ({"Origin": "http://127.0.0.1:3000", "Sec-Fetch-Site": "same-site"}, False),
        ({"Sec-Fetch-Site": "cross-site"}, False),
    ],
)
async def test_a_change_must_come_from_our_own_origin(admin, headers, allowed):
    answer = await admin.post("/runs/discard", data={"state": "failed"}, headers=headers)
    assert answer.status_code == (303 if allowed else 403)
    assert (await admin.ledger.reports.summary()).runs["discarded"] == allowed
    issued = await admin.post("/push-configs", headers=headers)
    assert issued.status_code == (201 if allowed or not headers else 403)
    sent = await admin.post("/api/send", json={}, headers=headers)
    assert sent.status_code == (400 if allowed or not headers else 403)


async def test_errors_of_the_api_are_problem_documents_also_for_a_browser(admin):
    for path, host, code in [
        ("/api/nothing", "localhost", 404),
        ("/api/reply", "localhost", 405),
        ("/api/task?task_id=bad", "example.com", 403),
    ]:
        answer = await admin.get(path, headers={"Accept": "text/html", "Host": host})
        assert answer.headers["Content-Type"] == "application/problem+json"
        assert answer.json()["status"] == code


async def test_the_token_guards_everything_but_metrics(tmp_path):
    async with open_admin(tmp_path / "receiver.db", admin_token="open:sesame") as admin:
        await admin.push(status("bad"), b"{")
        admin.headers["Host"] = "dashboard.example.com"
        bearer = {"Authorization": "Bearer open:sesame"}
        for path in PATHS:
            answer = await admin.get(path)
            assert answer.status_code == 401
            assert answer.headers["WWW-Authenticate"].startswith("Basic ")
            assert (await admin.get(path, headers=bearer)).status_code == 200
            assert (await admin.get(path, auth=("anyone", "open:sesame"))).status_code == 200
        for wrong in (b"Bearer open", b"Bearer", b"Basic !", b"Basic a", b"Bearer \xff", b"x"):
            assert (await admin.get("/", headers={"Authorization": wrong})).status_code == 401
        assert (await admin.post("/push-configs")).status_code == 401
        assert (await admin.post("/push-configs", headers=bearer)).status_code == 201
        foreign = bearer | {"Origin": "https://example.com"}
        assert (await admin.post("/runs/retry", headers=foreign)).status_code == 403
        assert (await admin.get("/metrics")).status_code == 200


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b'{"ref": 17}', 400, "$.ref"),
        (b'{"reff": "x"}', 400, "reff"),
        (b'{"topic": ""}', 400, "$.topic"),
        (b'{"deadline": -1}', 400, "$.deadline"),
        (b'{"one_task": false}', 400, "$.one_task"),
        (b"ref=17", 400, "JSON"),
        (b'{"ref": "\xff"}', 400, "JSON"),
        (b'{"source": "nobody"}', 404, "nobody"),
        (b" " * 100_000, 413, ""),
    ],
    ids=range(9),
)
async def test_a_wrong_request_for_a_push_config_names_its_cause(admin, body, code, cause):
    answer = await admin.post("/push-configs", content=body)
    assert answer.status_code == answer.json()["status"] == code
    assert answer.headers["Content-Type"] == "application/problem+json"
    assert cause in answer.json()["detail"]


async def test_a_push_config_gives_its_task_a_topic_and_a_deadline(admin):
    config = (await admin.post("/push-configs", json={"topic": "score", "deadline": 60})).json()
    await admin.push(status("t1", "working"), token=token_hash(config["token"]))
    task = (await admin.ledger.reports.timeline("default", "t1")).task
    assert task.topic == "score"
    assert task.deadline_at == pytest.approx(task.created_at + 60, abs=30)
