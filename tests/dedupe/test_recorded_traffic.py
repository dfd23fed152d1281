"""Recorded traffic through the intake, however it falls into commits."""

import asyncio

import pytest

from receiver import Receiver
from receiver.intake.push import sender_keys
from receiver.protocol.decode import decode
from tests.dedupe.story import chunk, whole
from tests.opened import open_app, recorded
from tests.support import artifact, status


def label(update):
    text = f": {update.text}" if update.text else ""
    return f"{update.state}{text}{' (stale)' * update.stale}{' (ambiguous)' * update.ambiguous}"


def listening():
    app, seen = Receiver(), {}

    @app.on_update()
    async def note(update):
        seen.setdefault(update.task_id, []).append(update)

    return app, seen


def send(r, entry, **options):
    headers, body = entry
    return r.push(body, sender_key=sender_keys(headers, signed=False)[0], **options)


@pytest.mark.parametrize("together", [False, True], ids=["a commit each", "shared commits"])
async def test_traffic_gives_the_expected_tasks_and_a_replay_adds_nothing(ledger_url, together):
    app, seen = listening()
    async with open_app(app, ledger_url) as r:
        for name, entries, expected in recorded():
            if together:
                receipts = await asyncio.gather(*(send(r, entry) for entry in entries))
            else:
                receipts = [await send(r, entry) for entry in entries]
            again = await asyncio.gather(*(send(r, entry, replay=name) for entry in entries))
            await r.drain()

            task = await app.get_task(decode(entries[0][1]).task_id)
            statuses = [label(each) for each in seen[task.id] if each.kind == "status"]
            assert statuses == expected["statuses"], name
            assert task.state == expected["state"], name
            assert {each.id: each.text for each in task.artifacts} == expected["artifacts"], name
            assert sum(bool(each.reason) for each in receipts) == expected.get("refused", 0), name
            assert not any(each.new for each in again), name


async def test_an_export_rebuilds_every_task_and_adds_nothing_to_its_own_ledger(
    ledger_url, tmp_path
):
    (app, seen), (other, seen_again) = listening(), listening()
    async with open_app(app, ledger_url) as r, open_app(other, str(tmp_path / "fresh.db")) as fresh:
        await asyncio.gather(*(send(r, entry) for _, entries, _ in recorded() for entry in entries))
        exported = [(each["headers"], each["body"]) async for each in r.ledger.export.recordings()]
        again = await asyncio.gather(*(send(r, entry, replay="x") for entry in exported))
        await asyncio.gather(*(send(fresh, entry, replay="y") for entry in exported))
        await r.drain()
        await fresh.drain()

        assert {each.result for each in again} == {"duplicate"}
        assert len(seen) == len(list(recorded()))
        for task_id, updates in seen.items():
            assert await other.get_task(task_id) == await app.get_task(task_id)
            assert seen_again[task_id] == updates
        assert any(each.ambiguous for updates in seen_again.values() for each in updates)


@pytest.mark.parametrize(
    ("payloads", "text"),
    [
        (
            [artifact(text="a"), chunk("ha"), status(), whole("a", "ha", "ha", state="completed")],
            "ahaha",
        ),
        ([chunk("b"), whole("a", "b")], "ab"),
        ([whole("a", generation=2)], "a"),
        ([whole("ab", state="completed"), chunk("b"), artifact(text="x")], "ab"),
    ],
)
async def test_an_export_keeps_what_snapshots_have_settled(tmp_path, payloads, text):
    (app, seen), (other, seen_again) = listening(), listening()
    async with (
        open_app(app, str(tmp_path / "a.db")) as r,
        open_app(other, str(tmp_path / "b.db")) as fresh,
    ):
        for payload in payloads:
            await r.handle(payload)
        async for each in r.ledger.export.recordings():
            await send(fresh, (each["headers"], each["body"]), replay="x")
        await fresh.drain()
        assert (await other.get_task("t1")).artifacts[0].text == text
    ids = [each.id for each in seen["t1"]]
    assert [each.id for each in seen_again["t1"]][: len(ids)] == ids
