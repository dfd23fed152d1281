"""The dispatcher is woken by events. Its periodic scan is off here, so that it hides no miss."""

import asyncio
from contextlib import suppress

import pytest
from msgspec.structs import replace

from receiver import Receiver
from receiver.dispatch import dispatcher, local
from tests.opened import open_app
from tests.support import artifact, status, until


@pytest.fixture(autouse=True)
def no_periodic_scan(monkeypatch):
    monkeypatch.setattr(dispatcher, "_REVIEW_INTERVAL", 3600)


async def interrupt_twice(ledger_url, tasks):
    """Leave a run of the handler `work` on each task, which must be retried alone."""
    app = Receiver()
    app.on_status(name="work", backoff=0)(asyncio.Event().wait)
    async with open_app(app, ledger_url, shutdown_grace=0) as r:
        await asyncio.gather(*(r.push(status(task)) for task in tasks))
        await until(lambda: r.has_runs(running=len(tasks)))
    async with open_app(app, ledger_url, shutdown_grace=0) as r:
        await until(lambda: r.has_runs(running=len(tasks)))


async def test_an_isolated_run_starts_when_the_one_before_it_ends(ledger_url):
    await interrupt_twice(ledger_url, "abc")
    app, go = Receiver(), asyncio.Event()
    app.on_status("completed", name="work")(go.wait)
    async with open_app(app, ledger_url) as r:
        await until(lambda: r.has_runs(running=1, retrying=2))
        await r.push(status("unrelated", "working"))  # its commit finds nothing to start
        go.set()
        await until(lambda: r.has_runs(succeeded=3))


async def test_a_stuck_isolated_attempt_gives_up_its_slot(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_TIME_TO_STOP", 0.01)
    path = str(tmp_path / "a.db")
    await interrupt_twice(path, "ab")
    app, go = Receiver(), asyncio.Event()

    @app.on_status(timeout=0.01)
    async def work():
        while not go.is_set():
            with suppress(asyncio.CancelledError):
                await go.wait()

    async with open_app(app, path) as r:
        try:
            await until(lambda: r.has_runs(running=2))
        finally:
            go.set()


async def test_no_attempt_is_claimed_for_handlers_that_have_just_been_replaced(tmp_path):
    app, reviewing, go = Receiver(), asyncio.Event(), asyncio.Event()
    app.on_status(name="work")(lambda: None)
    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.drain()
        executor, review = r.components.dispatcher._executor, r.ledger.dispatchers.review

        async def slow_review():
            reviewing.set()
            await go.wait()
            return await review()

        r.ledger.dispatchers.review = slow_review
        executor.policies = {"work": replace(app.handlers["work"].policy, max_attempts=3)}
        executor.on_change()
        await reviewing.wait()
        for task in "abc":
            await r.push(status(task))
        go.set()
        await until(lambda: len(r.finished) == 3)
    assert [each.attempt for each in r.finished] == [1, 1, 1]


async def test_a_drain_returns_when_claiming_stops(tmp_path):
    app, go = Receiver(), asyncio.Event()
    app.on_status(name="work")(go.wait)
    async with open_app(app, str(tmp_path / "a.db")) as r:
        await r.push(status())
        await until(lambda: r.has_runs(running=1))
        draining = asyncio.create_task(r.drain())
        await asyncio.sleep(0.02)
        r.components.dispatcher.stop_claiming()
        go.set()
        await asyncio.wait_for(draining, 10)


async def test_an_isolated_run_without_a_slot_keeps_no_other_handler_waiting(ledger_url):
    await interrupt_twice(ledger_url, "abc")
    app, go = Receiver(), asyncio.Event()
    app.on_status("completed", name="work")(go.wait)
    app.on_artifact(name="other")(lambda: None)
    async with open_app(app, ledger_url, shutdown_grace=0) as r:
        await until(lambda: r.has_runs(running=1, retrying=2))
        r.components.clock.advance(1)
        await asyncio.gather(*(r.push(artifact(task)) for task in "abc"))
        await until(lambda: r.has_runs(running=1, retrying=2, pending=1, succeeded=2))


async def test_an_ended_attempt_wakes_the_process_that_has_the_tasks_next_run(ledger_url):
    one, other, go = Receiver(), Receiver(), asyncio.Event()
    one.on_status(name="first")(go.wait)
    other.on_status(name="second")(lambda: None)
    async with open_app(one, ledger_url) as r, open_app(other, ledger_url) as waiting:
        await asyncio.gather(r.drain(), waiting.drain())
        await r.push(status())
        await waiting.drain()
        go.set()
        await until(lambda: r.has_runs(succeeded=2))


async def test_outcomes_that_are_stored_one_by_one_start_the_runs_behind_them(ledger_url):
    app, go = Receiver(schema="CREATE TABLE IF NOT EXISTS done (a TEXT)"), asyncio.Event()

    @app.on_status(max_attempts=1)
    async def first(update, run):
        await go.wait()
        table = "missing" if update.task_id == "t0" else "done"
        run.write_on_success(f"INSERT INTO {table} VALUES ('a')")

    app.on_status(name="second")(lambda: None)
    async with open_app(app, ledger_url) as r:
        await asyncio.gather(*(r.push(status(f"t{n}")) for n in range(20)))
        await until(lambda: r.has_runs(running=20, pending=20))
        go.set()
        await until(lambda: r.has_runs(succeeded=39, failed=1))
