"""Inputs from public bug reports, real frameworks' streams, and files as people save them."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from receiver import Receiver
from receiver.replay.feed import replay
from receiver.replay.files import read_paths
from tests.dedupe.test_recorded_traffic import label, listening
from tests.opened import open_app
from tests.support import DATA

FOLDER = DATA / "reported"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


async def replay_file(r, name):
    components, entries = r.components, read_paths([FOLDER / name])
    return [receipt async for _, receipt in replay(components.settings, components.intake, entries)]


async def push_file(r, name):
    return [await r.push(entry.body) for entry in read_paths([FOLDER / name])]


@pytest.mark.parametrize("deliver", [push_file, replay_file])
async def test_each_input_gives_its_result_and_a_replay_adds_nothing(ledger_url, deliver):
    (app, seen), answers = listening(), {}

    @app.on_status("completed")
    async def answer(task):
        answers.setdefault(task.id, []).append(task.text)

    async with open_app(app, ledger_url) as r:
        for name, expected in EXPECTED.items():
            receipts = await deliver(r, name)
            await r.drain()
            task, updates = await app.get_task(expected["task"]), seen[expected["task"]]
            found = {
                "task": task.id,
                "statuses": [label(each) for each in updates if each.kind == "status"],
                "messages": [each.text for each in updates if each.kind == "message"],
                "artifacts": [each.text for each in task.artifacts],
            }
            if task.state == "completed":
                [found["answer"]] = answers[task.id]
            if "keeps" in expected and expected["keeps"] in json.dumps(task.to_dict()):
                found["keeps"] = expected["keeps"]
            assert {key: found.get(key) for key in expected} == expected, name
            assert not any(each.reason for each in receipts), name
            assert {each.result for each in await replay_file(r, name)} == {"duplicate"}, name


async def test_an_export_gives_the_same_updates_and_tasks(tmp_path):
    (app, seen), (other, seen_again) = listening(), listening()
    async with (
        open_app(app, str(tmp_path / "a.db")) as r,
        open_app(other, str(tmp_path / "b.db")) as fresh,
    ):
        for name in EXPECTED:
            await push_file(r, name)
        async for each in r.ledger.export.recordings():
            await fresh.push(each["body"], sender_key=each["headers"].get("idempotency-key"))
        await r.drain()
        await fresh.drain()
        assert seen_again == seen
        for task_id in seen:
            assert await other.get_task(task_id) == await app.get_task(task_id)


def encoded(content):
    return base64.b64encode(content.encode()).decode()


# Each makes a part of some content, and says how the ledger will spell that content.
PARTS = [
    (lambda c: {"text": c}, str),
    (lambda c: {"type": "text", "text": c, "metadata": None}, str),
    (lambda c: {"url": c, "text": ""}, str),
    (lambda c: {"raw": encoded(c), "filename": "f"}, encoded),
    (lambda c: {"data": {"nested": [c]}}, str),
    (lambda c: {"kind": "file", "file": {"uri": c}}, str),
    (lambda c: {"kind": "file", "file": {"bytes": encoded(c)}}, encoded),
    (lambda c: {"file": {"file_with_uri": c, "media_type": "a/b"}}, str),
    (lambda c: {"file": {"uri": "u"}, "text": c}, str),
    (lambda c: {"file": {"name": "f"}, "url": c}, str),
    (lambda c: {"file": {}, "raw": encoded(c)}, encoded),
    (lambda c: {"file": {"url": c}}, str),
    (lambda c: {"file": {"content": encoded(c), "bytes": ""}}, encoded),
    (lambda c: {"kind": "file", "text": None, "data": None, "file_url": c}, str),
    (lambda c: {"root": {"text": c}}, str),
    (lambda c: {"content": {"$case": "text", "value": c}}, str),
    (lambda c: {"text": "", "inline_data": {"data": encoded(c)}}, encoded),
]


def said(parts, name="m"):
    return {"messageId": name, "role": "agent", "parts": parts}


BODIES = [
    lambda t, p: {"taskId": t, "artifact": {"artifactId": "a", "parts": p}},
    lambda t, p: {"taskId": t, "artifact": {"artifactId": "a", "parts": p}, "append": True},
    lambda t, p: {"taskId": t, "artifact": {"parts": p}, "lastChunk": True, "generation": 1},
    lambda t, p: {"taskId": t, "status": {"state": "working", "message": said(p)}},
    lambda t, p: {"taskId": t, "status": {"state": "completed", "message": said(p)}},
    lambda t, p: {"taskId": t, "status": {"state": "input-required", "update": said(p)}},
    lambda t, p: {"taskId": t, **said(p)},
    lambda t, p: {"taskId": t, **said(p, None)},
    lambda t, p: {"id": t, "status": {"state": "completed"}, "artifacts": [{"parts": p}]},
    lambda t, p: {"id": t, "status": {"state": "working"}, "history": [said(p)]},
]
deliveries = st.tuples(
    st.sampled_from(BODIES), st.lists(st.sampled_from(PARTS), min_size=1, max_size=3)
)


def draw_stories():
    stories = []

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(st.lists(deliveries, min_size=1, max_size=6))
    def collect(story):
        stories.append(story)

    collect()
    return stories


async def test_no_content_of_an_accepted_part_is_missing_from_the_ledger(tmp_path):
    wanted = []
    async with open_app(Receiver(), str(tmp_path / "a.db"), dispatch=False) as r:
        for number, story in enumerate(draw_stories()):
            for body, parts in story:
                contents = [f"<content {len(wanted) + n}>" for n in range(len(parts))]
                pairs = list(zip(parts, contents, strict=True))
                receipt = await r.push(body(f"t{number}", [make(c) for (make, _), c in pairs]))
                assert receipt.reason is None
                wanted += [spell(c) for (_, spell), c in pairs]
        stored = json.dumps([each async for each in r.ledger.export.recordings()])
    assert len(wanted) > 300
    assert [content for content in wanted if content not in stored] == []
