"""The harness in synchronous tests."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from asgiref.sync import async_to_sync

from receiver import Receiver, SetupError
from receiver.testing import Harness, status_update
from tests.ports import free_port


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Its own agent cannot be reached, and its own ledger is receiver.db in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    agent = f"http://127.0.0.1:{free_port()}"
    (tmp_path / "receiver.toml").write_text(f'[sources.default]\nagent = "{agent}"')
    return Receiver()


def test_plain_handlers_run_on_the_tests_thread_while_it_waits_for_them(app):
    threads = []

    @app.on_status("submitted", "completed")
    def note(task):
        threads.append(threading.current_thread())
        assert app.sync.get_task(task.id).ref == "order-17"

    with Harness(app) as harness:
        sent = app.sync.send("Score it", key="k", ref="order-17")
        assert app.sync.get_task(sent.task_id).state == "submitted"
        assert threads == []
        harness.sync.push(status_update("completed", task_id=sent.task_id), drain=False)
        app.sync.wait(sent, handled=True)
        assert threads == [threading.current_thread()] * 2
        assert [run.state for run in harness.sync.runs()] == ["succeeded"] * 2


def test_errors_are_raised_and_retries_follow_the_clock(app):
    attempts = []

    @app.on_status()
    def flaky(run):
        attempts.append(run.attempt)
        if run.attempt == 1:
            raise KeyError("order")

    with Harness(app) as harness:
        with pytest.raises(KeyError, match="order"):
            harness.sync.push(status_update("working"))
        with ThreadPoolExecutor() as other_thread:
            other_thread.submit(harness.sync.advance, 3600).result()
    assert attempts == [1, 2]


def test_a_lifespan_is_entered_and_left_by_one_task():
    async def lifespan():
        async with anyio.create_task_group():
            yield "pool"
        seen.append("closed")

    app, seen = Receiver(lifespan=lifespan), []

    @app.on_status()
    async def use(resources):
        seen.append(resources)

    with Harness(app) as harness:
        harness.sync.push(status_update("working"))
    assert seen == ["pool", "closed"]


def test_a_harness_that_fails_to_open_leaves_the_app_as_it_was(app):
    broken = Receiver(lifespan=lambda: 1 / 0)
    with pytest.raises(SetupError, match="ZeroDivisionError"), Harness(broken):
        pass
    with pytest.raises(SetupError, match="there is no ledger"):
        asyncio.run(broken.get_tasks())
    with pytest.raises(SetupError, match="not open"):
        Harness(app).sync.drain()


async def test_an_async_test_is_told_to_use_async_with(app):
    with pytest.raises(SetupError, match="async with Harness"), Harness(app):
        pass


def test_calls_go_to_the_harness_although_the_apps_own_ledger_is_open(app):
    app.sync.push_config(one_task=True)
    with Harness(app) as harness:
        app.sync.send("one", key="1")
        asyncio.run(app.send("two", key="2"))
        async_to_sync(app.send)("three", key="3")
        assert len(app.sync.get_tasks()) == 3
    assert [call.text for call in harness.sent] == ["one", "two", "three"]
    assert asyncio.run(app.get_tasks()) == []


def test_a_harness_outlasts_the_event_loop_that_opened_it(app, tmp_path, monkeypatch):
    monkeypatch.setattr("receiver.dispatch.dispatcher.LOCK_TIMEOUT", 0.05)  # for its last scan
    harness = async_to_sync(Harness(app).__aenter__)()
    async_to_sync(app.send)("one", key="1")
    app.sync.send("two", key="2")
    with pytest.raises(SetupError, match="write `with Harness"):
        async_to_sync(harness.push)(status_update("completed"))
    async_to_sync(harness.__aexit__)(None, None, None)
    assert [call.text for call in harness.sent] == ["one", "two"]
    assert [path.name for path in tmp_path.iterdir()] == ["receiver.toml"]
    gc.collect()  # asgiref's thread ends with the traceback of the error above
