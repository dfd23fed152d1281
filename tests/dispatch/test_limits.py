"""A handler's concurrency, rate and pause, and fair turns between handlers."""

import asyncio
from collections import Counter
from itertools import pairwise

import pytest

from receiver import Receiver, SetupError
from tests.opened import StillClock, open_app
from tests.support import eventually, status, until


def push_many(r, count, state="completed", prefix="t"):
    return asyncio.gather(*(r.push(status(f"{prefix}{n}", state)) for n in range(count)))


@pytest.mark.parametrize(
    "option",
    [
        {"rate": 5},
        {"rate": "5"},
        {"rate": "0/s"},
        {"rate": "5/fortnight"},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"concurrency": True},
        {"topic": 7},
    ],
    ids=str,
)
def test_a_wrong_limit_fails_at_registration(option):
    with pytest.raises(SetupError, match=f"handler x: {next(iter(option))} must be"):
        Receiver().on_status(name="x", **option)(lambda: None)


async def test_runs_that_wait_for_concurrency_use_no_attempt_slot_or_timeout(ledger_url):
    app, go = Receiver(), asyncio.Event()
    app.on_status("working", name="limited", concurrency=2, max_attempts=1)(go.wait)
    app.on_status("completed", name="free")(lambda: None)
    async with open_app(app, ledger_url, concurrency=3) as r:
        await push_many(r, 20, "working")
        await push_many(r, 20)  # the same tasks, of which two are busy
        await until(lambda: r.has_runs(running=2, succeeded=18, pending=20))
        go.set()
        await r.drain()
    assert Counter((each.state, each.attempt) for each in r.finished) == {("succeeded", 1): 40}


async def test_concurrency_holds_over_replicas(postgres_url):
    running, peaks, by_replica, go = set(), [], Counter(), asyncio.Event()

    def replica(name):
        app = Receiver()

        @app.on_status(concurrency=3)
        async def work(update):
            running.add(update.task_id)
            peaks.append(len(running))
            await go.wait()
            await asyncio.sleep(0.005)
            running.remove(update.task_id)
            by_replica[name] += 1

        return open_app(app, postgres_url, concurrency=2)

    async with replica("a") as a, replica("b") as b:
        await asyncio.gather(push_many(a, 40, prefix="a"), push_many(b, 40, prefix="b"))
        await until(lambda: len(running) >= 3)  # which is more than one replica has slots for
        go.set()
        await until(lambda: a.has_runs(succeeded=80))
    assert (max(peaks), len(peaks), by_replica.keys()) == (3, 80, {"a", "b"})


async def test_a_rate_is_spread_evenly_over_processes(ledger_url):
    clock, starts = StillClock(), []

    def process():
        app = Receiver()
        app.on_status(name="work", rate="4/s")(lambda: starts.append(clock.now()))
        return open_app(app, ledger_url, clock=clock)

    async with process() as a, process() as b:
        await asyncio.gather(push_many(a, 3, prefix="a"), push_many(b, 3, prefix="b"))
        for step in range(1, 13):
            await asyncio.gather(a.drain(), b.drain())
            assert len(starts) == (step + 1) // 2
            clock.advance(0.125)
    assert [later - earlier for earlier, later in pairwise(starts)] == [0.25] * 5


async def test_a_rate_holds_when_the_replicas_clocks_differ(postgres_url):
    starts = []

    def replica():
        app = Receiver()
        app.on_status(name="work", rate="1/s")(lambda: starts.append(1))
        return open_app(app, postgres_url)

    async with replica() as behind, replica() as ahead:
        await ahead.advance(5)
        for n in range(3):
            await ahead.handle(status(f"a{n}"))
            await behind.handle(status(f"b{n}"))
    assert len(starts) == 1


async def test_an_idle_time_saves_up_no_burst(ledger_url):
    app = Receiver()
    app.on_status(name="work", rate="60/m")(lambda: None)
    async with open_app(app, ledger_url) as r:
        await r.handle(status("first"))
        await r.advance(3600)
        await push_many(r, 5)
        await r.drain()
        assert await r.counts() == {"succeeded": 2, "pending": 4}
        assert r.components.dispatcher.next_due_at == r.components.clock.now() + 1


async def test_a_pause_outlasts_a_restart_and_holds_back_only_its_handler(ledger_url):
    app, seen = Receiver(), []
    for name in ("paused", "other"):
        app.on_status(name=name)(lambda update, run: seen.append(update.state))
    async with open_app(app, ledger_url) as r:
        await r.ledger.manual.pause("paused")
        await r.handle(status(state="working"))
    async with open_app(app, ledger_url) as r:
        await r.handle(status())
        assert await r.counts() == {"pending": 2, "succeeded": 2}
        assert [(each.name, each.paused) for each in await r.ledger.runs.handlers()] == [
            ("paused", True),
            ("other", False),
        ]
        async with open_app(Receiver(), ledger_url, dispatch=False) as operator:
            await operator.ledger.manual.resume("paused")
        await until(lambda: r.has_runs(succeeded=4))
    assert seen == ["working", "completed"] * 2


@pytest.mark.parametrize("slots", [1, 4])
async def test_a_backlog_does_not_starve_another_handler(ledger_url, slots):
    app, permits = Receiver(), asyncio.Semaphore(0)
    app.on_status("working", name="slow")(permits.acquire)
    app.on_status("completed", name="quick")(lambda: None)
    async with open_app(app, ledger_url, concurrency=slots) as r:
        await push_many(r, 30, "working")
        await until(lambda: r.has_runs(running=slots, pending=30 - slots))
        r.components.clock.advance(1)
        await r.push(status("unrelated"))
        permits.release()
        await until(lambda: len(r.finished) == 2)
        assert [each.handler for each in r.finished] == ["slow", "quick"]
        for _ in range(29):
            permits.release()
        await r.drain()


def test_the_commands_pause_resume_and_retire(forked):
    handlers = """
    from receiver import Receiver

    app = Receiver()
    app.on_status(name="work")(lambda: open("ran", "x").close())
    """
    running = forked(handlers)
    assert running.json("pause", "work") == {"handler": "work", "paused": True, "running": 0}
    running.push(status())
    assert [run["state"] for run in running.json("runs")] == ["pending"]
    misspelt = running.cli("resume", "wrok")
    assert (misspelt.returncode, "the handlers are work" in misspelt.stderr) == (2, True)
    assert running.cli("resume", "work").stdout == "work is running.\n"
    eventually((running.folder / "ran").exists)
    assert running.stop() == 0
    assert running.json("retire", "work") == {"handler": "work", "retired": True}
