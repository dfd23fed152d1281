"""Moving a SQLite ledger to PostgreSQL."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from receiver import Receiver
from receiver.db.copy_to_postgres import migrate
from receiver.errors import ReceiverError, SetupError
from receiver.ledger.sends import tokens
from receiver.ledger.tasks.labels import TaskLabels
from tests.ledger.sends import a_send
from tests.opened import open_app, recorded
from tests.server.audit import rows, run_states
from tests.server.forked import forked_cli
from tests.support import eventually, status

AWKWARD = "nul \x00, half \ud83d, \\ and \N{SNOWMAN}"
HANDLERS = """
    import asyncio
    from receiver import Receiver

    app = Receiver(schema="CREATE TABLE IF NOT EXISTS notes (note TEXT)")

    @app.on_status()
    async def work(update, run):
        with open("ran", "a") as ran:
            print(update.task_id, run.attempt, file=ran)
        if update.task_id == "cut" and run.attempt == 1:
            await asyncio.Event().wait()
"""


@pytest.fixture
def source(tmp_path):
    return tmp_path / "receiver.db"


def failing_app():
    app = Receiver()

    @app.on_update()
    async def succeeds():
        pass

    @app.on_status("completed", max_attempts=1)
    async def fails():
        raise ValueError(AWKWARD)

    return app


async def table(ledger, name):
    return sorted(await asyncio.to_thread(rows, ledger, f"SELECT * FROM {name}"), key=repr)


async def test_every_row_moves_and_what_was_a_duplicate_stays_one(source, postgres_url):
    app = failing_app()
    traffic = [(name, body) for name, entries, _ in recorded() for _, body in entries]

    async def replay(r):
        pushes = [r.push(body, replay=f"{r.components.settings.ledger}") for _, body in traffic]
        return {receipt.result for receipt in await asyncio.gather(*pushes)}

    async with open_app(app, str(source)) as r:
        await replay(r)
        await r.push(status(AWKWARD, text=AWKWARD), sender_key="k1")
        await r.push(b"\x00\xff not JSON")
        token = tokens.token_hash(
            await r.ledger.tokens.issue("default", labels=TaskLabels(ref=AWKWARD))
        )
        await r.push(status("expected"), token=token)
        await r.ledger.batches.add(AWKWARD, "default", None, [a_send("k", AWKWARD)])
        await r.drain()
        await r.ledger.manual.pause("fails")
        counts, task = await r.counts(), await r.ledger.tasks.load("default", AWKWARD)

    copied = await migrate(source, postgres_url)

    assert {name for name, count in copied.items() if not count} <= {
        "ledger_agents",
        "ledger_enqueued",
        "ledger_generated_tokens",
        "ledger_names",
        "ledger_retention",
    }
    names = rows(source, "SELECT name FROM sqlite_master WHERE type = 'table'")
    assert copied.keys() == {name for (name,) in names} - {"sqlite_sequence", "ledger_mark"}
    for name, count in copied.items():
        moved = await table(postgres_url, name)
        columns = -1 if name == "ledger_dispatchers" else None  # whose locks are gone
        assert [row[:columns] for row in moved] == [
            row[:columns] for row in await table(source, name)
        ]
        assert len(moved) == count, name
    async with open_app(app, postgres_url, dispatch=False) as r:
        assert await r.counts() == counts
        assert await r.ledger.tasks.load("default", AWKWARD) == task
        assert await replay(r) == {"duplicate"}
        assert (await r.push(status("other"), sender_key="k1")).result == "conflict"
        assert (await r.push(status("other"), token=token)).result == "forbidden"
        assert (await r.push(status("new"))).result == "accepted"
        assert (await r.push(b"not JSON either")).result == "invalid"


async def test_the_numbers_of_forgotten_tasks_are_not_used_again(source, postgres_url):
    async with open_app(Receiver(), str(source)) as r:
        await r.push(status("old"))
        await r.advance(91 * 86400)
        assert (await r.ledger.retention.prune(r.components.settings)).tasks == 1
    await migrate(source, postgres_url)
    async with open_app(Receiver(), postgres_url) as r:
        await r.push(status("new"))
    assert [row[0] for row in await table(postgres_url, "ledger_tasks")] == [2]


async def test_a_ledger_in_use_is_not_merged_into(source, postgres_url):
    for ledger in (str(source), postgres_url):
        async with open_app(Receiver(), ledger) as r:
            await r.push(status(ledger))
    before = await table(postgres_url, "ledger_tasks")
    with pytest.raises(SetupError, match="not empty"):
        await migrate(source, postgres_url)
    assert await table(postgres_url, "ledger_tasks") == before


async def test_a_copy_that_fails_leaves_nothing_and_can_be_repeated(source, postgres_url):
    async with open_app(Receiver(), str(source)) as r:
        await r.push(status())

    def set_kind(kind):
        with closing(sqlite3.connect(source)) as connection, connection:
            connection.execute("UPDATE ledger_updates SET kind = ?", [kind])

    set_kind("\x00")
    with pytest.raises(ReceiverError, match="the copy failed"):
        await migrate(source, postgres_url)
    assert await table(postgres_url, "ledger_tasks") == []
    set_kind("status")
    assert (await migrate(source, postgres_url))["ledger_updates"] == 1


async def test_a_push_during_the_copy_undoes_it(source, postgres_url, monkeypatch):
    import asyncpg

    copy = asyncpg.Connection.copy_records_to_table
    async with open_app(Receiver(), str(source), dispatch=False) as r:

        async def copy_and_push(self, name, **options):
            await r.push(status(name))
            return await copy(self, name, **options)

        monkeypatch.setattr(asyncpg.Connection, "copy_records_to_table", copy_and_push)
        with pytest.raises(ReceiverError, match="wrote to the ledger meanwhile"):
            await migrate(source, postgres_url)
    assert await table(postgres_url, "ledger_tasks") == []


def test_the_command_waits_for_the_sidecar_to_end_and_its_runs_resume(forked, postgres_url):
    old = forked(HANDLERS)
    old.push(status("done"))
    eventually(lambda: old.events("run.succeeded"))
    old.push(status("cut"))
    eventually(lambda: "cut 1" in old.lines("ran"))
    refused = old.cli("migrate", "--to", postgres_url)
    assert (refused.returncode, "stop it first" in refused.stderr) == (2, True)

    old.kill()
    done = old.cli("migrate", "--to", postgres_url, "--json")
    assert json.loads(done.stdout)["ledger_runs"] == 2
    assert "notes" in done.stderr  # the user's own table stays behind

    new = forked(None, ledger=postgres_url)
    eventually(lambda: run_states(postgres_url) == {"succeeded": 2})
    assert new.push(status("done")).status_code == 200
    assert new.lines("ran") == ["done 1", "cut 1", "cut 2"]


def test_a_missing_source_is_not_made(tmp_path, postgres, postgres_url):
    done = forked_cli("migrate", "--ledger", "none.db", "--to", postgres_url, cwd=tmp_path)
    assert (done.returncode, "no ledger" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
    assert postgres.sql(postgres_url, "SELECT to_regnamespace('a2a_receiver') IS NULL") == ["t"]
