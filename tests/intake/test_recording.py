"""What recording keeps of a task besides its updates: its size, its times and its topics."""

import asyncio
from functools import partial

import pytest

from receiver import Receiver
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.decode import decode_value
from receiver.settings import Settings, Source
from tests.agents.scripted import ScriptedAgent, card, forever, result, stream
from tests.intake.embedded import embedded
from tests.opened import open_app
from tests.server.audit import rows
from tests.support import artifact, snapshot, status, until

WITH_AGENT = {"default": Source(agent="http://127.0.0.1:9")}  # which these tests never call
read = partial(asyncio.to_thread, rows)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(Settings, "max_task_bytes", 2000)


def test_the_limit_for_one_task_is_far_above_one_body():
    limits = [Settings(max_body_bytes=size).max_task_bytes for size in (1000, 2**24, 2**26)]
    assert limits == [2**28, 2**28, 2**30]


async def test_a_stream_that_never_ends_is_cut_off_and_overdue(ledger_url, small_limit):
    async with open_app(Receiver(), ledger_url, sources=WITH_AGENT) as r:

        def streamed(payload):
            event = decode_value(payload)
            return r.components.intake.receive(event, source="default", streamed=True)

        announced = []
        with r.ledger.changes.subscribe("deadlines", lambda: announced.append(True)):
            receipts = [await streamed(artifact(text="x" * 400, append=True)) for _ in range(6)]
        assert [each.result for each in receipts] == ["accepted"] * 3 + ["too_large"] * 3
        assert "2,000 bytes" in receipts[-1].reason
        assert announced
        query = "SELECT error, reconcile_at, deadline_at FROM ledger_tasks"
        assert await read(ledger_url, query) == [
            (receipts[-1].reason, None, r.components.clock.now())
        ]

        assert (await r.push(status())).result == "accepted"
        task = await r.ledger.tasks.load("default", "t1")
        assert (task.state, task.artifacts[0].text) == ("completed", "x" * 1200)
        assert (await read(ledger_url, query))[0][:2] == (receipts[-1].reason, None)


async def test_the_stream_of_a_task_that_is_too_large_is_closed_for_good(tmp_path, small_limit):
    agent, opened = ScriptedAgent(str(tmp_path / "receiver.db")), []
    working = snapshot("t", "working", at=1)

    async def answer(params):
        if agent.method != "SubscribeToTask":
            return result(working)
        opened.append(True)
        return stream(working, *[artifact("t", "x" * 400, append=True)] * 50, forever)

    async def overdue():
        return (task := await agent.task("t")).overdue and task

    agent.serve_card(card("streaming"))
    agent.answer = answer
    async with agent.open() as agents, agents.following():
        await agents.send("go", key="k")
        task = await until(overdue)
        await agent.push(status("t", at=2))
        ended = await agent.task("t")
    assert "2,000 bytes" in task.error
    assert (ended.state, ended.error, len(ended.text)) == ("completed", task.error, 1200)
    assert opened == [True]


async def test_a_push_beyond_the_limit_gets_413_but_a_duplicate_200(tmp_path, small_limit):
    async with embedded(ledger=str(tmp_path / "receiver.db")) as app:
        large = artifact(text="x" * 3000)
        payloads = [large, artifact(text="more", append=True), large, artifact("other")]
        answers = [await app.push(payload) for payload in payloads]
        assert [each.status_code for each in answers] == [202, 413, 200, 202]
        assert "limit of 2,000 bytes for one task" in answers[1].json()["detail"]
        assert (await app.ledger.reports.summary()).refused == 0


async def test_a_text_that_snapshots_repeat_counts_once(tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "max_task_bytes", 40_000)
    async with open_app(Receiver(), str(tmp_path / "receiver.db")) as r:
        for length in range(10_000, 10_020):
            receipt = await r.push(snapshot(state="working", artifacts={"a": "x" * length}))
            assert receipt.result == "accepted"


async def test_only_a_new_update_moves_updated_at(ledger_url):
    async with open_app(Receiver(), ledger_url) as r:
        clock, began = r.components.clock, r.components.clock.now()
        await r.push(status(state="working", at=1))
        for payload, moved in [
            (status(state="working", at=1), 0),
            (snapshot(state="working", at=1, metadata={"polled": 1}), 0),
            (status(at=2), 30),
        ]:
            clock.advance(10)
            await r.push(payload)
            assert await read(ledger_url, "SELECT updated_at FROM ledger_tasks") == [
                (began + moved,)
            ]


async def test_an_ending_and_a_new_question_are_announced(tmp_path):
    async with open_app(Receiver(), str(tmp_path / "receiver.db")) as r:
        announced = []
        with r.ledger.changes.subscribe("settled-default", lambda: announced.append(True)):
            await until(lambda: announced)  # a listener calls everybody when it begins
            for state, at, count in [
                ("working", 1, 0),
                ("input-required", 2, 1),
                ("input-required", 2, 0),
                ("completed", 3, 1),
                ("working", 4, 0),
            ]:
                announced.clear()
                await r.push(status(state=state, at=at))
                assert len(announced) == count


async def test_a_late_topic_adds_no_run_that_the_update_has(ledger_url):
    handled = []

    def app(**options):
        made = Receiver()

        @made.on_update(name="note", **options)
        async def note(update):
            handled.append(update.state)

        return made

    async with open_app(app(), ledger_url) as r:
        await r.handle(status(state="working"))
    async with open_app(app(topic="billing"), ledger_url) as r:
        await r.handle(status(), labels=TaskLabels(topic="billing"), replay="r")
    assert handled == ["working", "completed"]
