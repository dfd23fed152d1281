"""`wait`, `updates` and `get_tasks` on a real ledger."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from receiver import InvalidPayload, LedgerUnavailable, Receiver, Sent, SetupError
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.manual import Selection
from receiver.ledger.tasks.labels import TaskLabels
from receiver.ledger.tasks.reading import PAGE, TaskResults
from receiver.results import Results
from receiver.settings import Settings, Source
from receiver.util.clock import Clock
from tests.opened import open_app
from tests.support import artifact, environment, message, snapshot, status, until

TWO_SOURCES = {"default": Source(), "billing": Source()}


@pytest.fixture
def sqlite(tmp_path):
    return str(tmp_path / "receiver.db")


@pytest.fixture
def reads(monkeypatch):
    """The task key of each finished look at the ledger by a waiter."""
    keys, progress = [], TaskResults.progress

    async def counted(self, key, **options):
        try:
            return await progress(self, key, **options)
        finally:
            keys.append(key)

    monkeypatch.setattr(TaskResults, "progress", counted)
    return keys


async def start_waiting(work, reads):
    """A task for `work`, once it has looked at the ledger."""
    before = len(reads)
    task = asyncio.create_task(work)
    await until(lambda: len(reads) > before)
    return task


async def collect(updates):
    return [update async for update in updates]


async def test_wait_returns_at_the_ending_even_of_a_task_that_was_unknown(app, ledger_url, reads):
    async with open_app(app, ledger_url) as opened:
        waiting = await start_waiting(app.wait("t1"), reads)
        await opened.push(status(state="working", at=1))
        await opened.push(artifact(text="42", last=True))
        with pytest.raises(TimeoutError, match="after 0 s: task 't1' is working"):
            await app.wait("t1", timeout=0)
        assert not waiting.done()
        await opened.push(status(at=2))
        task = await waiting
        assert (task.state, task.text) == ("completed", "42")
        assert await app.wait(Sent("t1", None), timeout=0) == task


async def test_a_commit_by_another_process_wakes_a_waiter(app, forked, ledger_url, reads):
    server = forked(ledger=ledger_url)
    async with open_app(app, ledger_url, dispatch=False, clock=Clock()):
        waiting = await start_waiting(app.wait("t1", timeout=60), reads)
        streaming = await start_waiting(collect(app.updates("t1")), reads)
        server.push(status(state="working", at=1))
        server.push(status(text="Done", at=2))
        assert (await waiting).text == "Done"
        assert [update.state for update in await streaming] == ["working", "completed"]


async def test_idle_waiters_do_not_read_and_a_commit_wakes_only_its_own(app, sqlite, reads):
    async with open_app(app, sqlite) as opened:
        waiters = [asyncio.create_task(app.wait(f"t{number}")) for number in range(1000)]
        await until(lambda: len(reads) >= 1000)
        await asyncio.sleep(0.3)
        await opened.push(status("t7", text="Done"))
        assert (await waiters[7]).id == "t7"
        assert len(reads) < 1010
    errors = await asyncio.gather(*waiters, return_exceptions=True)
    assert sum(isinstance(error, LedgerUnavailable) for error in errors) == 999


async def test_many_calls_at_once_work_outside_running(ledger_url, reads):
    app = Receiver(ledger=ledger_url)
    async with open_app(Receiver(), ledger_url) as opened:
        waiters = [asyncio.create_task(app.wait(f"t{number}")) for number in range(150)]
        await until(lambda: len(reads) >= 150)
        waiters.pop().cancel()
        await asyncio.gather(*(opened.push(status(f"t{n}", text=str(n))) for n in range(149)))
        assert [task.text for task in await asyncio.gather(*waiters)] == [*map(str, range(149))]


async def test_handled_waits_through_a_retry(app, ledger_url, reads):
    booked = []

    @app.on_status("completed", backoff=10)
    async def book(run):
        if run.attempt == 1:
            raise ConnectionError
        booked.append(True)

    async with open_app(app, ledger_url) as opened:
        await opened.handle(status(text="Done"))
        assert (await app.wait("t1")).state == "completed"
        with pytest.raises(TimeoutError, match="its handlers have not finished"):
            await app.wait("t1", handled=True, timeout=0)
        waiting = await start_waiting(app.wait("t1", handled=True), reads)
        await opened.advance(60)
        await waiting
        assert booked


async def test_discarding_the_last_run_ends_a_wait_for_handlers(app, sqlite, reads):
    app.on_status("completed", name="doomed", backoff=10)(lambda: 1 / 0)
    async with open_app(app, sqlite) as opened:
        await opened.handle(status(text="Done"))
        waiting = await start_waiting(app.wait("t1", handled=True, timeout=30), reads)
        await opened.ledger.manual.discard(Selection(handler="doomed"))
        assert (await waiting).state == "completed"


async def test_an_ending_that_overtook_its_artifact_is_not_a_result_yet(app, ledger_url, reads):
    async with open_app(app, ledger_url, clock=Clock(), ending_grace=3600) as opened:
        await opened.push(status(), ref="order-7")
        with pytest.raises(TimeoutError, match="artifacts may still be on their way"):
            await app.wait("t1", timeout=0)
        waiting = await start_waiting(app.wait("t1"), reads)
        streaming = await start_waiting(collect(app.updates("t1")), reads)
        joining = await start_waiting(app.get_tasks(ref="order-7"), reads)
        await opened.push(artifact(text="42", last=True))
        assert (await waiting).text == "42"
        assert [update.kind for update in await streaming] == ["status", "artifact"]
        assert [task.text for task in await joining] == ["42"]


async def test_an_ending_without_any_result_is_returned_after_the_grace(app, sqlite):
    async with open_app(app, sqlite, clock=Clock(), ending_grace=0.2) as opened:
        await opened.push(status())
        assert (await app.wait("t1", timeout=30)).state == "completed"


async def test_get_tasks_waits_for_an_ending_of_a_source_that_its_settings_lack(sqlite, reads):
    settings = {"clock": Clock(), "ending_grace": 3600, "sources": TWO_SOURCES}
    async with open_app(Receiver(), sqlite, **settings) as opened:
        await opened.push(status(), source="billing", ref="order-7")
        joining = asyncio.create_task(Receiver(ledger=sqlite).get_tasks(ref="order-7"))
        await until(lambda: reads or joining.done())
        await opened.push(artifact(text="42", last=True), source="billing")
        assert [task.text for task in await joining] == ["42"]


async def test_get_tasks_waits_in_vain_only_once_for_each_source(sqlite, monkeypatch):
    async with open_app(Receiver(), sqlite, clock=Clock(), ending_grace=3600) as opened:
        for task_id in "abc":
            await opened.push(status(task_id))
    timeouts, outcome = [], Results.outcome

    async def without_delay(self, watched, *, timeout, handled):
        timeouts.append(timeout)
        return await outcome(self, watched, timeout=0, handled=handled)

    monkeypatch.setattr(Results, "outcome", without_delay)
    assert [task.id for task in await Receiver(ledger=sqlite).get_tasks()] == ["a", "b", "c"]
    assert [timeout > 0 for timeout in timeouts] == [True, False, False]


async def test_an_answer_without_a_task_reads_as_a_completed_one(app, sqlite):
    app.on_message(name="doomed", backoff=10)(lambda: 1 / 0)
    async with open_app(app, sqlite) as opened:
        [update] = (await opened.handle(message(text="Hello."))).new
        sent = Sent(None, None, update.message)
        task = await app.wait(sent, timeout=0)
        assert (task.id, task.state, task.text) == ("", "completed", "Hello.")
        assert await collect(app.updates(sent)) == [update]
        with pytest.raises(TimeoutError, match="handlers of the agent's message"):
            await app.wait(sent, handled=True, timeout=0)


async def test_a_wait_outlasts_an_outage(app, sqlite, monkeypatch):
    progress, failures = TaskResults.progress, [LedgerUnavailable("down")] * 2

    async def flaky(self, key, **options):
        if failures:
            raise failures.pop()
        return await progress(self, key, **options)

    async with open_app(app, sqlite) as opened:
        await opened.push(status(text="Done"))
        monkeypatch.setattr(TaskResults, "progress", flaky)
        with pytest.raises(TimeoutError, match="cannot be read: down"):
            await app.wait("t1", timeout=0)
        assert (await app.wait("t1")).text == "Done"


async def test_a_damaged_task_is_an_error_and_no_endless_wait(app, sqlite):
    async with open_app(app, sqlite) as opened:
        await opened.push(status(text="Done"))
    with closing(sqlite3.connect(sqlite)) as database, database:
        database.execute("UPDATE ledger_updates SET payload = '['")
    async with open_app(app, sqlite):
        for call in (app.wait("t1", timeout=30), collect(app.updates("t1"))):
            with pytest.raises(LedgerDamaged):
                await call


async def test_updates_go_on_after_an_id_and_across_pages(app, ledger_url):
    texts = [f"{number} " for number in range(2 * PAGE)]
    async with open_app(app, ledger_url) as opened:
        chunks = [artifact(text=text, append=text != "0 ") for text in texts]
        await asyncio.gather(*map(opened.push, chunks))
        await opened.push(snapshot(artifacts={"a": "".join(texts)}))
        updates = await collect(app.updates("t1"))
        assert [update.text for update in updates[: len(texts)]] == texts
        assert updates[-1].state == "completed"
        assert await collect(app.updates("t1", after=updates[2].id)) == updates[3:]
        assert await collect(app.updates("t1", after=updates[-1].id)) == []
        with pytest.raises(InvalidPayload, match="not an update of task 't1'"):
            await collect(app.updates("t1", after="no\0such"))


async def test_updates_of_a_growing_text_are_whole(app, sqlite):
    texts = ["word " * 100 * number for number in (1, 2, 3)]
    async with open_app(app, sqlite) as opened:
        first, *_ = [await opened.push(artifact(text=text)) for text in texts]
        await opened.push(snapshot(artifacts={"a": texts[-1]}))
        updates = await collect(app.updates("t1", after=first.update))
    assert [update.text for update in updates if update.kind == "artifact"] == texts[1:]


async def test_a_pruned_task_says_so_and_has_no_updates(app, sqlite):
    async with open_app(app, sqlite) as opened:
        receipt = await opened.handle(status(text="Done"))
        await opened.advance(8 * 86400)
        await opened.ledger.retention.prune(Settings())
        assert (await app.wait("t1", timeout=0)).pruned
        assert await collect(app.updates("t1", after=receipt.update)) == []


async def test_a_plain_handler_can_read_updates_on_its_own_loop(app, sqlite):
    seen = []

    @app.on_status("completed")
    def summarise(task):
        seen.extend(update.text for update in asyncio.run(collect(app.updates(task.id))))

    async with open_app(app, sqlite) as opened:
        await opened.push(status(state="working", text="Half", at=1))
        await opened.handle(status(text="Done", at=2))
    assert seen == ["Half", "Done"]


async def test_get_tasks_applies_every_filter(app, ledger_url):
    odd = "\0\ud800\\" + "".join(map(chr, range(0x4E00, 0x6000)))  # too long for an index entry
    tasks = [
        ("a", "default", "r", "score", "completed"),
        ("b", "billing", "r", "score", "working"),
        ("c", "default", "r", odd, "failed"),
        ("d", "default", odd, None, "working"),
        ("e", "default", odd + "x", None, "working"),
    ]

    async def ids(**filters):
        return "".join(task.id for task in await app.get_tasks(**filters))

    async with open_app(app, ledger_url, sources=TWO_SOURCES) as opened:
        for task_id, source, ref, topic, state in tasks:
            labels = TaskLabels(ref=ref, topic=topic)
            await opened.push(status(task_id, state, text="."), source, labels=labels)
        await opened.push(artifact("f"))
        assert await ids() == "abcdef"
        assert await ids(ref="r") == "abc"
        assert await ids(ref=odd) == "d"
        assert await ids(topic=odd) == await ids(ref="r", topic=odd) == "c"
        assert await ids(topic="score", source="billing") == await ids(source="billing") == "b"
        assert await ids(ref="r", state=["completed", "failed"]) == "ac"
        assert await ids(state="unknown") == "f"
        assert await ids(ref="") == await ids(state=[]) == ""


async def test_a_forgotten_source_is_named(app, sqlite):
    async with open_app(app, sqlite, sources=TWO_SOURCES) as opened:
        await opened.push(status(text="Done"), "billing")
        with capture_logs() as logged:
            assert await app.get_task("t1") is None
            assert await app.get_task("t2") is None
        [warning] = [line for line in logged if line["event"] == "task.other_source"]
        assert "pass source='billing'" in warning["hint"]
        for call in (app.wait("t1"), collect(app.updates("t1"))):
            with pytest.raises(SetupError, match="pass source='billing'"):
                await call
        # Two sources may use one id, so a caller who names the source means it.
        with pytest.raises(TimeoutError, match="pass source='billing'"):
            await app.wait("t1", source="default", timeout=0)
        assert (await app.wait(Sent("t1", None, source="billing"))).text == "Done"


async def test_wrong_arguments_are_named(app, sqlite):
    async with open_app(app, sqlite, sources=TWO_SOURCES):
        for call, error, text in [
            (app.wait(None), InvalidPayload, "a task id or the result of `send`, not None"),
            (app.wait(""), InvalidPayload, "a task id"),
            (app.wait("t1", timeout="5"), InvalidPayload, "timeout must be a number"),
            (app.wait("t1", timeout=float("nan")), InvalidPayload, "timeout must be a number"),
            (app.wait("t1", timeout=0), TimeoutError, "the ledger has no task 't1'"),
            (app.wait("t1", source="biling"), SetupError, "no source 'biling'"),
            (app.wait(Sent("t1", None), source="billing"), SetupError, "sent to the source"),
            (app.get_tasks(state="done"), InvalidPayload, "'done' is not a state"),
            (app.get_tasks(ref=7), InvalidPayload, "ref must be text"),
            (app.get_tasks(source="biling"), SetupError, "no source 'biling'"),
        ]:
            with pytest.raises(error, match=text):
                await call


LEAVES_EARLY = """
import asyncio
from receiver import Receiver

async def main():
    app = Receiver()
    updates = app.updates(await app.send([{"data": {"id": 13}}], key="k"))
    async for update in updates:
        if update.text:
            print(update.text)
            break

asyncio.run(main())
"""


def test_a_script_may_stop_reading_updates_and_exit(agent, tmp_path):
    command = [sys.executable, "-W", "error", "-c", LEAVES_EARLY]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout) == (0, "Scoring\n")
    assert "Error" not in done.stderr
