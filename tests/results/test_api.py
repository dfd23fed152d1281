"""`/api`, through a real sidecar and a real SDK agent."""

import re
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from tests.ports import free_port
from tests.server.forked import Forked
from tests.support import ROOT, eventually, status

HANDLERS = """
from receiver import Receiver

app = Receiver()

@app.on_status("completed", topic="greeting")
@app.on_overdue(name="overdue")
def note(task):
    with open("notes", "a") as file:
        print(task.ref, task.state, file=file)
"""
AUTHORIZATION = {"Authorization": "Bearer admin-secret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, running_agent):
    toml = f"""
        admin_token = "admin-secret"
        max_body_bytes = 500000
        [sources.default]
        agent = "{running_agent.url}"
        [sources.twin]
        agent = "{running_agent.url}"
        [sources.down]
        agent = "http://127.0.0.1:{free_port()}"
        [sources.pushing]
        tokens = ["pushing-token"]
    """
    with Forked(tmp_path_factory.mktemp("api"), HANDLERS, toml=toml) as sidecar:
        yield sidecar


@pytest.fixture
def api(server):
    url = f"{server.admin_url}/api"
    with httpx.Client(base_url=url, headers=AUTHORIZATION, trust_env=False, timeout=90) as client:
        yield client


def post(api, path, **body):
    return api.post(path, json=body).raise_for_status().json()


def get(api, task_id, **query):
    return api.get("/task", params={"task_id": task_id, **query}).raise_for_status().json()


def problem(answer, expected_status):
    assert answer.status_code == expected_status, answer.text
    assert answer.headers["content-type"].startswith("application/problem+json")
    assert answer.json()["status"] == expected_status
    return answer.json()["detail"]


def test_a_send_is_made_once_and_its_handled_result_awaited(api, server, agent):
    request = {"content": "Grüße", "key": "hello", "ref": "order-1", "topic": "greeting"}
    sent = post(api, "/send", **request)
    task = get(api, sent["task_id"], wait=60, handled=True)
    assert "order-1 completed" in server.lines("notes")
    assert (task["text"], task["topic"], task["ended"]) == ("You said: Grüße", "greeting", True)
    assert task["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert post(api, "/send", **request) == sent
    assert agent.started == [sent["task_id"]]
    assert "used before" in problem(api.post("/send", json=request | {"content": "Other"}), 409)

    post(api, "/track", task_id=sent["task_id"], source="twin", ref="adopted")
    adopted = get(api, sent["task_id"], source="twin")
    assert (adopted["ref"], adopted["text"]) == ("adopted", task["text"])


def test_a_question_is_answered_by_its_id(api):
    task_id = post(api, "/send", content="A refund, please", key="refund")["task_id"]
    asked = get(api, task_id, wait=60)
    assert (asked["state"], asked["ended"]) == ("input-required", False)
    reply = {"task_id": task_id, "content": "Broken", "question": asked["question"]}
    post(api, "/reply", key="first", **reply)
    task = get(api, task_id, wait=60)
    assert (task["state"], task["question"]) == ("completed", None)
    assert task["task"]["artifacts"][0]["parts"][0]["data"]["reason"] == "Broken"
    assert "Nothing was sent" in problem(api.post("/reply", json=reply | {"key": "late"}), 409)


def test_a_task_that_hangs_becomes_overdue_and_is_cancelled(api, server):
    order = [{"data": {"id": 13}}]
    task_id = post(api, "/send", content=order, key="hang", ref="hung", deadline=0.2)["task_id"]
    eventually(lambda: any(line.startswith("hung ") for line in server.lines("notes")))
    task = get(api, task_id, wait=0.1)
    assert (task["ended"], task["overdue"]) == (False, True)
    assert api.post("/cancel", json={"task_id": task_id}).status_code == 204
    assert get(api, task_id, wait=60)["state"] == "canceled"


def test_any_id_and_text_come_back_unchanged_and_another_source_is_named(api, server):
    task_id, text = "https://a//b/?c#d é/", "<b>\0\ud83d"
    server.push(status(task_id, text=text), source="pushing", token="pushing-token")
    task = get(api, task_id, source="pushing")
    assert (task["task_id"], task["text"]) == (task_id, text)
    assert "source='pushing'" in problem(api.get("/task", params={"task_id": task_id}), 400)


@pytest.mark.parametrize(
    ("request_line", "body", "expected_status", "cause"),
    [
        ("POST /send", "", 400, ""),
        ("POST /send", "{", 400, ""),
        ("POST /send", b"\xff", 400, ""),
        ("POST /send", "[]", 400, "object"),
        ("POST /send", '{"content": "Hi"}', 400, "key"),
        ("POST /send", '{"content": "Hi", "key": 7}', 400, "key"),
        ("POST /send", '{"content": "Hi", "key": "k", "topik": "a"}', 400, "topik"),
        ("POST /send", '{"content": "Hi", "key": "k", "deadline": -1}', 400, "deadline"),
        ("POST /send", '{"content": [], "key": "k"}', 400, "part"),
        ("POST /send", '{"content": "Hi", "key": "k", "source": "x"}', 400, "no source 'x'"),
        ("POST /send", '{"content": "Hi", "key": "k", "source": "pushing"}', 400, "agent"),
        ("POST /send", '{"content": "Hi", "key": "k", "source": "down"}', 502, "down"),
        pytest.param("POST /send", "[" * 100_000 + "]" * 100_000, 400, "", id="deep"),
        pytest.param("POST /send", " " * 600_000, 413, "", id="large"),
        ("POST /track", '{"task_id": "unheard-of"}', 404, "Task not found"),
        ("GET /task", "", 400, "task_id"),
        ("GET /task?task_id=x&wait=301", "", 400, "wait"),
        ("GET /task?task_id=x&wait=nan", "", 400, "wait"),
        ("GET /task?task_id=x&wait=0.01", "", 404, "no task 'x'"),
        ("GET /reply", "", 405, ""),
        ("GET /nothing", "", 404, ""),
    ],
)
def test_errors_are_problem_documents(api, request_line, body, expected_status, cause):
    answer = api.request(*request_line.split(), content=body, headers={"Accept": "text/html"})
    assert cause in problem(answer, expected_status)


def test_every_route_is_described_and_guarded_and_not_on_the_webhook(api, server):
    paths = api.get("/openapi.json").json()["paths"]
    manual = (ROOT / "docs" / "how-to" / "use-another-language.md").read_text()
    assert set(paths) == set(re.findall(r"`(?:GET|POST) (/api/\w+)`", manual))
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    for method, path in [*routes, ("get", "/api/openapi.json")]:
        url = server.admin_url + path
        problem(api.request(method, url, headers={"Authorization": "Bearer wrong"}), 401)
        if method == "post":
            problem(api.post(url, headers={"Origin": "https://elsewhere.example"}), 403)
        assert api.request(method, server.url + path).status_code == 404


def test_without_a_token_the_host_is_checked_and_stopping_ends_a_wait(forked):
    server = forked(env={"RECEIVER_REQUEST_GRACE": 60})
    path = "/api/task?task_id=t1"
    with (
        httpx.Client(base_url=server.admin_url, trust_env=False, timeout=60) as client,
        closing(HTTPConnection("127.0.0.1", server.admin_port, timeout=60)) as waiting,
    ):
        problem(client.get(path, headers={"Host": "elsewhere.example"}), 403)
        waiting.request("GET", f"{path}&wait=300")  # returns once it is sent
        problem(client.get(path), 404)  # by now, the request before it has been read
        assert server.stop(timeout=50) == 0
        answer = waiting.getresponse()
        assert (answer.status, b"stopped" in answer.read()) == (503, True)
