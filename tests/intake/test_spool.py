"""The spool behind an embedded webhook."""

import asyncio
import sqlite3
import stat
import time
from contextlib import closing
from functools import partial

import pytest

from receiver import Receiver
from receiver.intake import backlog, pending
from receiver.intake.push import Push
from receiver.ledger.deliveries.entries import Receipt
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.decode import decode_value
from receiver.settings import Settings, Source
from receiver.webhook import auth
from tests.intake.embedded import embedded
from tests.support import TOKEN, artifact, encode, snapshot, status, until


@pytest.fixture(autouse=True)
def quick_polling(monkeypatch):
    monkeypatch.setattr(backlog, "_POLL_INTERVAL", 0.02)


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def embed(ledger_url, spool):
    return partial(embedded, ledger=ledger_url, spool=str(spool))


def chunks(*texts, task_id="t1"):
    return [artifact(task_id, text, append=True) for text in texts]


async def test_spooled_chunks_are_recorded_once_and_in_order(embed, spool):
    async with embed() as app:
        assert (await app.push(artifact("t1", "0"))).status_code == 202
        assert not spool.exists()
        app.mode = "down"
        texts = [f"private{n % 3}" for n in range(70)]
        await app.spool(*chunks(*texts), b"not JSON")
        assert app.intake.spool_status().entries == 71
        assert stat.S_IMODE(spool.stat().st_mode) == 0o600
        await app.recover()
        assert await app.text() == "0" + "".join(texts)
        assert (await app.ledger.reports.summary()).refused == 1
    assert b"private" not in spool.read_bytes()


async def newer_push(app, payload):
    assert (await app.push(payload)).status_code == 202


async def newer_replay(app, payload):
    await app.intake.receive(encode(payload), source="default", replay="r")


async def newer_stream_event(app, payload):
    event = decode_value(payload, max_id_length=100)
    await app.intake.receive(event, source="default", as_of=None, streamed=True)


@pytest.mark.parametrize("newer", [newer_push, newer_replay, newer_stream_event])
async def test_what_another_process_spooled_comes_before_anything_newer(embed, newer):
    async with embed() as other, embed() as app:
        other.mode = "down"
        await other.spool(artifact("t1", "a"), *chunks("b"), artifact("t2", "x"))
        await asyncio.gather(*(newer(app, chunk) for chunk in chunks("c", "d")))
        assert await app.text() == "abcd"
        assert app.intake.spool_status().entries == 1


async def test_a_polled_ending_does_not_cut_off_spooled_updates(embed):
    async with embed() as app:
        app.mode = "down"
        await app.spool(status(state="working", at=1))
    async with embed() as app:
        recorded = []
        app.intake.observers.append(lambda _, receipt: recorded.extend(receipt.new))
        event = decode_value(snapshot(at=2), max_id_length=100)
        await app.intake.receive(event, source="default", as_of=0)
        assert [(update.state, update.stale) for update in recorded] == [("working", False)]


async def test_two_processes_that_empty_one_spool_record_each_chunk_once(embed):
    async with embed() as one, embed() as other:
        one.mode = other.mode = "down"
        await one.spool(artifact("t1", "-"))
        for _ in range(20):
            await one.spool(*chunks("ha"))
            await other.spool(*chunks("ho"))
        one.mode = other.mode = "up"
        await asyncio.gather(one.push(status(state="working")), other.push(status(state="working")))
        assert await one.text() == "-" + "haho" * 20


async def test_a_commit_that_only_seemed_to_fail_does_not_double_a_chunk(embed):
    async with embed() as app:
        await app.push(artifact("t1", "-"))
        app.mode = "loses answers"
        await app.spool(*chunks("ha", "ha"))
        await app.recover()
        assert await app.text() == "-haha"


@pytest.mark.parametrize(
    ("repeated_chunks", "headers", "text", "ambiguous"),
    [
        ("keep", {}, "-haha", 1),
        ("keep", {"Idempotency-Key": "k"}, "-ha", 0),
        ("collapse", {}, "-ha", 0),
    ],
)
async def test_a_sender_that_repeats_a_spooled_chunk(
    embed, repeated_chunks, headers, text, ambiguous
):
    source = Source(tokens=(TOKEN,), repeated_chunks=repeated_chunks)
    async with embed(sources={"default": source}) as app:
        await app.push(artifact("t1", "-"))
        app.mode = "down"
        await app.spool(*chunks("ha", "ha"), **headers)
        await app.recover()
        assert await app.text() == text
        timeline = await app.ledger.reports.timeline("default", "t1")
        assert sum(update.ambiguous for update in timeline.updates) == ambiguous


async def test_a_ledger_that_hangs_does_not_keep_the_sender_waiting(embed, monkeypatch):
    monkeypatch.setattr(pending, "COMMIT_TIMEOUT", 0.05)
    monkeypatch.setattr(auth, "_LOOKUP_TIMEOUT", 0.05)
    async with embed() as app:
        token = await app.ledger.tokens.issue("default")
        await app.intake.receive(encode(artifact("t1", "-")), source="default")
        app.mode = "hangs"
        await app.spool(*chunks("ha", "ha", "ho"))
        await app.spool(artifact("t2", "x"), token=token)
        await app.recover()
        assert (await app.text(), await app.text("t2")) == ("-hahaho", "x")


async def test_a_request_that_its_host_cancels_is_still_spooled(embed):
    async with embed() as app:
        app.mode = "hangs"
        request = asyncio.create_task(app.push(artifact("t1", "kept")))
        for _ in range(100):
            await asyncio.sleep(0)
        request.cancel()
    async with embed() as app:
        app.intake.watch_spool()
        await until(lambda: app.ledger.tasks.load("default", "t1"))
        assert await app.text() == "kept"


async def test_one_task_tokens_are_checked_when_the_ledger_is_back(embed, spool):
    async with embed() as app:
        token = await app.ledger.tokens.issue("default", labels=TaskLabels(ref="order-7"))
        app.mode = "down"
        await app.spool(artifact("mine"), token=token)
        await app.spool(artifact("forged"), b"junk", token="a2rt_forged")
        await app.spool(artifact("both"), **{"X-A2A-Notification-Token": "a2rt_forged"})
        assert (await app.push(artifact("stranger"), token="wrong")).status_code == 401
        for secret in (token, TOKEN, "a2rt_forged"):
            assert secret.encode() not in spool.read_bytes()
        await app.recover()
        names = ("mine", "forged", "both")
        tasks = {name: await app.ledger.tasks.load("default", name) for name in names}
        assert tasks["mine"].ref == "order-7"
        assert tasks["forged"] is None
        assert tasks["both"] is not None
        assert (await app.ledger.reports.summary()).refused == 0


async def test_unchecked_tokens_get_half_of_the_room_and_a_full_spool_says_so(embed):
    async def fill(app, name, token):
        for number in range(100):
            answer = await app.push(encode(artifact(name, str(number))).ljust(1000), token=token)
            if answer.status_code == 503:
                return number, answer.json()["detail"]

    async with embed(max_spool_bytes=10_000) as app:
        token = await app.ledger.tokens.issue("default")
        assert (await app.push(status("known", "working"), token=token)).status_code == 202
        app.mode = "down"
        count, detail = await fill(app, "forged", "a2rt_forged")
        assert (count, "senders that cannot be checked" in detail) == (4, True)
        count, detail = await fill(app, "known", token)
        assert (count, "full (max_spool_bytes)" in detail) == (4, True)
        assert 9000 < app.intake.spool_status().bytes <= app.intake.spool_status().limit
        await app.recover()
        assert await app.text("known") == "3"


async def test_a_sender_that_repeats_what_got_503_doubles_nothing(embed):
    async with embed(max_spool_bytes=1000) as app:
        await app.push(artifact("t1", "Pay "))
        app.mode = "down"
        codes = []
        for chunk in chunks(*"1000000", " EUR"):
            while (answer := await app.push(chunk)).status_code == 503:
                codes.append(503)
                await app.recover()
            codes.append(answer.status_code)
        assert (codes[0], codes.count(503)) == (202, 1)
        assert await app.text() == "Pay 1000000 EUR"


async def test_a_late_commit_that_the_spool_has_no_room_for_is_not_answered_503(
    embed, monkeypatch, capsys
):
    monkeypatch.setattr(pending, "COMMIT_TIMEOUT", 0.01)
    async with embed(max_spool_bytes=1) as app:
        app.mode = "hangs"
        request = asyncio.create_task(app.push(status()))
        await until(lambda: "delivery.not_spooled" in capsys.readouterr().err)
        app.mode = "up"
        assert (await request).json()["result"] == "accepted"


async def test_a_commit_in_doubt_that_the_spool_has_no_room_for_is_not_answered_503(embed):
    async with embed(max_spool_bytes=1) as app:
        app.mode = "loses answers"
        answer = await app.push(status())
    assert (answer.status_code, "retry-after" in answer.headers) == (500, False)
    assert "may or may not be recorded" in answer.json()["detail"]


async def test_a_push_outlives_the_settings_of_its_source(embed):
    async with embed() as app:
        app.mode = "down"
        await app.spool(artifact("t1", "kept"))
    async with embed(sources={"other": Source()}) as app:
        app.intake.watch_spool()
        await until(lambda: app.ledger.tasks.load("default", "t1"))


def diary(path):
    path.write_text("Dear diary,\n" * 1000)


def other_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE precious (data)")


@pytest.mark.parametrize("make", [diary, other_database])
async def test_a_file_that_is_no_spool_is_left_alone_and_stops_no_push(embed, spool, make):
    make(spool)
    before = spool.read_bytes()
    async with embed() as app:
        assert (await app.push(status("a"))).status_code == 202
        app.mode = "down"
        answer = await app.push(status("b"))
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert "not kept, because the spool cannot be written" in answer.json()["detail"]
    assert spool.read_bytes() == before


async def test_a_spool_in_a_missing_folder_is_reported_before_it_is_needed(tmp_path, capsys):
    settings = Settings(ledger=str(tmp_path / "receiver.db"), spool=str(tmp_path / "no" / "spool"))
    async with Receiver()._open(settings) as components:
        components.intake.watch_spool()
    assert "spool.unwritable" in capsys.readouterr().err


async def test_a_spooled_push_that_cannot_be_recorded_is_kept_as_refused(embed):
    async with embed() as app:
        app.mode = "down"
        await app.spool(artifact("t1", "fails"), artifact("t1", "later"))
        record = app.ledger.record

        def failing(item):
            if not item.invalid and b"fails" in item.body:
                raise RuntimeError("a fault of the receiver")
            return record(item)

        app.ledger.record = failing
        await app.recover()
        assert await app.text() == "later"
        assert (await app.ledger.reports.summary()).refused == 1


async def test_a_blocked_event_loop_is_not_taken_for_an_outage(embed, monkeypatch):
    monkeypatch.setattr(pending, "COMMIT_TIMEOUT", 0.01)
    monkeypatch.setattr(pending, "_STALL", 0.3)
    async with embed() as app:
        commit = asyncio.get_running_loop().create_future()
        app.ledger.record = lambda _: commit
        answer = app.intake.receive(Push(source="default", body=encode(status())), source="default")
        time.sleep(0.4)
        for _ in range(5):  # in which the timer fires
            await asyncio.sleep(0)
        commit.set_result(Receipt("accepted"))
        assert (await answer).result == "accepted"
