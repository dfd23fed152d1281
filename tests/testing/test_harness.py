import asyncio
import json
import sys
import threading
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest

from receiver import Part, Receiver, Reject, RetryLater
from receiver.errors import InvalidPayload, SetupError
from receiver.testing import Harness, artifact_update, message, status_update, task_snapshot


@pytest.fixture
def app():
    return Receiver()


async def test_it_ignores_the_environment_the_file_and_the_apps_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECEIVER_LEDGER", "from-variable.db")
    monkeypatch.setenv("RECEIVER_CONCURRENCY", "not a number")
    (tmp_path / "receiver.toml").write_text("not toml")
    app, completed = Receiver(ledger="real.db"), status_update("completed")
    for _ in range(2):
        async with Harness(app) as harness:
            assert (await harness.push(completed)).result == "accepted"
    assert [path.name for path in tmp_path.iterdir()] == ["receiver.toml"]


async def test_the_builders_make_distinct_updates_in_order(app):
    seen = []
    app.on_update(name="log")(lambda update: seen.append((update.kind, update.text, update.stale)))
    async with Harness(app) as harness:
        await harness.push(status_update("working", "one"))
        await harness.push(json.dumps(status_update("working", "one")))
        await harness.push(artifact_update("Hel", name="greeting"))
        await harness.push(artifact_update([Part(text="lo"), Part(data={"n": 1})], append=True))
        await harness.push(message("aside"))
        await harness.push(task_snapshot("completed", artifacts={"notes": "none"}))
        task = await app.get_task("task-1")
    assert seen == [
        ("status", "one", False),
        ("status", "one", False),
        ("artifact", "Hel", False),
        ("artifact", "lo", False),
        ("message", "aside", False),
        ("artifact", "none", False),
        ("status", "", False),
    ]
    assert [artifact.text for artifact in task.artifacts] == ["Hello", "none"]


@pytest.mark.parametrize(("options", "expected"), [({}, "real"), ({"resources": None}, None)])
async def test_resources_stand_in_for_the_lifespan(options, expected):
    entered, seen = [], []

    @asynccontextmanager
    async def lifespan():
        entered.append(True)
        yield "real"

    app = Receiver(lifespan=lifespan)
    app.on_status("completed", name="use")(lambda resources: seen.append(resources))
    async with Harness(app, **options) as harness:
        await harness.push(status_update("completed"))
    assert (seen, bool(entered)) == ([expected], expected == "real")


async def test_a_handlers_error_is_raised_once_with_its_traceback(app):
    @app.on_status("completed")
    def refund():
        raise KeyError("order")

    async with Harness(app) as harness:
        with pytest.raises(KeyError, match="In handler refund, task 'task-1'") as raised:
            await harness.push(status_update("completed"))
        assert raised.traceback[-1].name == "refund"
        await harness.drain()
        assert harness.errors == [raised.value]


async def test_an_error_that_no_drain_saw_is_raised_at_the_end(app):
    started, release = asyncio.Event(), asyncio.Event()

    @app.on_status("completed")
    async def leave():
        started.set()
        await release.wait()
        sys.exit(3)

    with pytest.raises(RuntimeError, match="SystemExit"):
        async with Harness(app) as harness:
            await harness.push(status_update("completed"), drain=False)
            await started.wait()
            assert [run.state for run in await harness.runs()] == ["running"]
            release.set()


async def test_advance_makes_every_attempt_on_the_way(app):
    app.on_status("completed", name="doomed")(lambda: 1 / 0)
    async with Harness(app, raise_errors=False) as harness:
        await harness.push(status_update("completed"))
        await harness.advance(86400)
        [run] = await harness.runs(handler="doomed", state="failed", task_id="task-1")
    assert run.attempt == len(harness.errors) == 20


async def test_reject_and_retry_later_are_outcomes_and_time_is_exact(app):
    calls = []

    @app.on_status("completed")
    async def wait_then_refuse():
        calls.append(None)
        raise RetryLater(60) if len(calls) == 1 else Reject("too late")

    async with Harness(app) as harness:
        await harness.push(status_update("completed"))
        await harness.advance(59)
        assert len(calls) == 1
        await harness.advance(1)
        assert [run.state for run in await harness.runs()] == ["rejected"]
    assert harness.errors == []


async def test_query_reads_what_a_success_wrote():
    app = Receiver(schema="CREATE TABLE IF NOT EXISTS refunds (ref TEXT)")

    @app.on_status("completed")
    async def refund(task, run):
        run.write_on_success("INSERT INTO refunds VALUES (?)", (task.ref,))

    async with Harness(app) as harness:
        await harness.push(status_update("completed"), ref="order-17")
        assert harness.query("SELECT ref FROM refunds") == [("order-17",)]


async def test_what_is_said_to_agents_is_listed(app):
    @app.on_status("input-required", source="billing")
    async def confirm(task, run):
        await run.reply(f"Yes, {task.ref}")

    async with Harness(app) as harness:
        for _ in range(2):
            sent = await app.send("Refund it", key="k", source="billing", ref="order-17")
        for question in ("Sure?", "Really?"):
            asked = status_update("input-required", question, task_id=sent.task_id)
            await harness.push(asked, source="billing")
        await app.cancel(sent.task_id, source="billing")
        assert (await app.get_task(sent.task_id, source="billing")).state == "canceled"
    assert [(call.kind, call.text) for call in harness.sent] == [
        ("send", "Refund it"),
        ("reply", "Yes, order-17"),
        ("reply", "Yes, order-17"),
        ("cancel", ""),
    ]
    assert {(call.source, call.task_id) for call in harness.sent} == {("billing", "sent-1")}


async def test_mistakes_in_a_test_are_named(app, tmp_path):
    (tmp_path / "bad.jsonl").write_text(json.dumps(message("fine")) + '\n{"statusUpdate": {}}\n')
    with pytest.raises(SetupError, match="async with"):
        await Harness(app).drain()
    with pytest.raises(ValueError, match="'complete' is not a state"):
        status_update("complete")
    async with Harness(app) as harness:
        with pytest.raises(InvalidPayload, match="not JSON"):
            await harness.push(b"{")
        with pytest.raises(InvalidPayload, match=r"bad\.jsonl:2"):
            await harness.replay(tmp_path / "bad.jsonl")
        with pytest.raises(SetupError, match=r"sources=\['billing'\]"):
            await harness.push(message("hello"), source="billing")
        with pytest.raises(ValueError, match="no handler 'refnud'"):
            await harness.runs(handler="refnud")
    async with Harness(app, raise_errors=False) as harness:
        assert (await harness.push(b"{")).result == "invalid"


async def test_builders_take_text_timestamps_and_parts_in_a2a_json(app):
    content = ["a", Part(text="b"), {"data": {"n": 1}}, {"kind": "text", "text": "c"}]
    parts = [{"text": "a"}, {"text": "b"}, {"data": {"n": 1}}, {"text": "c"}]
    async with Harness(app) as harness:
        await harness.push(artifact_update(content))
        await harness.push(status_update("completed", content, timestamp="2026-05-04T11:00+02:00"))
        task = (await app.get_task("task-1")).to_dict()
    assert task["artifacts"][0]["parts"] == task["status"]["message"]["parts"] == parts
    assert task["status"]["timestamp"] == "2026-05-04T09:00:00Z"
    assert message({"text": "a"})["message"]["parts"] == [{"text": "a"}]
    with pytest.raises(ValueError, match="not a timestamp"):
        task_snapshot("working", timestamp="noon")
    with pytest.raises(InvalidPayload, match="needs one of text"):
        message([{"txet": "a"}])


async def test_a_default_timestamp_follows_one_of_the_present():
    async with Harness(Receiver()) as harness:
        await harness.push(status_update("working", timestamp=datetime.now(UTC)))
        (asked,) = (await harness.push(status_update("input-required"))).new
    assert not asked.stale


async def test_a_plain_handler_that_never_returns_does_not_hang_the_test(monkeypatch):
    monkeypatch.setattr("receiver.testing.harness._STUCK_HANDLER_WAIT", 0.05)
    app, release = Receiver(), threading.Event()
    app.on_status(name="hangs", timeout=0.05, max_attempts=1)(lambda: release.wait())
    async with Harness(app, raise_errors=False) as harness:
        try:
            with pytest.raises(TimeoutError, match="after its timeout"):
                await harness.push(status_update("completed"))
        finally:
            release.set()
