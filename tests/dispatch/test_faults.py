"""No error, in a handler or in the receiver, leaves a run `running` or harms another run."""

import asyncio
import pickle
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from receiver import Receiver, Reject, RetryLater, SetupError
from receiver.dispatch import local
from receiver.util.masking import credentials_in, masked
from tests.opened import open_app
from tests.support import status, until


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NoText(Exception):
    def __str__(self):
        raise SystemExit


class NoAnything(Exception):
    def __getattribute__(self, name):
        raise KeyError(name)


def raising(make_error, **options):
    app = Receiver()

    @app.on_status(**options)
    async def work(update):
        if update.task_id == "bad":
            raise make_error()

    return app


@pytest.mark.parametrize("kind", [NoAttributes, NoText, NoAnything])
async def test_an_exception_that_cannot_be_formatted_fails_its_attempt(ledger_url, kind):
    async with open_app(raising(kind, max_attempts=1), ledger_url) as r:
        await r.handle(status("bad", "working"))
        await r.handle(status("bad"))
        assert await r.counts() == {"failed": 2}
        timeline = await r.ledger.reports.timeline("default", "bad")
    [failure] = timeline.updates[0].runs[0].failures
    assert failure.error.startswith(kind.__name__)
    assert "in work" in failure.traceback


async def test_an_error_of_the_executor_fails_its_attempt(tmp_path, monkeypatch):
    async def broken(*_):
        raise RuntimeError("a bug")

    async with open_app(raising(ValueError), str(tmp_path / "a.db")) as r:
        with monkeypatch.context() as patch:
            patch.setattr(local.LocalExecutor, "execute", broken)
            await r.handle(status())
        await r.advance(1)
    assert r.states() == ["retrying", "succeeded"]


@pytest.mark.parametrize(
    ("errors", "state", "delay"),
    [
        ([Reject("no")], "rejected", None),
        ([ValueError(), Reject("no")], "rejected", None),
        ([RetryLater(5), RetryLater(60)], "retrying", 60),
        ([RetryLater(5), ValueError()], "held", None),
    ],
)
async def test_reject_and_retry_later_count_inside_task_groups(tmp_path, errors, state, delay):
    app = Receiver()

    async def fail(error):
        raise error

    async def inner():
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    @app.on_status(at_most_once=True)
    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(inner())

    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.handle(status())
        [run] = (await r.ledger.reports.runs()).items
        assert run.state == state
        assert delay is None or run.due_at == r.components.clock.now() + delay


def test_the_errors_of_handlers_can_cross_a_process_pool():
    later, reject = pickle.loads(pickle.dumps([RetryLater(7), Reject("no")]))
    assert (later.seconds, str(later), str(reject)) == (7, "postponed for 7 s", "no")


async def test_a_damaged_page_fails_the_same_pushes_in_a_batch_as_alone(tmp_path):
    path, tasks = tmp_path / "a.db", [f"t{n}" for n in range(1000)]
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await asyncio.gather(*(r.push(status(task)) for task in tasks))
    with closing(sqlite3.connect(path)) as connection:
        [(root,)] = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'sqlite_autoindex_ledger_tasks_1'"
        )
        [(size,)] = connection.execute("PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((root - 1) * size + 8)  # where an interior page names its last child
        file.seek((int.from_bytes(file.read(4)) - 1) * size)
        file.write(b"\xff" * size)

    async def failing(r, chosen):
        results = await asyncio.gather(*(r.push(status(t)) for t in chosen), return_exceptions=True)
        return {t for t, each in zip(chosen, results, strict=True) if isinstance(each, Exception)}

    async with open_app(Receiver(), str(path), dispatch=False) as r:
        alone = set().union(*[await failing(r, [task]) for task in tasks[:200]])
        assert 0 < len(alone) < 50
        assert await failing(r, tasks[:200]) == alone


async def test_a_handlers_changes_reach_neither_its_retry_nor_another_handler(ledger_url):
    app, seen = Receiver(), []

    def spoil(update, task):
        for artifact in (update.artifact, task.artifacts[0]):
            seen.append(list(artifact.parts[0].data["items"]))
            artifact.parts[0].data["items"].append("spoiled")
        if len(seen) == 2:
            raise ValueError

    app.on_artifact(name="first")(spoil)
    app.on_artifact(name="second")(spoil)
    artifact = {"artifactId": "a", "parts": [{"data": {"items": [1]}}]}
    async with open_app(app, ledger_url) as r:
        await r.handle({"artifactUpdate": {"taskId": "t1", "artifact": artifact}})
        await r.advance(1)
    assert seen == [[1]] * 6


async def test_handlers_that_swallow_cancellation_are_reported_and_free_their_slots(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(local, "_TIME_TO_STOP", 0.01)
    app, go = Receiver(), asyncio.Event()

    @app.on_status("working", timeout=0.01)
    async def deaf():
        while not go.is_set():
            with suppress(asyncio.CancelledError):
                await go.wait()

    app.on_status("completed", name="other")(go.set)
    async with open_app(app, str(tmp_path / "a.db"), concurrency=2) as r:
        await asyncio.gather(*(r.push(status(task, "working")) for task in "ab"))
        await until(lambda: r.has_runs(running=2))
        await r.push(status("c"))
        await until(lambda: r.has_runs(succeeded=3))
    assert "run.stuck" in capsys.readouterr().err


async def test_setting_the_clock_back_delays_no_run(ledger_url):
    app = raising(ValueError, backoff=60)
    async with open_app(app, ledger_url) as r:
        await r.handle(status("bad"))
        await r.ledger.manual.pause("work")
        await r.handle(status("pending"))
        await r.advance(-3600)
        await r.ledger.manual.resume("work")
        await r.drain()
        assert r.states() == ["retrying", "succeeded"]
        await r.advance(60)
        assert r.states()[2:] == ["retrying"]


async def test_reading_in_the_wrong_folder_creates_no_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = Receiver()
    for call in (app.get_task("t"), app.get_tasks(), app.wait("t"), anext(app.updates("t"))):
        with pytest.raises(SetupError, match="there is no ledger at"):
            await call
    assert list(tmp_path.iterdir()) == []


def test_only_what_may_be_secret_is_masked():
    headers = {
        "X-Version": "1",
        "Accept": "application/json",
        "X-Api-Key": "42",
        "X-Shop": "a-long-value",
        "Authorization": "Bearer abc",
    }
    text = "error 1001 in v 1: 42, not 1042; application/json; a-long-values; Bearer abc"
    expected = "error 1001 in v 1: ***, not 1042; application/json; ***s; Bearer ***"
    assert masked(text, credentials_in(headers)) == expected


@pytest.mark.parametrize("way", ["to_thread", "own pool", "child task", "given up"])
async def test_an_attempt_has_not_ended_while_its_thread_runs(tmp_path, monkeypatch, way):
    monkeypatch.setattr(local, "_TIME_TO_STOP", 0.01)
    app, go, effects = Receiver(), threading.Event(), []

    def effect(attempt):
        effects.append(f"began {attempt}")
        go.wait(30)
        effects.append(f"ended {attempt}")

    @app.on_status(timeout=0.05, backoff=0, max_attempts=2)
    async def work(run):
        if run.attempt == 2:
            effects.append("retried")
            return
        if way == "own pool":
            thread = asyncio.get_running_loop().run_in_executor(pool, effect, run.attempt)
        elif way == "to_thread":
            thread = asyncio.to_thread(effect, run.attempt)
        else:
            thread = asyncio.create_task(asyncio.to_thread(effect, run.attempt))
        while way == "given up" and not thread.done():
            await asyncio.sleep(0)
            if effects:
                thread.cancel()
        await thread

    with ThreadPoolExecutor() as pool:
        async with open_app(app, str(tmp_path / "a.db")) as r:
            await r.push(status())
            try:
                assert not await r.components.dispatcher.drain(patience=0)
                assert effects == ["began 1"]
            finally:
                go.set()
            await r.drain()
    assert effects == ["began 1", "ended 1", "retried"]


async def test_a_handler_that_cancels_its_own_task_later_loses_no_outcome(tmp_path):
    app = Receiver()

    @app.on_status()
    async def work():
        asyncio.current_task().cancel()

    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.handle(status())
    assert r.states() == ["succeeded"]
