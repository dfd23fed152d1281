"""Batches: stored whole, done once, and read back in order."""

import csv
import io
from unittest import mock

import httpx
import pytest

from receiver import Batch, InvalidPayload, KeyConflict, Receiver, batches
from receiver.cli.batches import read_items
from receiver.ledger.sends import batches as stored_batches
from receiver.ledger.sends.outbox import queue_sends
from receiver.testing import Harness, status_update
from tests.agents.scripted import ScriptedAgent, error, result
from tests.support import snapshot

DAY = 86400


@pytest.fixture
def stand(ledger_url):
    agent = ScriptedAgent(ledger_url)

    async def answer(params):
        if "message" not in params:
            return (
                result(snapshot("hangs", "working", at=1))
                if params["id"] == "hangs"
                else error(-32001)
            )
        text = params["message"]["parts"][0]["text"]
        return {
            "refused": httpx.Response(413),
            "lost": httpx.Response(504),
            "hangs": result(snapshot("hangs", "working", at=1)),
            "fails": result(snapshot("fails", "failed", at=1, text="Out of stock")),
        }.get(text) or result(snapshot(f"t-{text}", at=1, artifacts={"a": text}))

    agent.answer = answer
    return agent


async def done_notices(stand):
    return [Batch(**each) for each in await stand.notices("batch_done")]


async def results_of(stand, name):
    ledger = stand.components.ledger
    return batches.read_results(ledger, await ledger.batches.find(name))


async def test_a_batch_is_done_once_when_each_item_is_settled_in_whatever_way(stand):
    items = {name: name for name in ("hangs", "refused", "lost", "fails")} | {"ok": '{"n": 1}'}
    async with stand.open(still=True, send_wait=10):
        assert (await stand.app.send_batch("b", items, deadline=60)).counts == {"queued": 5}
        await stand.advance(59)
        assert await done_notices(stand) == []
        await stand.advance(DAY)
        await stand.app.send_batch("b", dict(reversed(items.items())), deadline=60)
        await stand.drain()

        counts = dict.fromkeys(["completed", "failed", "overdue", "refused", "unsure"], 1)
        assert await done_notices(stand) == [Batch(name="b", size=5, counts=counts)]
        assert (await stand.app.get_batch("b")).counts == counts
        rows = [row async for row in await results_of(stand, "b")]
        assert [(row.ref, row.state, bool(row.error)) for row in rows] == [
            ("hangs", "overdue", True),
            ("refused", "refused", True),
            ("lost", "unsure", True),
            ("fails", "failed", True),
            ("ok", "completed", False),
        ]
        assert (rows[3].error, rows[4].data) == ("Out of stock", {"n": 1})


@pytest.mark.parametrize("items", [{}, {"a": "refused", "b": "refused"}])
async def test_a_batch_that_is_empty_or_wholly_refused_is_done_once(stand, items):
    async with stand.open(still=True):
        for _ in range(2):
            await stand.app.send_batch("b", items)
            await stand.advance(60)

        assert [(each.size, sum(each.counts.values())) for each in await done_notices(stand)] == [
            (len(items), len(items))
        ]
        assert len(stand.messages) == len(items)


async def test_a_batch_is_stored_whole_or_not_at_all(stand):
    async with stand.open(still=True):
        app = stand.app
        await app.enqueue("go", key="taken/2", ref="2")
        await app.send_batch("b", {"1": "go"})
        for name, items, problem, words in [
            ("b", {"1": "other"}, KeyConflict, "other items"),
            ("b", {"1": "go", "2": "go"}, KeyConflict, "other items"),
            ("taken", {"1": "go", "2": "go"}, KeyConflict, "NAME/REF"),
            ("c", {"1": "go", "2": b"bytes"}, InvalidPayload, "the item '2'"),
            ("c", {"1": "go", 2: "go"}, InvalidPayload, "ref must be text"),
            ("c", ["go"], InvalidPayload, "must map"),
        ]:
            with pytest.raises(problem, match=words):
                await app.send_batch(name, items)

        assert [await app.get_batch(name) for name in ("taken", "c")] == [None, None]
        assert [await stand.send(key) for key in ("taken/1", "c/1", "b/2")] == [None] * 3


async def test_large_items_are_stored_a_few_at_a_time_and_keep_their_places(stand):
    items = {ref: ref * 900_000 for ref in "gfedcba"}
    async with stand.open(still=True):
        with mock.patch.object(stored_batches, "queue_sends", wraps=queue_sends) as statement:
            await stand.app.send_batch("b", items)

        assert [len(call.args[1]) for call in statement.call_args_list] == [5, 2]
        assert [each.ref async for each in await results_of(stand, "b")] == list(items)


async def test_tasks_come_in_the_batchs_order_and_outlive_keep_payloads_while_it_is_open(stand):
    refs = [str(number) for number in (3, 1, 2)]
    async with stand.open(still=True):
        app, parts = stand.app, stand.components
        await app.send("another", key="k")
        await app.send_batch("b", {ref: ref for ref in refs} | {"last": "hangs"})
        await stand.drain()
        parts.clock.advance(30 * DAY)
        await parts.ledger.retention.prune(parts.settings)

        first = await app.get_tasks(batch="b", state="completed", limit=2)
        rest = await app.get_tasks(batch="b", state="completed", after=first[-1])
        assert [task.text for task in first + rest] == refs
        assert await app.get_tasks(batch="typo") == []


async def test_a_spreadsheet_runs_no_text_of_a_result(stand):
    texts = ['=HYPERLINK("x")', " +1", "-2", "@SUM(1)", "a;=1", 'two\nlines, "quoted" \ud83d']
    async with stand.open(still=True):
        await stand.app.send_batch("b", {str(n): text for n, text in enumerate(texts)})
        await stand.drain()
        table = "".join([row async for row in batches.as_csv(await results_of(stand, "b"))])

    cells = [row["text"] for row in csv.DictReader(io.StringIO(table))]
    assert cells == [*(f"'{text}" for text in texts[:4]), "a;=1", 'two\nlines, "quoted" ?']


async def test_the_harness_runs_the_batch_handler_and_its_sends():
    app, seen = Receiver(), []

    @app.on_batch_done(topic="review")
    async def merge(batch, run):
        seen.append(batch.counts)
        run.send_on_success(" ".join(task.text for task in await app.get_tasks(batch=batch.name)))

    async with Harness(app) as harness:
        await app.send_batch("b", {"a": "one", "b": "two"}, topic="review")
        await harness.drain()
        for call in list(harness.sent):
            await harness.push(status_update("completed", call.text.upper(), task_id=call.task_id))

        assert (seen, harness.sent[-1].text) == ([{"completed": 2}], "ONE TWO")


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with (tmp_path / name).open("rb") as file:
        return read_items(file)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_a_prompts_file_reads_the_same_however_it_is_saved(tmp_path, encoding, newline):
    prompts = newline.join(["Résumé", "Again", "Again"]).encode(encoding)
    assert read(tmp_path, "p.txt", prompts) == {"1": "Résumé", "2": "Again", "3": "Again"}
    objects = newline.join(['{"ref": 7, "content": "é"}', '{"ref": "b", "content": ["x"]}', ""])
    assert read(tmp_path, "p.JSONL", objects.encode(encoding)) == {"7": "é", "b": ["x"]}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.txt", b"one\n\ncaf\xe9\n", "line 3: it is not UTF-8"),
        ("p.csv", b"ref,content\n", "save the prompts as"),
        ("p.jsonl", b'{"ref": 1, "content": "a"}\n{"ref": 2,', "line 2: it is not JSON"),
        (
            "p.jsonl",
            b'{"ref": 1, "content": "a"}\n\n{"ref": "1", "content": "b"}',
            "line 3.*line 1",
        ),
        ("p.jsonl", b'{"ref": 1, "prompt": "a"}', "line 1.*prompt"),
    ],
)
def test_a_broken_line_is_named(tmp_path, name, content, words):
    with pytest.raises(InvalidPayload, match=words):
        read(tmp_path, name, content)
