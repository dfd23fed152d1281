"""A team whose app is not in Python: an HTTP endpoint, receiver.toml, and no handlers module."""

import json
import threading
import time
from contextlib import asynccontextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from receiver import Receiver
from receiver.ledger.tasks.labels import TaskLabels
from receiver.ledger.tasks.notice import Notice
from receiver.settings import Forward, Settings, Source
from tests.docs.pages import examples
from tests.opened import StillClock, open_app
from tests.support import ROOT, artifact, encode, eventually, free_port, message, status

PAGE = ROOT / "docs" / "forwarding.md"


class Endpoint(BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn, then 204. None hangs up without answering."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers, body))
        answer = self.server.answers.pop(0) if self.server.answers else (204, {}, b"")
        if answer is not None:
            code, headers, content = answer
            self.send_response(code)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.requests, server.answers = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/a2a-updates"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@asynccontextmanager
async def forwarding(folder, **forward):
    """Gives a function that pushes payloads and returns the runs, and the clock."""
    settings = Settings(
        ledger=str(folder / "receiver.db"),
        sources={"default": Source(), "billing": Source()},
        forward={"orders": Forward(**forward)},
        ending_grace=0,
    )
    async with Receiver()._open(settings, dispatch=True, clock=StillClock()) as components:

        async def push(*payloads, source="default", **options):
            for payload in payloads:
                await components.intake.receive(encode(payload), source=source, **options)
            await components.dispatcher.drain()
            return (await components.ledger.reports.runs()).items

        yield push, components.clock


def test_the_documented_setup_delivers_a_result_with_its_ref(forked, endpoint):
    [toml] = examples(PAGE, "toml")
    toml = toml.replace("http://127.0.0.1:3000/a2a-updates", endpoint.url)
    served = forked(None, toml=toml, env={"ORDERS_AUTH": "Bearer a-secret"})
    endpoint.answers = [None]

    issued = httpx.post(
        f"{served.admin_url}/push-configs", content='{"ref": "order-17"}', trust_env=False
    )
    config = issued.json()
    assert (issued.status_code, config["url"]) == (201, f"{served.url}/push")
    for payload in (status(state="working"), artifact(text="Refunded.", artifact_id="result")):
        assert served.push(payload, token=config["token"]).status_code == 202
    assert served.push(status(), token=config["token"]).status_code == 202
    assert served.push(status("another"), token=config["token"]).status_code == 403
    eventually(lambda: served.events("run.succeeded"))
    assert [event["handler"] for event in served.events("run.succeeded")] == ["forward.orders"]
    assert served.push(status(), token=config["token"]).json()["outcome"] == "succeeded"

    (lost, _), (headers, body) = endpoint.requests
    assert headers["Idempotency-Key"] == lost["Idempotency-Key"]
    assert headers["Authorization"] == "Bearer a-secret"
    documented = json.loads(examples(PAGE, "http")[0].partition("\n\n")[2])
    documented["update"]["id"] = body["update"]["id"]
    assert body == documented
    assert "a-secret" not in served.output


async def test_every_update_goes_in_order_and_only_a_status_has_the_task(tmp_path, endpoint):
    async with forwarding(tmp_path, url=endpoint.url) as (push, _):
        late = status(state="working", at=1)
        await push(
            artifact(text="\ud83d\0"),
            status(at=2),
            status(at=2),
            late,
            labels=TaskLabels(ref="order-17"),
        )
        await push(message())
    bodies = [body for _, body in endpoint.requests]
    assert [(body["update"]["kind"], "task" in body, body["ref"]) for body in bodies] == [
        ("artifact", False, "order-17"),
        ("status", True, "order-17"),
        ("status", True, "order-17"),
        ("message", False, None),
    ]
    assert bodies[0]["update"]["text"] == "\ud83d\0"
    assert bodies[2]["update"]["stale"]
    assert len({headers["Idempotency-Key"] for headers, _ in endpoint.requests}) == 4


async def test_states_and_source_narrow_it(tmp_path, endpoint, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    options = {"url": endpoint.url, "states": ("working",), "source": "billing"}
    async with forwarding(tmp_path, **options) as (push, _):
        await push(status("elsewhere", "working"))
        stale = status("done", "working", at=1)
        await push(status("done", at=2), stale, artifact(), source="billing")
        await push(status("wanted", "working"), source="billing")
    assert [body["task"]["id"] for _, body in endpoint.requests] == ["wanted"]


@pytest.mark.parametrize(
    ("answer", "state", "error"),
    [
        ((200, {}, b"fine"), "succeeded", None),
        ((200, {"Content-Length": 99}, b"cut short"), "succeeded", None),
        ((422, {}, b"no such\norder"), "rejected", "answered 422: no such order"),
        ((400, {}, b"\xff" * 5000), "retrying", "answered 400"),
        ((401, {}, b"who is a-secret?"), "retrying", "answered 401: who is ***?"),
        ((307, {"Location": "/a2a-updates"}, b""), "retrying", "answered 307"),
        ((503, {"Retry-After": "soon"}, b""), "retrying", "answered 503"),
        (None, "retrying", "no answer"),
    ],
)
async def test_the_answer_decides_the_outcome(tmp_path, endpoint, answer, state, error):
    endpoint.answers = [answer] * 5
    headers = {"Authorization": "Bearer a-secret"}
    async with forwarding(tmp_path, url=endpoint.url, headers=headers) as (push, _):
        [run] = await push(status())
    assert (run.state, run.attempt) == (state, len(endpoint.requests))
    assert run.error is None if error is None else error in run.error
    assert len(run.error or "") < 300


@pytest.mark.parametrize(("form", "wait"), [("seconds", 600), ("date", 600), ("huge", 86400)])
async def test_retry_after_is_honoured(tmp_path, endpoint, form, wait):
    date = formatdate(time.time() + 600, usegmt=True)
    header = {"seconds": "600", "date": date, "huge": "9" * 400}[form]
    endpoint.answers = [(429, {"Retry-After": header}, b"")]
    async with forwarding(tmp_path, url=endpoint.url) as (push, clock):
        await push(status())
        clock.advance(wait - 100)
        assert [run.state for run in await push()] == ["retrying"]
        clock.advance(101)
        assert [(run.state, run.attempt) for run in await push()] == [("succeeded", 2)]


async def test_an_endpoint_that_is_down_is_retried_without_naming_its_url(tmp_path):
    async with forwarding(tmp_path, url=f"http://127.0.0.1:{free_port()}/a-secret") as (push, _):
        [run] = await push(status())
    assert run.state == "retrying"
    assert "ConnectError" in run.error
    assert "a-secret" not in run.error


@pytest.mark.parametrize("states", [(), ("working",)])
async def test_a_forward_of_failures_gets_only_the_updates_that_it_names(
    tmp_path, endpoint, states
):
    endpoint.answers = [(422, {}, b"unknown order")]
    forwards = {
        "orders": Forward(url=endpoint.url, topic="refund"),
        "alerts": Forward(url=endpoint.url, failures=True, states=states),
    }
    async with open_app(Receiver(), str(tmp_path / "a.db"), forward=forwards) as r:
        await r.handle(status("without the topic"))
        await r.handle(status(), labels=TaskLabels(ref="order-17", topic="refund"))
        await r.handle(status("other", "working"))
    update, alert, *named = (body for _, body in endpoint.requests)
    assert tuple(body["update"]["state"] for body in named) == states
    assert (update["update"]["task_id"], update["topic"]) == ("t1", "refund")
    assert (alert["ref"], alert["task"]["id"], "update" in alert) == ("order-17", "t1", False)
    assert alert["failure"] == {
        "handler": "forward.orders",
        "state": "rejected",
        "error": "Reject: answered 422: unknown order",
        "task_id": "t1",
        "run_id": "2.1.forward.orders",
    }


async def test_a_forward_of_failures_posts_those_of_sends_too(tmp_path, endpoint):
    send = {"key": "k", "source": "default", "state": "refused", "ref": "r", "topic": None}
    send["error"] = "half an emoji: \ud83d"
    notice = Notice(
        task_key="k", id="k", kind="send_failure", source="default", payload=json.dumps(send)
    )
    forwards = {"alerts": Forward(url=endpoint.url, failures=True)}
    async with open_app(Receiver(), str(tmp_path / "a.db"), forward=forwards) as r:
        await r.ledger.db.write(lambda tx: r.ledger.commits.notify(tx, [notice]))
        await r.drain()
    assert [body for _, body in endpoint.requests] == [{"send": send, "ref": "r"}]
