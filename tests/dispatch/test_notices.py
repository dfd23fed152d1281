"""`on_failure` and `on_overdue` runs, and routing by topic."""

import asyncio
import json

import pytest
from msgspec.structs import asdict

from receiver import Failure, Receiver, Reject, SetupError
from receiver.ledger.runs.manual import Selection
from receiver.ledger.tasks.labels import TaskLabels
from receiver.ledger.tasks.notice import Batch, Notice
from receiver.settings import Settings
from tests.opened import open_app
from tests.support import message, status, until


def alerting(**options):
    app, failures = Receiver(), []
    app.on_failure(name="alert", **options)(
        lambda failure, run: failures.append((failure, run.key))
    )
    return app, failures


async def raises():
    raise ValueError("boom")


async def rejects():
    raise Reject("no")


async def hangs():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("function", "options", "state", "error"),
    [
        (raises, {"max_attempts": 2, "backoff": 0}, "failed", "ValueError: boom"),
        (rejects, {}, "rejected", "Reject: no"),
        (
            hangs,
            {"at_most_once": True, "timeout": 0.01},
            "held",
            "TimeoutError: it ran for more than 0.01 s",
        ),
    ],
)
async def test_each_final_failure_is_reported_once(ledger_url, function, options, state, error):
    (app, failures), updates = alerting(), []
    app.on_status(name="work", **options)(function)
    app.on_update(name="all")(lambda update: updates.append(update.kind))
    async with open_app(app, ledger_url) as r:
        await r.handle(status())
        expected = Failure(
            handler="work", state=state, error=error, task_id="t1", run_id="1.1.work"
        )
        assert [failure for failure, _ in failures] == [expected]

        await r.ledger.manual.retry(Selection(handler="work"))
        await r.drain()
        assert len({key for _, key in failures}) == len(failures) == 2
        assert (await r.handle(message(taskId="t1"))).result == "accepted"
        assert (await app.get_task("t1")).state == "completed"
        assert [update.kind async for update in app.updates("t1")] == ["status", "message"]
    assert updates == ["status", "message"]


async def test_a_crash_is_reported_by_the_next_process(ledger_url):
    app, failures = alerting()
    app.on_status(name="pay", at_most_once=True)(hangs)
    async with open_app(app, ledger_url, shutdown_grace=0) as r:
        await r.push(status())
        await until(lambda: r.has_runs(running=1))
    async with open_app(app, ledger_url) as r:
        await r.drain()
    assert [(each.state, each.error[:11]) for each, _ in failures] == [("held", "Interrupted")]


async def test_a_failure_handlers_own_failure_raises_no_further_one(ledger_url):
    app, failures = alerting()
    app.on_failure(name="broken")(rejects)
    app.on_message(name="work")(rejects)
    async with open_app(app, ledger_url) as r:
        await r.handle(message())
        assert await r.counts() == {"rejected": 2, "succeeded": 1}
    assert [(each.handler, each.task_id) for each, _ in failures] == [("work", None)]


async def test_a_topic_routes_updates_and_failures(ledger_url):
    (app, failures), seen = alerting(topic="b"), []
    app.on_status(name="a", topic="a")(lambda task: seen.append(task.topic))
    app.on_status(name="any")(rejects)
    async with open_app(app, ledger_url) as r:
        for topic in ("a", "b", None):
            await r.handle(status(f"task-{topic}"), labels=TaskLabels(topic=topic))
    assert seen == ["a"]
    assert [each.task_id for each, _ in failures] == ["task-b"]


@pytest.mark.parametrize(
    ("decorator", "function"),
    [
        ("on_overdue", lambda update: None),
        ("on_failure", lambda update: None),
        ("on_update", lambda failure: None),
    ],
)
def test_a_parameter_of_another_decorator_fails_at_registration(decorator, function):
    with pytest.raises(SetupError, match="cannot fill the parameter"):
        getattr(Receiver(), decorator)(name="x")(function)


async def test_a_notice_without_a_task_gets_a_row_that_is_pruned(ledger_url):
    (app, failures), seen = alerting(), []
    app.on_batch_done(name="done", topic="nightly")(lambda batch: seen.append(batch))
    app.on_send_failure(name="unsent")(rejects)
    batch = Batch(name="b \ud83d", size=1, counts={"completed": 1})
    notices = [
        Notice(task_key=key, id=key, kind=kind, source="default", topic=topic, payload=payload)
        for key, kind, topic, payload in [
            ("a", "batch", "nightly", json.dumps(asdict(batch))),
            ("b", "batch", "unwanted", "{}"),
            ("c", "send_failure", None, "{}"),
        ]
    ]
    async with open_app(app, ledger_url) as r:
        await r.ledger.db.write(lambda tx: r.ledger.commits.notify(tx, notices))
        await until(lambda: r.has_runs(succeeded=2, rejected=1))
        assert seen == [batch]
        assert [(each.handler, each.task_id) for each, _ in failures] == [("unsent", None)]
        r.components.clock.advance(100)
        await r.ledger.retention.prune(Settings(keep_payloads=1))
        assert await r.counts() == {"succeeded": 1, "rejected": 1}
