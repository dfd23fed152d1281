"""What erasing removes, and what it leaves."""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from receiver import Receiver
from receiver.db import sqlite_upkeep
from receiver.errors import LedgerUnavailable, ReceiverError, SetupError
from receiver.intake.push import Push
from receiver.intake.spool import Spool
from receiver.ledger.sends.model import SendState
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.digest import task_key
from receiver.settings import Source
from tests.agents.scripted import ScriptedAgent, result
from tests.ledger.sends import a_send
from tests.opened import open_app
from tests.server.audit import rows
from tests.support import artifact, encode, snapshot, status, until


def everything(url, request):
    """All the bytes of a SQLite ledger's files, or a dump of a PostgreSQL one."""
    if "://" in url:
        return request.getfixturevalue("postgres")._run("pg_dump", url).encode()
    # By another process, since closing the file here would drop SQLite's locks.
    return subprocess.run(["cat", url, f"{url}-wal"], capture_output=True, check=True).stdout


def failing_app():
    app = Receiver()

    @app.on_status("completed", max_attempts=1)
    async def fails(task):
        raise ValueError(f"cannot use {task.text}")

    @app.on_send_failure(name="send_alarm")
    @app.on_failure()
    async def alarm():
        pass

    return app


def traffic(task, word):
    whole = snapshot(task, "working", at=1)
    whole["task"]["metadata"] = {"note": f"{word}-metadata"}
    whole["task"]["history"] = [
        {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": f"{word}-history"}]}
    ]
    later = json.loads(json.dumps(whole))
    later["task"]["metadata"] = {"note": "overwritten"}
    return [whole, later, artifact(task, f"{word}-artifact " * 2000), status(task, text=word, at=2)]


async def fill(r, task, word):
    """Put `word` into every place where the ledger keeps something of a task."""
    labels = TaskLabels(ref=f"{word}-ref")
    token = token_hash(await r.ledger.tokens.issue("default", labels=labels))
    for payload in traffic(task, word):
        await r.handle(payload, token=token)
    await r.push(f'{{"statusUpdate": {{"taskId": "{task}", "text": "{word}-broken'.encode())
    await r.push(f"{word}-without-an-id".encode(), token=token)
    message = {"messageId": "a", "parts": [{"text": f"{word}-answer"}]}
    outbox = r.ledger.sends
    send = await outbox.enqueue(a_send(f"{word}-key", f"{word}-request", ref=labels.ref))
    await outbox.fail(send, "try", SendState.UNSURE, f"{word}-error")
    await outbox.report(send.key, to_handlers=True)
    await outbox.mark_sent(send, task, (task, "c", message))
    await r.drain()
    return send.key


@pytest.mark.parametrize("selection", [{"task_id": "t1"}, {"ref": "secret-ref"}])
async def test_nothing_is_left_but_duplicates_are_still_known(ledger_url, request, selection):
    async with (
        open_app(failing_app(), ledger_url) as r,
        open_app(Receiver(), ledger_url, dispatch=False) as other,
    ):
        key = await fill(r, "t1", "secret")
        await fill(r, "t10", "public")
        assert "secret" in (await other.ledger.tasks.load("default", "t1")).text
        assert b"secret-answer" in everything(ledger_url, request)

        erased = await r.ledger.eraser.erase(**selection)

        assert (erased.tasks, erased.sends, erased.unfinished_runs, erased.refused) == (1, 1, 1, 2)
        assert "backups" in erased.out_of_reach[0]
        kept = everything(ledger_url, request)
        assert b"secret" not in kept
        for place in ("ref", "history", "artifact", "answer", "request", "key", "error"):
            assert f"public-{place}".encode() in kept
        assert len((await r.ledger.reports.refused()).items) == 2
        task = await other.ledger.tasks.load("default", "t1")
        assert (task.state, task.pruned, "secret" in repr(task)) == ("completed", True, False)

        for payload in traffic("t1", "secret")[1:]:
            assert (await r.handle(payload)).result == "duplicate"
        assert b"secret" not in everything(ledger_url, request)
        assert await r.counts() == {"failed": 1, "succeeded": 2}
        assert (await r.ledger.sends.get(key)).read_answer() == ("t1", "c", None)
        assert await r.ledger.integrity.check() == []


async def test_a_send_without_a_task_is_erased_and_never_sent(ledger_url, request):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:
        send = await r.ledger.sends.enqueue(a_send("secret-key", "secret", ref="secret-ref"))
        erased = await r.ledger.eraser.erase(ref="secret-ref")
        assert (erased.tasks, erased.sends) == (0, 1)
        assert (await r.ledger.sends.get(send.key)).state == "discarded"
        assert b"secret" not in everything(ledger_url, request)


async def test_what_was_enqueued_in_sql_is_erased(postgres, postgres_url, request):
    async with open_app(Receiver(), postgres_url, dispatch=False) as r:
        for word in ("secret", "public"):
            document = json.dumps({"content": word, "key": word, "ref": word})
            postgres.sql(postgres_url, f"SELECT a2a_receiver.enqueue('{document}')")
        assert (await r.ledger.eraser.erase(ref="secret")).sends == 1
    kept = everything(postgres_url, request)
    assert (b"secret" in kept, b'"ref": "public"' in kept) == (False, True)


async def test_in_the_end_pruning_leaves_only_what_does_not_grow(tmp_path):
    async with open_app(failing_app(), url := str(tmp_path / "receiver.db")) as r:
        await fill(r, "t1", "secret")
        await r.ledger.eraser.erase("t1")  # since a failed run is never pruned
        await r.advance(100 * 86400)
        await r.ledger.retention.prune(r.components.settings)
    tables = rows(
        url, "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'ledger*'"
    )
    left = {
        name.removeprefix("ledger_") for (name,) in tables if rows(url, f"SELECT * FROM {name}")
    }
    assert left <= {"agents", "apps", "counts", "dispatchers", "mark", "names", "retention"}
    assert {
        value for (value,) in rows(url, "SELECT sum(value) FROM ledger_counts GROUP BY name")
    } == {0}


async def test_check_finds_a_send_that_cannot_be_read(tmp_path):
    async with open_app(Receiver(), url := str(tmp_path / "receiver.db"), dispatch=False) as r:
        await r.ledger.sends.enqueue(a_send("k", "text"))
        with closing(sqlite3.connect(url)) as other, other:
            other.execute("UPDATE ledger_sends SET request = substr(request, 2)")
        assert await r.ledger.integrity.check() == [
            "send 'k' of default: its content cannot be read"
        ]


async def test_what_was_pruned_earlier_leaves_the_file_too(tmp_path, request):
    url = str(tmp_path / "receiver.db")
    async with open_app(Receiver(), url, dispatch=False) as r:
        await r.push(artifact("t1", "secret " * 5000))
    with closing(sqlite3.connect(url)) as old, old:  # as a SQLite without secure_delete prunes
        old.execute("PRAGMA secure_delete = OFF")
        old.execute("DELETE FROM ledger_updates")
    assert b"secret" in Path(url).read_bytes()
    async with open_app(Receiver(), url, dispatch=False) as r:
        await r.ledger.eraser.erase("t1")
        assert b"secret" not in everything(url, request)


async def test_a_task_whose_handler_is_running_is_refused_whole(ledger_url):
    app, started, go = Receiver(), asyncio.Event(), asyncio.Event()

    @app.on_status("completed")
    async def slow():
        started.set()
        await go.wait()

    async with open_app(app, ledger_url) as r:
        await r.push(artifact("idle", "text"), ref="order")
        await r.push(status("busy", text="text"), ref="order")
        await started.wait()
        try:
            with pytest.raises(ReceiverError, match="slow is running on the task 'busy'"):
                await r.ledger.eraser.erase(ref="order")
            assert (await r.ledger.tasks.load("default", "idle")).text == "text"
        finally:
            go.set()
        await until(lambda: r.finished)
        assert (await r.ledger.eraser.erase(ref="order")).tasks == 2


async def test_an_unfinished_task_can_be_erased_twice_and_goes_on(tmp_path):
    async with open_app(Receiver(), str(tmp_path / "receiver.db"), dispatch=False) as r:
        for text in ("first", "second"):
            await r.push(artifact("t1", text))
            assert (await r.ledger.tasks.load("default", "t1")).text == text
            await r.ledger.eraser.erase("t1")
            assert (await r.ledger.tasks.load("default", "t1")).text == ""


async def test_an_id_in_two_sources_needs_the_source(tmp_path):
    sources = {"default": Source(), "billing": Source()}
    async with open_app(Receiver(), str(tmp_path / "a.db"), dispatch=False, sources=sources) as r:
        for source in sources:
            await r.push(artifact("t1", "text"), source)
        with pytest.raises(SetupError, match="billing and default each have"):
            await r.ledger.eraser.erase("t1")
        await r.ledger.eraser.erase("t1", source="billing")
        assert [(await r.ledger.tasks.load(s, "t1")).text for s in sources] == ["text", ""]


async def test_a_long_read_by_another_program_is_reported(tmp_path, request, monkeypatch):
    monkeypatch.setattr(sqlite_upkeep, "LONG_WAIT", 0.3)
    url = str(tmp_path / "receiver.db")
    async with open_app(Receiver(), url, dispatch=False) as r:
        await r.push(artifact("t1", "secret"), ref="order")
        with closing(sqlite3.connect(url)) as reader:
            reader.executescript("BEGIN; SELECT * FROM ledger_updates")
            with pytest.raises(LedgerUnavailable, match="bytes may still be in the file"):
                await r.ledger.eraser.erase(ref="order")
        await r.ledger.eraser.erase(ref="order")
        assert b"secret" not in everything(url, request)


async def test_a_sends_answer_is_erased_and_the_send_is_not_repeated(ledger_url, request):
    agent = ScriptedAgent(ledger_url)
    answer = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "secret"}]}
    agent.always(result({"message": answer}))
    async with agent.open() as agents:
        send = partial(agents.send, "secret question", key="k", source="default", ref="secret")
        assert (await send()).message.text == "secret"
        await agent.components.ledger.eraser.erase(ref="secret")
        assert ((await send()).message, len(agent.calls)) == (None, 1)
        assert b"secret" not in everything(ledger_url, request)


async def test_a_spooled_push_does_not_bring_an_erased_task_back(tmp_path):
    url = str(tmp_path / "receiver.db")
    app = Receiver(ledger=url)
    async with open_app(app, url, dispatch=False) as r:
        await r.push(artifact("t1", "secret"))
    spool = Spool(Path(f"{url}.spool"), 2**20)
    push = Push(id="p1", source="default", body=encode(status("t1", text="secret ending")))
    await spool.add(push, task_key("default", "t1"))
    await spool.close()
    assert (await app.erase("t1")).tasks == 1
    assert (await app.get_task("t1")).state == "completed"
    assert [
        path for path in tmp_path.glob("*.*") if path.is_file() and b"secret" in path.read_bytes()
    ] == []
