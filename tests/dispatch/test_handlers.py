"""Registering handlers, what they are given, and the order in which they run."""

import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial

import pytest

from receiver import Receiver, ReceiverError, Router
from receiver.ledger.sends import tokens
from receiver.ledger.tasks.labels import TaskLabels
from receiver.settings import Source
from tests.opened import open_app
from tests.support import artifact, message, snapshot, status, until


def nothing():
    pass


def generator():
    yield


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (lambda app: app.on_status("complete"), "'complete' is not a state"),
        (lambda app: app.on_status(nothing), "on_status needs its parentheses"),
        (lambda app: app.on_artifact(nothing), "on_artifact needs its parentheses"),
        (lambda app: app.on_message(nothing), "on_message needs its parentheses"),
        (lambda app: app.on_update(nothing), "on_update needs its parentheses"),
        (lambda app: app.on_update("completed"), "by name only, not 'completed'"),
        (lambda app: app.on_update(name="x")(lambda tsak: None), "parameter tsak"),
        (lambda app: app.on_update(name="x")(lambda task, n=1: None), "n; .*functools.partial"),
        (lambda app: app.on_update(name="x")(lambda task, /: None), "task is passed by name"),
        (lambda app: app.include(app), "cannot include itself"),
        (lambda app: Receiver(lifespan=lambda host: None), "without parameters"),
        (lambda app: app.on_update()(lambda: None), "name="),
        (lambda app: app.on_update()(generator), "yields"),
        (lambda app: app.on_update(max_attempts=0)(nothing), "max_attempts"),
        (lambda app: app.on_update(timeout="5s")(nothing), "timeout"),
        (lambda app: app.on_update(retries=3)(nothing), "no option retries"),
        (lambda app: app.on_message()(app.on_update()(nothing)), "two handlers are named nothing"),
    ],
)
def test_a_mistake_fails_at_registration(register, cause):
    with pytest.raises(ReceiverError, match=cause):
        register(Receiver())


async def test_each_decorator_gets_its_updates_in_arrival_then_registration_order(ledger_url):
    app, router, seen = Receiver(), Router(), []

    def note(name):
        return lambda update: seen.append(f"{name}:{update.text}")

    app.on_status("working", name="working")(note("working"))
    app.on_status(name="late", include_stale=True)(note("late"))
    app.on_artifact(name="artifact")(note("artifact"))
    app.on_update(name="other", source="other")(note("other"))
    assert router.on_message()(nothing) is nothing
    router.on_update(name="all")(note("all"))
    app.include(router, prefix="billing")

    async with open_app(app, ledger_url, sources={"default": Source(), "other": Source()}) as r:
        await asyncio.gather(
            r.push(status(state="working", at=2, text="1")),
            r.push(artifact(text="2")),
            r.push(status(state="working", at=1, text="3")),
            r.push(message(text="4", taskId="t1")),
        )
        await r.drain()
    assert seen == [
        "working:1",
        "late:1",
        "all:1",
        "artifact:2",
        "all:2",
        "late:3",
        "all:3",
        "all:4",
    ]
    assert [each.handler for each in r.finished[-2:]] == ["billing.nothing", "billing.all"]


async def test_a_handler_gets_what_it_names(ledger_url):
    events, got = [], {}

    @asynccontextmanager
    async def lifespan():
        events.append("enter")
        yield "pool"
        events.append("exit")

    app = Receiver(lifespan=lifespan)

    @app.on_status("completed")
    def plain(resources, run, task, *, update):
        events.append("run")
        got.update(resources=resources, run=run, task=task, update=update)
        got["thread"] = threading.current_thread()

    odd = "t\x00\ud800\\u0041'"
    async with open_app(app, ledger_url) as r:
        token = tokens.token_hash(
            await r.ledger.tokens.issue("default", labels=TaskLabels(ref=odd))
        )
        history = [message()["message"]]
        body = snapshot(odd, artifacts={"a": odd}, history=history, metadata={"n": 10**400})
        receipt = await r.handle(body, token=token)
        assert (await r.push(status("another"), token=token)).result == "forbidden"
        assert await app.get_task("another") is None

    task = got["task"]
    assert events == ["enter", "run", "exit"]
    assert got["thread"] is not threading.current_thread()
    assert (got["resources"], got["run"].attempt, got["update"].id) == ("pool", 1, receipt.update)
    assert (task.id, task.ref, task.artifacts[0].text) == (odd, odd, odd)
    assert (task.state, task.history[0].id, task.metadata) == ("completed", "m1", {"n": 10**400})


async def test_a_task_that_was_handed_out_does_not_change_afterwards(ledger_url):
    app, tasks = Receiver(), []
    app.on_artifact(name="keep")(lambda task: tasks.append(task))
    async with open_app(app, ledger_url) as r:
        for text, append in [("a", False), ("\ud83d", True), ("\ude00", True), ("z", False)]:
            await r.handle(artifact(text=text, append=append))
            assert tasks[-1].artifacts[0].parts[-1].text == text
    assert [task.artifacts[0].text for task in tasks[::-1]] == ["z", "a😀", "a\ud83d", "a"]


async def test_a_message_without_a_task_runs_once_and_has_no_task(ledger_url):
    app, seen = Receiver(), []
    app.on_message(name="note")(lambda update, task: seen.append((update.task_id, task)))
    async with open_app(app, ledger_url) as r:
        results = [(await r.handle(message())).result for _ in range(2)]
    assert (results, seen) == (["accepted", "duplicate"], [(None, None)])


async def test_tasks_run_side_by_side_up_to_the_limit_and_each_one_at_a_time(ledger_url):
    app, running, peaks, order = Receiver(), set(), [], {}
    go = asyncio.Event()

    @app.on_status()
    async def work(update):
        assert update.task_id not in running
        running.add(update.task_id)
        peaks.append(len(running))
        await go.wait()
        order.setdefault(update.task_id, []).append(update.status.timestamp.second)
        running.remove(update.task_id)

    async with open_app(app, ledger_url, concurrency=4) as r:
        await asyncio.gather(
            *(r.push(status(f"t{n}", "working", at=at)) for at in range(3) for n in range(10))
        )
        await until(lambda: len(running) == 4)
        go.set()
        await r.drain()
    assert max(peaks) == 4
    assert order == {f"t{n}": [0, 1, 2] for n in range(10)}


async def test_a_retry_holds_back_only_its_own_handler_on_its_own_task(ledger_url):
    app, seen = Receiver(), []

    @app.on_status()
    async def flaky(update, run):
        if update.text == "1" and run.attempt == 1:
            raise ValueError
        seen.append(f"flaky:{update.text}")

    app.on_status(name="steady")(lambda update: seen.append(f"steady:{update.text}"))
    async with open_app(app, ledger_url) as r:
        for task, text in [("t1", "1"), ("t1", "2"), ("t2", "3")]:
            await r.handle(status(task, "working", text=text))
        assert seen == ["steady:1", "steady:2", "flaky:3", "steady:3"]
        await r.advance(1)
        assert seen[4:] == ["flaky:1", "flaky:2"]


async def test_a_process_without_the_handlers_still_records_their_runs(ledger_url):
    app, seen = Receiver(), []
    app.on_status(name="note")(lambda update: seen.append(update.task_id))
    async with open_app(app, ledger_url), open_app(Receiver(), ledger_url, dispatch=False) as other:
        await other.push(status())
        await until(lambda: seen == ["t1"])


async def test_runs_of_a_missing_handler_are_kept_and_hold_nobody_back(ledger_url):
    old, new = Receiver(), Receiver()
    old.on_status(name="gone")(nothing)
    new.on_status(name="kept")(nothing)
    async with open_app(old, ledger_url, dispatch=False) as r:
        await r.push(status(state="working"))
    async with open_app(new, ledger_url) as r:
        await r.handle(status())
        assert await r.counts() == {"pending": 1, "succeeded": 1}
    async with open_app(old, ledger_url) as r:
        await r.drain()
        assert await r.counts() == {"succeeded": 2}


async def test_a_reply_that_is_not_awaited_fails_the_attempt(tmp_path):
    app = Receiver()

    @app.on_status("input-required")
    def answer(run):
        run.reply("Plaid.")

    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.handle(status(state="input-required"))
    assert r.states() == ["retrying"]
    assert "was not awaited" in str(r.finished[0].error)


async def test_a_failing_lifespan_is_named(tmp_path):
    @asynccontextmanager
    async def lifespan():
        yield (tmp_path / "credentials.json").read_text()

    with pytest.raises(ReceiverError, match=r"lifespan.*FileNotFoundError.*credentials"):
        async with open_app(Receiver(lifespan=lifespan), str(tmp_path / "a.db")):
            pass


async def test_a_router_brings_the_handlers_that_it_gets_after_it_is_included(tmp_path):
    app, outer, inner = Receiver(), Router(), Router()
    app.include(outer, prefix="shop")
    outer.include(inner, prefix="billing")
    inner.on_status()(nothing)
    with pytest.raises(ReceiverError, match="cannot include itself"):
        inner.include(app)
    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.handle(status())
        for router in (app, inner):
            with pytest.raises(ReceiverError, match="before the Receiver is running"):
                router.on_status(name="late")(nothing)
    assert [each.handler for each in r.finished] == ["shop.billing.nothing"]


async def test_a_partial_keeps_the_arguments_that_it_has_bound(tmp_path):
    app, seen = Receiver(), []

    async def greet(update, greeting, resources):
        seen.append((update.task_id, greeting, resources))

    app.on_status(name="greet")(partial(greet, greeting="hi", resources="own"))
    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.handle(status())
    assert seen == [("t1", "hi", "own")]
