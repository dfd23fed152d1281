"""Several dispatchers on one ledger, with different handlers or different versions of one."""

import asyncio
import runpy
from functools import partial
from pathlib import Path

import pytest

from receiver import Receiver, SetupError
from receiver.ledger.tasks.labels import TaskLabels
from tests.opened import open_app
from tests.support import status, until


def version(label, seen, app_name=None, **handlers):
    """Each handler takes the states given for its name."""
    app = Receiver(name=app_name)
    for name, states in handlers.items():

        def note(update, name):
            seen.append((label, name, update.task_id))

        app.on_status(*states, name=name)(partial(note, name=name))
    return app


async def test_a_new_handler_runs_for_pushes_to_the_old_process(ledger_url):
    seen = []
    async with (
        open_app(version("old", seen, kept=()), ledger_url) as old,
        open_app(version("new", seen, kept=(), added=()), ledger_url),
    ):
        await old.push(status())
        await until(lambda: old.has_runs(succeeded=2))
    assert ("new", "added", "t1") in seen
    assert sorted(name for _, name, _ in seen) == ["added", "kept"]


async def test_code_gets_only_the_states_that_it_subscribes_to(ledger_url):
    seen = []
    async with (
        open_app(version("old", seen, work=["completed"]), ledger_url) as old,
        open_app(version("new", seen, work=["failed"]), ledger_url) as new,
    ):
        for name, process in (("old", old), ("new", new)):
            for state in ("completed", "failed"):
                await process.push(status(f"{state} to {name}", state))
        await until(lambda: old.has_runs(succeeded=4))
    assert {(label, task.split()[0]) for label, _, task in seen} == {
        ("old", "completed"),
        ("new", "failed"),
    }


async def test_a_run_that_no_version_wants_is_held_and_blocks_nothing(ledger_url):
    seen = []
    async with open_app(version("old", seen, work=()), ledger_url, dispatch=False) as r:
        await r.push(status(state="working"))
    async with open_app(version("new", seen, work=["completed"]), ledger_url) as r:
        await r.handle(status())
        assert r.states() == ["held", "succeeded"]
        assert "no longer subscribes" in r.finished[0].error_text
    assert len(seen) == 1


async def test_a_process_without_handlers_keeps_no_run_waiting(ledger_url):
    seen = []
    async with open_app(version("sidecar", seen, work=()), ledger_url):
        pass
    async with open_app(Receiver(), ledger_url) as script:
        await script.handle(status("while it was down"))
        async with open_app(version("sidecar", seen, work=()), ledger_url) as sidecar:
            await sidecar.handle(status())
            assert await sidecar.counts() == {"succeeded": 2}


async def test_a_handler_misses_nothing_while_its_process_restarts_beside_older_code(ledger_url):
    seen = []
    new = version("new", seen, kept=(), added=())
    async with open_app(version("old", seen, kept=()), ledger_url) as old:
        async with open_app(new, ledger_url):
            pass
        await old.drain()
        await old.handle(status())
        async with open_app(new, ledger_url):
            await until(lambda: old.has_runs(succeeded=2))


async def test_a_removed_handler_gets_no_more_runs_once_its_process_has_ended(ledger_url):
    seen = []
    async with open_app(version("old", seen, kept=(), removed=()), ledger_url):
        pass
    async with open_app(version("new", seen, kept=()), ledger_url) as new:
        await new.handle(status())
        assert await new.counts() == {"succeeded": 1}


async def test_interrupted_runs_resume_together_and_alone_only_the_second_time(ledger_url):
    app, running, go = Receiver(), [], asyncio.Event()

    @app.on_status(backoff=10)
    async def work(run):
        running.append(run.attempt)
        await go.wait()

    for attempt in (1, 2):
        async with open_app(app, ledger_url, shutdown_grace=0) as r:
            if attempt == 1:
                await asyncio.gather(*(r.push(status(f"t{n}")) for n in range(20)))
            await until(lambda: running.count(attempt) == 20)  # noqa: B023
    async with open_app(app, ledger_url) as r:
        await r.drain()
        assert await r.counts() == {"retrying": 20}
        r.components.clock.advance(20)
        await r.push(status("fresh"))
        await until(lambda: r.has_runs(running=2, retrying=19))
        go.set()
        await r.drain()
        assert await r.counts() == {"succeeded": 21}


async def test_one_versions_backlog_does_not_hold_back_the_other(ledger_url):
    old, seen = Receiver(), []
    old.on_status("working", name="work")(asyncio.Event().wait)
    async with (
        open_app(old, ledger_url, concurrency=1, shutdown_grace=0) as a,
        open_app(version("new", seen, work=["completed"]), ledger_url, concurrency=2) as b,
    ):
        await asyncio.gather(*(a.push(status(f"w{n}", "working")) for n in range(10)))
        b.components.clock.advance(1)
        await asyncio.gather(*(b.push(status(f"c{n}")) for n in range(10)))
        await until(lambda: a.has_runs(succeeded=10, running=1, pending=9))


async def test_an_app_misses_nothing_while_it_restarts_beside_a_later_one(ledger_url):
    seen = []
    billing = version("billing", seen, "billing", bill=())
    audit = version("audit", seen, "audit", note=())
    async with open_app(billing, ledger_url):
        pass
    async with open_app(audit, ledger_url) as r:
        await r.handle(status())
    async with open_app(billing, ledger_url) as r:
        await r.drain()
    assert seen == [("audit", "note", "t1"), ("billing", "bill", "t1")]


async def test_a_retired_handler_gets_no_more_runs_and_keeps_those_that_it_has(ledger_url):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:
        async with open_app(version("gone", [], "gone", work=(), other=["failed"]), ledger_url):
            with pytest.raises(SetupError, match="a running process has the handler work"):
                await r.ledger.runs.retire("work")
        await r.push(status("before"))
        await r.ledger.runs.retire("work")
        await r.push(status("after"))
        assert await r.counts() == {"pending": 1}
        assert [each.name for each in await r.ledger.runs.handlers()] == ["other"]


async def test_a_handler_that_moves_to_another_app_leaves_no_old_version_behind(tmp_path):
    ledger = str(tmp_path / "a.db")
    for name, state in (("before", "working"), ("after", "completed")):
        async with open_app(version(name, [], name, work=[state]), ledger):
            pass
    async with open_app(version("other", [], "other", other=["failed"]), ledger) as r:
        await r.handle(status(state="working"))
        await r.handle(status())
        assert await r.counts() == {"pending": 1}


async def test_a_version_that_was_rolled_back_holds_back_no_run(ledger_url):
    seen = []
    async with open_app(version("old", seen, work=["completed"]), ledger_url) as old:
        async with open_app(version("new", seen, work=()), ledger_url):
            pass
        await old.drain()
        await old.handle(status(state="working"))
        await old.handle(status())
        assert await old.counts() == {"succeeded": 1}


@pytest.mark.parametrize(
    ("folder", "handlers", "expected"),
    [
        ("audit", ["note"], {"bill", "mail", "note"}),  # another app
        ("billing-v2", ["bill"], {"bill"}),  # a later release, in a folder of its own
        ("billing", ["charge"], {"charge"}),
    ],
)
async def test_a_handlers_py_retires_only_its_own_apps_handlers(
    ledger_url, tmp_path, folder, handlers, expected
):
    for place, names in (("billing", ["bill", "mail"]), (folder, handlers)):
        script = tmp_path / place / "handlers.py"
        script.parent.mkdir(exist_ok=True)
        script.write_text("from receiver import Receiver\napp = Receiver()")
        app = runpy.run_path(str(script), run_name="handlers")["app"]
        for name in names:
            app.on_status(name=name)(lambda: None)
        async with open_app(app, ledger_url) as opened:
            subscribed = {each.name for each in await opened.ledger.runs.handlers()}
    assert subscribed == expected


def test_an_app_has_its_modules_name_also_when_that_is_run_as_a_script(tmp_path):
    script = tmp_path / "shop.py"
    script.write_text("from receiver import Receiver\napp = Receiver()")
    assert runpy.run_path(str(script), run_name="__main__")["app"]._name == f"shop in {tmp_path}"
    assert Receiver()._name == f"{__name__} in {Path(__file__).parent}"
    with pytest.raises(SetupError, match="cannot name an app"):
        Receiver(name="")


async def test_a_late_topic_adds_no_second_run_for_a_handler_that_has_got_that_topic(ledger_url):
    seen = []
    for topic, state in ((None, "working"), ("billing", "completed")):
        app = Receiver()
        app.on_status(name="work", topic=topic)(lambda update: seen.append(update.state))
        async with open_app(app, ledger_url) as r:
            await r.handle(status(state=state), labels=TaskLabels(topic=topic))
            assert await r.counts() == {"succeeded": len(seen)}
    assert seen == ["working", "completed"]
