"""What recording decides about a task's runs: the grace for an ending, and the topic."""

import asyncio

import pytest

from receiver import Receiver
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.decode import decode
from tests.dedupe.story import bare, chunk
from tests.opened import open_app
from tests.support import artifact, encode, snapshot, status


def answering(**options):
    app, answers = Receiver(), []

    @app.on_status("completed", **options)
    async def answer(task):
        answers.append(task.text)

    return app, answers


def unmarked(text):
    payload = artifact(text=text)
    del payload["artifactUpdate"]["lastChunk"]
    return payload


@pytest.mark.parametrize(
    ("payloads", "waits"),
    [
        ([status()], True),
        ([artifact(text="a"), status()], True),
        ([unmarked("a"), chunk("b"), status(text="done")], True),
        ([artifact(last=True, generation=1), status(generation=3)], True),
        ([unmarked("a"), status()], False),
        ([artifact(text="a"), chunk("b", last=True), status()], False),
        ([chunk("b", last=True), artifact(text="a"), status()], False),
        ([status(text="done")], False),
        ([snapshot()], False),
    ],
)
async def test_an_ending_waits_only_if_its_result_may_be_on_its_way(tmp_path, payloads, waits):
    app, answers = answering()
    async with open_app(app, str(tmp_path / "a.db"), ending_grace=5) as r:
        for payload in payloads:
            await r.handle(payload)
        await r.advance(4.9)
        assert len(answers) == (not waits)
        await r.advance(0.2)
        assert len(answers) == 1


@pytest.mark.parametrize("together", [False, True], ids=["a commit each", "one commit"])
async def test_the_wait_ends_soon_after_the_late_artifacts(ledger_url, together):
    app, answers = answering()
    async with open_app(app, ledger_url, ending_grace=5) as r:
        payloads = [status(), artifact(text="a", last=True)]
        if together:
            await asyncio.gather(*map(r.push, payloads))
        else:
            for payload in payloads:
                await r.handle(payload)
        await r.advance(0.03)
        await r.handle(artifact(text="b", artifact_id="b", last=True))
        await r.advance(0.1)
    assert answers == ["a\nb"]


async def test_no_other_ending_waits(tmp_path):
    app, ended = Receiver(), []

    @app.on_status("completed", "failed")
    async def note(update):
        ended.append(update.task_id)

    async with open_app(app, str(tmp_path / "a.db"), ending_grace=5) as r:
        await r.push(status("replayed"), replay="r")
        await r.push(status("failed", "failed"))
        event = decode(encode(status("streamed")))
        await r.components.intake.receive(event, source="default", as_of=None, streamed=True)
        await r.drain()
    assert sorted(ended) == ["failed", "replayed", "streamed"]


async def test_the_first_value_of_each_label_stays(ledger_url):
    app = Receiver()
    async with open_app(app, ledger_url) as r:
        await r.push(bare("working"), labels=TaskLabels(ref="first"))
        await r.push(bare("working"), labels=TaskLabels(ref="second", topic="a\0"))
        await r.push(status(), labels=TaskLabels(topic="b"))
        task = await app.get_task("t1")
        exported = await anext(recordings := r.ledger.export.recordings())
        await recordings.aclose()
    assert (task.ref, task.topic) == (exported["ref"], exported["topic"]) == ("first", "a\0")


async def test_a_topic_that_arrives_late_still_reaches_its_handlers_once(ledger_url):
    app, answers = answering(topic="score")
    async with open_app(app, ledger_url) as r:
        await r.handle(status("other", text="no"), labels=TaskLabels(topic="other"))
        await r.handle(status(text="7"))
        assert answers == []
        for _ in range(2):
            await r.handle(status(text="7"), labels=TaskLabels(topic="score"))
    assert answers == ["7"]
