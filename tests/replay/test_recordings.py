"""The recorded traffic and the edge cases, replayed twice, then exported and replayed again."""

import asyncio
import json
import re

from receiver import Receiver
from tests.cli.project import totals
from tests.support import DATA

HANDLERS = """
@app.on_update()
async def watch(update):
    said = None
    if update.kind == "status":
        said = update.state + (f": {update.text}" if update.text else "")
        said += " (stale)" * update.stale + " (ambiguous)" * update.ambiguous
    note(json.dumps([update.task_id, said]))
"""
EXPECTED = {
    folder / name: expected
    for folder in (DATA / "recordings", DATA / "cases")
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
}
TASK_IDS = {
    path: re.search(r'"(?:id|taskId|task_id)\\?": ?\\?"([^"\\]+)', path.read_text())[1]
    for path in EXPECTED
}


def load_tasks(ledger):
    async def load():
        app = Receiver(ledger=ledger)
        async with app.running(dispatch=False):
            return {path: await app.get_task(task_id) for path, task_id in TASK_IDS.items()}

    return asyncio.run(load())


def test_each_file_gives_its_expected_result_and_a_second_replay_adds_nothing(either):
    assert len(set(TASK_IDS.values())) == len(EXPECTED)
    either.handlers(HANDLERS)
    refused = sum(expected.get("refused", 0) for expected in EXPECTED.values())
    deliveries = sum(len(path.read_text().splitlines()) for path in EXPECTED)

    first = either.json("replay", *EXPECTED, code=1)
    assert (first["deliveries"], first["refused"]) == (deliveries, refused)
    seen = [json.loads(line) for line in either.notes]
    tasks = load_tasks(either.env["RECEIVER_LEDGER"])
    for path, expected in EXPECTED.items():
        task = tasks[path]
        statuses = [said for task_id, said in seen if task_id == task.id and said]
        assert statuses == expected["statuses"], path.name
        assert task.state == expected["state"], path.name
        assert {each.id: each.text for each in task.artifacts} == expected["artifacts"], path.name

    again = either.json("replay", *EXPECTED, code=1)
    assert again == totals(duplicates=deliveries - refused, refused=refused)
    assert len(either.notes) == len(seen) == either.json("status")["updates"]
    assert load_tasks(either.env["RECEIVER_LEDGER"]) == tasks


def test_an_export_gives_the_same_tasks_in_a_fresh_ledger(either):
    either.handlers("")
    either.json("replay", *EXPECTED, code=1)
    exported = either.run("export").stdout
    assert "sample-token" not in exported

    assert either.json("replay", "-", "--ledger", "fresh.db", input=exported)["refused"] == 0
    original = load_tasks(either.env["RECEIVER_LEDGER"])
    assert load_tasks(str(either.folder / "fresh.db")) == original
    assert either.json("replay", "-", input=exported)["accepted"] == 0
