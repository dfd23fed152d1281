"""Loading tasks: each reader's own copy, the cache, growing texts, and damaged rows."""

import asyncio
import copy
import json
import pickle
import sqlite3
from contextlib import closing
from typing import Any

import msgspec
import pytest

from receiver import Receiver
from receiver.errors import LedgerDamaged
from receiver.ledger.tasks.cache import TaskCache
from tests.dedupe.story import bare, chunk, whole
from tests.dedupe.test_recorded_traffic import listening
from tests.opened import open_app
from tests.support import artifact, message, snapshot, status


def with_data():
    parts = [{"data": {"items": [1]}, "metadata": {"m": [1]}}, {"text": "x"}]
    said = {"messageId": "m", "role": "agent", "parts": parts, "metadata": {"m": [1]}}
    payload = snapshot(history=[said], metadata={"m": [1]})
    payload["task"]["status"]["message"] = said
    payload["task"]["artifacts"] = [{"artifactId": "a", "parts": parts, "metadata": {"m": [1]}}]
    return payload


async def test_no_change_to_a_task_reaches_a_retry_or_another_handler(ledger_url):
    app, seen = Receiver(), []

    async def spoil(task, run):
        seen.append(msgspec.json.encode([task.to_dict(), task.data]))
        task.metadata["m"].append(2)
        for holder in (task.artifacts[0], task.history[-1], task.status.message):
            holder.metadata["m"].append(2)
            holder.parts[0].data["items"].append(2)
            assert next(iter(holder.parts)).data == {"items": [1, 2]}
            for part in msgspec.convert(holder.parts, list[Any]):
                part.metadata["mine"] = True
        task.data["items"].append(2)
        if run.attempt == 1:
            raise RuntimeError("again")

    app.on_status("completed", name="one")(spoil)
    app.on_status("completed", name="other")(spoil)
    async with open_app(app, ledger_url) as r:
        await r.handle(with_data())
        await r.advance(3600)
        assert await r.counts() == {"succeeded": 2}
    assert seen == [seen[0]] * 4


async def test_a_task_can_be_encoded_copied_and_pickled(tmp_path):
    async with open_app(Receiver(), str(tmp_path / "a.db"), dispatch=False) as r:
        await r.push(with_data())
        task, *unread = [await r.ledger.tasks.load("default", "t1") for _ in range(5)]
    decoded = msgspec.json.decode(msgspec.json.encode(unread.pop()), type=type(task))
    assert decoded.to_dict() == task.to_dict()
    assert msgspec.to_builtins(unread.pop())["artifacts"][0]["parts"][1]["text"] == "x"
    assert pickle.loads(pickle.dumps(unread.pop())) == copy.deepcopy(unread.pop()) == task
    assert type(task.history) is type(task.artifacts[0].parts) is tuple


async def test_a_task_stays_as_it_was_loaded(tmp_path):
    async with open_app(Receiver(), str(tmp_path / "a.db"), dispatch=False) as r:
        tasks = []
        for payload in (artifact(text="a"), chunk("b"), message(taskId="t1"), whole("new")):
            await r.push(payload)
            tasks.append(await r.ledger.tasks.load("default", "t1"))
    parts = [[part.text for part in task.artifacts[0].parts] for task in tasks]
    assert parts == [["a"], ["a", "b"], ["a", "b"], ["new"]]
    assert [len(task.history) for task in tasks] == [0, 0, 1, 1]


def test_a_full_cache_still_serves_the_tasks_that_fit():
    cache, hits = TaskCache(max_bytes=90), 0
    for key in "0123456789" * 10:
        hits += cache.take(key) is not None
        cache.put(key, key, size=10, ended=False)
    assert hits > 70


def test_the_cache_lets_idle_and_ended_tasks_go():
    now = [0]
    cache = TaskCache(now=lambda: now[0])
    cache.put("idle", 1, size=1, ended=False)
    now[0] = 3600
    cache.put("busy", 1, size=1, ended=False)
    for number in range(1000):
        cache.put(str(number), 1, size=1, ended=True)
    assert [cache.take(key) for key in ("idle", "busy", "0", "999")] == [None, 1, None, 1]


async def read_chains(tx, seqs):
    return [await tx.run("payload_chain", task=1, seq=seq) for seq in seqs]


def growing(count):
    return [
        "".join(f"{n:04} é😀 and so on, and so on. " for n in range(end)) for end in range(1, count)
    ]


@pytest.mark.parametrize(
    "build",
    [
        whole,
        lambda text: whole(text[:25], text[25:]),
        lambda text: bare("working", text=text, at=len(text) // 30),
    ],
    ids=["one part", "two parts", "statuses"],
)
async def test_a_growing_text_is_stored_once_and_read_whole(ledger_url, build):
    texts = [*growing(80), "Something else " * 30, growing(80)[-1] + "\ud83d"]
    app, seen = listening()
    async with open_app(app, ledger_url) as r:
        receipts = [await r.push(build(text)) for text in texts[:8]]
        for start in range(8, len(texts), 10):  # and then several in each commit
            receipts += await asyncio.gather(*(r.push(build(t)) for t in texts[start : start + 10]))
        await r.drain()
        assert seen["t1"] == [update for receipt in receipts for update in receipt.new]
        assert [update.text for update in seen["t1"] if update.text] == texts
        assert (await app.get_task("t1")).text == texts[-1]
        exported = json.dumps([each async for each in r.ledger.export.recordings()])
        assert json.dumps(texts[70][25:])[1:-1] in exported
        chains = await r.ledger.db.read(lambda tx: read_chains(tx, range(1, len(texts))))
    stored = {seq: payload for chain in chains for seq, payload in chain}
    assert sum(map(len, stored.values())) < sum(map(len, texts)) / 2
    assert max(map(len, chains)) < 40


async def test_a_text_that_grows_after_its_start_was_erased_is_stored_whole(ledger_url):
    app, texts = Receiver(), growing(30)
    async with open_app(app, ledger_url) as r:
        await r.push(whole(texts[-2]))
        await app.erase(task_id="t1")
        await r.push(whole(texts[-1]))
        task = await app.get_task("t1")
    assert (task.pruned, task.text) == (True, texts[-1])


async def test_a_message_that_grows_in_the_history_stays_one_message(ledger_url):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:
        for text in ("Your", "Your order", "Your", "Your order shipped"):
            await r.push(snapshot(state="working", history=[message("m", text)["message"]]))
            task = await r.ledger.tasks.load("default", "t1")
    assert [each.text for each in task.history] == ["Your order shipped"]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE ledger_updates SET payload = '{\"secret' WHERE task = 1",
        "UPDATE ledger_updates SET payload = '[\"secret\"]' WHERE task = 1",
        "UPDATE ledger_updates SET payload = x'ff' WHERE task = 1",
        "UPDATE ledger_updates SET payload = CAST(x'ff' AS TEXT) WHERE task = 1",
        "DELETE FROM ledger_updates WHERE task = 1 AND seq = 1",
        "UPDATE ledger_details SET payload = '\"secret\"' WHERE task = 1",
        "UPDATE ledger_tasks SET memory = 'secret' WHERE number = 1",
    ],
)
async def test_a_damaged_row_fails_its_own_task_alone(tmp_path, damage):
    path, texts = tmp_path / "a.db", growing(30)
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        for payload in (whole(texts[-2]), whole(texts[-1], metadata={"a": 1}), status("healthy")):
            await r.push(payload)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(damage)
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        with pytest.raises(LedgerDamaged, match=r"cannot be read|not UTF-8") as raised:
            await r.ledger.tasks.load("default", "t1")
        assert "secret" not in str(raised.value)
        assert (await r.ledger.tasks.load("default", "healthy")).state == "completed"
        exported = []
        with pytest.raises(LedgerDamaged):
            async for each in r.ledger.export.recordings():
                exported.append(each)
        assert exported[-1]["body"]["statusUpdate"]["taskId"] == "healthy"
