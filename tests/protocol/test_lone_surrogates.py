"""Half an emoji in each string of a push, in turn, on every way that a sender's text takes."""

import json

import httpx

from tests.dispatch.test_forward import endpoint  # noqa: F401
from tests.server.forked import Forked
from tests.support import eventually

HALF = "\ud83d"
HANDLERS = """
import json
from receiver import Receiver, Reject

app = Receiver()

@app.on_status("input-required")
def refuse(update, task, run):
    run.log.info(task.text, task=task.id)
    raise Reject(json.dumps([update.to_dict(), task.to_dict()], ensure_ascii=False))
"""
PARTS = [
    {"text": "text", "metadata": {"key": "value"}},
    {"url": "https://example.com/a", "filename": "a.txt", "mediaType": "text/plain"},
    {"data": {"key": ["value"]}},
]
MESSAGE = {"messageId": "m", "role": "agent", "parts": PARTS[:1], "extensions": ["urn:e"]}
ARTIFACT = {"artifactId": "a", "name": "name", "description": "description", "parts": PARTS[1:]}
STATUS = {"state": "input-required", "timestamp": "2026-01-01T00:00:00Z", "message": MESSAGE}
TASK = {
    "contextId": "context",
    "status": STATUS,
    "artifacts": [ARTIFACT],
    "history": [{"messageId": "h", "role": "user", "referenceTaskIds": ["other"], "parts": []}],
    "metadata": {"key": "value"},
}


def spoiled(value):
    """The value once for each string in it, and for each key named "key"."""
    if isinstance(value, str) and value != STATUS["state"]:
        yield value.replace("T", HALF) if value == STATUS["timestamp"] else value + HALF
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in spoiled(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: each} for each in spoiled(item))
        if "key" in value:
            yield {HALF: value["key"]}


def test_a_lone_surrogate_is_text_like_any_other(tmp_path, endpoint):  # noqa: F811
    tasks = [task | {"id": f"t{number}"} for number, task in enumerate(spoiled(TASK))]
    tasks.append(TASK | {"id": f"t{HALF}"})
    toml = f"""
        [forward.all]
        url = "{endpoint.url}"
        states = ["input-required"]
        failures = true
    """
    with (
        Forked(tmp_path, HANDLERS, toml=toml) as server,
        httpx.Client(base_url=server.admin_url, trust_env=False, timeout=30) as admin,
    ):
        for expected in (202, 200):
            answers = [server.push({"task": task}).status_code for task in tasks]
            assert answers == [expected] * len(tasks)
        eventually(lambda: len(endpoint.requests) == 2 * len(tasks))
        posted = {body["task"]["id"]: body for _, body in endpoint.requests if "failure" in body}
        for number, task in enumerate(tasks, 1):
            body, is_kept = posted[task["id"]], HALF not in task["status"]["timestamp"]
            roles = task["status"]["message"]["role"] + task["history"][0]["role"]
            assert ("\\ud83d" in json.dumps(body["task"])) == (is_kept and HALF not in roles)
            assert body["failure"]["handler"] == "refuse"
            assert admin.get(f"/tasks/{number}").status_code == 200
            if HALF not in task["id"]:
                document = admin.get("/api/task", params={"task_id": task["id"]}).json()
                assert document["task"] == body["task"]
        for page in ("/", "/tasks", "/runs", "/metrics"):
            assert admin.get(page).status_code == 200
        with_text = next(
            task["id"] for task in tasks if HALF in task["status"]["message"]["parts"][0]["text"]
        )
        for command in (
            ["check"],
            ["export"],
            ["runs"],
            ["tasks", "--answers"],
            ["show", with_text],
        ):
            done = server.cli(*command)
            assert done.returncode == 0, done.stderr
        assert server.json("show", with_text)["text"] == f"text{HALF}"
        events = [json.loads(line) for line in server.output.splitlines() if line[:1] == "{"]
    assert any(event["event"] == f"text{HALF}" for event in events)
    assert not [event for event in events if event["level"] == "error" and "exception" in event]
