"""Deadlines, fired by the background job on a real ledger."""

import asyncio
import socket
import sqlite3
import time
from contextlib import asynccontextmanager, closing

import pytest

from receiver import AgentError, Receiver
from receiver.intake.push import Push
from receiver.intake.spool import Spool
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.digest import task_key
from receiver.settings import Settings, Source
from receiver.util.clock import Clock
from tests.opened import StillClock, open_app
from tests.ports import free_port
from tests.support import encode, status, until


@pytest.fixture
def overdue(app):
    """The task id of each `on_overdue` run."""
    seen = []

    @app.on_overdue()
    async def note(task):
        assert task.overdue
        seen.append(task.id)

    return seen


def fire_due(opened):
    return opened.components.agents.scheduler("default").drain()


def working(opened, task_id, seconds):
    labels = TaskLabels(deadline_at=opened.ledger.clock.now() + seconds)
    return opened.push(status(task_id, "working", at=1), labels=labels)


@asynccontextmanager
async def with_job(app, ledger, **settings):
    settings = Settings(ledger=ledger, **settings)
    async with app._open(settings, dispatch=True, background=True) as components:
        yield components


async def test_only_unfinished_tasks_fire_and_each_once_over_restarts(app, overdue, ledger_url):
    kinds, clock = [], StillClock()
    app.on_update(name="log")(lambda update: kinds.append(update.kind))
    async with open_app(app, ledger_url, clock=clock) as opened:
        for task_id, seconds in [("late", 60), ("done", 60), ("later", 600)]:
            await working(opened, task_id, seconds)
        await opened.push(status("patient", "working"))
        await opened.handle(status("done", text="Done", at=2))
        assert await fire_due(opened) == pytest.approx(clock.now() + 60, abs=0.01)
    for seconds, expected in [(61, ["late"]), (0, ["late"]), (86400, ["late", "later"])]:
        clock.advance(seconds)
        async with open_app(app, ledger_url, clock=clock) as opened:
            await working(opened, "late", 1)  # a repeated send does not set a second deadline
            await fire_due(opened)
            await opened.drain()
            assert overdue == expected
    assert kinds == ["status"] * 5


async def test_racing_processes_fire_a_deadline_once(app, overdue, ledger_url):
    async with (
        open_app(app, ledger_url) as first,
        open_app(Receiver(), ledger_url, dispatch=False) as second,
    ):
        for number in range(10):
            await working(first, f"t{number}", 0)
        await asyncio.gather(*(fire_due(each) for each in (first, second, first)))
        await first.drain()
        assert sorted(overdue) == [f"t{number}" for number in range(10)]


async def test_an_overdue_task_can_still_end_and_its_notice_is_no_update(app, overdue, tmp_path):
    async with open_app(app, str(tmp_path / "receiver.db")) as opened:
        await working(opened, "t1", 0)
        await fire_due(opened)
        await opened.handle(status(text="Done", at=2))
        assert [update.state async for update in app.updates("t1")] == ["working", "completed"]
        assert (overdue, (await app.wait("t1")).text) == (["t1"], "Done")


async def test_the_job_wakes_for_earlier_deadlines_of_another_process(app, overdue, ledger_url):
    async with with_job(app, ledger_url), Receiver()._open(Settings(ledger=ledger_url)) as other:
        for number in range(21):
            labels = TaskLabels(deadline_at=time.time() + (0.2 if number else 3600))
            body = encode(status(f"t{number}", "working"))
            await other.intake.receive(body, source="default", labels=labels)
        await until(lambda: len(overdue) == 20)
    assert set(overdue) == {f"t{number}" for number in range(1, 21)}


async def test_the_agent_is_asked_once_more(app, overdue, agent, tmp_path):
    sources = {"default": Source(agent=agent.url, updates="poll")}
    async with open_app(app, str(tmp_path / "receiver.db"), sources=sources) as opened:
        done = await app.send("Hello", key="done", deadline=60)
        hung = await app.send([{"data": {"id": 13}}], key="hung", deadline=60)
        observer = Receiver(ledger=tmp_path / "observer.db", config=tmp_path / "receiver.toml")
        await observer.wait(await observer.track(done.task_id), timeout=60)
        assert (await app.get_task(done.task_id)).state != "completed"

        await opened.advance(61)
        await fire_due(opened)
        await opened.drain()
        assert overdue == [hung.task_id]
        assert (await app.get_task(done.task_id)).text == "You said: Hello"
        assert (await app.get_task(hung.task_id)).state == "working"  # nothing is cancelled


async def test_a_task_that_its_agent_lost_fires_without_a_deadline(app, overdue, agent, ledger_url):
    async with with_job(app, ledger_url, sources={"default": Source(agent=agent.url)}) as opened:
        await opened.intake.receive(encode(status("lost", "working")), source="default")
        assert (await opened.agents.reconcile_now()).gone == 1
        await until(lambda: overdue)
        with pytest.raises(AgentError, match="does not know the task"):
            await app.wait("lost", timeout=0)
    assert overdue == ["lost"]


async def test_an_agent_that_cannot_be_reached_has_missed_the_deadline(app, overdue, tmp_path):
    sources = {"default": Source(agent=f"http://127.0.0.1:{free_port()}")}
    async with open_app(app, str(tmp_path / "receiver.db"), sources=sources) as opened:
        await working(opened, "t1", 0)
        await fire_due(opened)
        await opened.drain()
    assert overdue == ["t1"]


async def test_a_silent_agent_delays_no_other_sources_deadline(app, overdue, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = {"sources": {"silent": Source(agent=url), "default": Source()}}
        async with with_job(app, str(tmp_path / "db"), agent_timeout=600, **settings) as opened:
            for source in ["silent"] * 20 + ["default"]:
                labels = TaskLabels(deadline_at=time.time())
                body = encode(status(f"{source}-{time.time_ns()}", "working"))
                await opened.intake.receive(body, source=source, labels=labels)
            await until(lambda: overdue)
            assert [task_id.split("-")[0] for task_id in overdue] == ["default"]


async def test_a_damaged_task_stops_no_other_deadline(app, overdue, tmp_path):
    ledger = str(tmp_path / "receiver.db")
    async with open_app(app, ledger, clock=Clock()) as opened:
        for task_id in ("damaged", "t1", "t2"):
            await working(opened, task_id, 0)
    with closing(sqlite3.connect(ledger)) as database, database:
        database.execute("UPDATE ledger_tasks SET memory = '[' WHERE task_id = 'damaged'")
    async with with_job(app, ledger, reconcile_concurrency=2):
        await until(lambda: len(overdue) == 2)
    assert sorted(overdue) == ["t1", "t2"]


async def test_a_process_that_lacks_a_source_does_not_block_its_deadlines(app, overdue, ledger_url):
    sources = {"default": Source(), "billing": Source()}
    async with with_job(Receiver(), ledger_url) as script:
        assert await script.ledger.roles.hold("maintenance")
        async with with_job(app, ledger_url, sources=sources) as opened:
            body, labels = encode(status("t1", "working")), TaskLabels(deadline_at=time.time())
            await opened.intake.receive(body, source="billing", labels=labels)
            await until(lambda: overdue)
    assert overdue == ["t1"]


async def test_a_task_whose_ending_is_in_the_spool_is_not_overdue(app, overdue, tmp_path):
    sources = {"default": Source(agent=f"http://127.0.0.1:{free_port()}")}
    async with open_app(app, str(tmp_path / "receiver.db"), sources=sources) as opened:
        await working(opened, "t1", 0)
        ending = Push(id="p", source="default", body=encode(status(text="Done", at=2)))
        await Spool(opened.components.settings.spool_path, 2**20).add(
            ending, task_key("default", "t1")
        )
        await fire_due(opened)
        await opened.drain()
        assert (overdue, (await app.get_task("t1")).state) == ([], "completed")
