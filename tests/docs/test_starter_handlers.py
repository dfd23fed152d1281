"""The handlers in handlers/, tested the way a user would test their own."""

import json

import pytest

from handlers import app
from receiver import Part
from receiver.testing import Harness, artifact_update, status_update, task_snapshot
from tests.support import ROOT


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "output" / "default"


async def test_a_completed_tasks_artifacts_are_saved_whole(output):
    async with Harness(app) as harness:
        await harness.push(artifact_update("Hello, "))
        await harness.push(artifact_update("world", append=True, last_chunk=True))
        assert not output.exists()
        files = [Part(raw=b"%PDF", filename="../../bill.pdf"), Part(data={"total": 3})]
        await harness.push(task_snapshot("completed", artifacts={"bill": files}))
    saved = {path.name: path.read_bytes() for path in (output / "task-1").iterdir()}
    assert json.loads(saved.pop("bill.2.json")) == {"total": 3}
    assert saved == {"result.txt": b"Hello, world", "bill.1.pdf": b"%PDF"}


async def test_an_answer_without_an_artifact_is_saved(output):
    async with Harness(app) as harness:
        await harness.push(status_update("completed", "It is 42."))
    assert (output / "task-1.txt").read_text() == "It is 42."


async def test_progress_is_logged_neither_for_a_redelivery_nor_for_a_late_status():
    early, working = status_update("working", "10%"), status_update("working", "90%")
    async with Harness(app) as harness:
        first = await harness.push(working)
        await harness.push(working)
        await harness.push(early)
        assert [run.update_id for run in await harness.runs()] == [first.update]


async def test_the_pager_fails_once_and_then_succeeds():
    async with Harness(app, raise_errors=False) as harness:
        await harness.push(status_update("failed"))
        [run] = await harness.runs(handler="page_on_call")
    assert (run.state, run.attempt) == ("succeeded", 2)
    assert [type(error) for error in harness.errors] == [ConnectionError]


async def test_the_samples_run_once_however_often_they_are_replayed(output):
    async with Harness(app, raise_errors=False) as harness:
        await harness.replay(ROOT / "samples")
        runs = await harness.runs()
        again = await harness.replay(ROOT / "samples")
        assert {receipt.result for receipt in again} == {"duplicate"}
        assert await harness.runs() == runs
    assert {run.state for run in runs} == {"succeeded"}
    assert [path.read_text() for path in (output / "joke").iterdir()] == ["Well: haha!"]
