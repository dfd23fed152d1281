"""Which ledgers count as restored copies, and which do not."""

import asyncio
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from receiver import Receiver
from receiver.db.copy_to_postgres import migrate
from receiver.db.sqlite_upkeep import back_up
from receiver.errors import LedgerUnavailable
from tests.agents.scripted import ScriptedAgent
from tests.opened import open_app
from tests.postgres import Cluster, find_programs
from tests.support import status, until


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a PostgreSQL ledger's spool is made


async def push(ledger, task):
    async with open_app(Receiver(), str(ledger), dispatch=False) as r:
        await r.push(status(task, "working"))


async def use(ledger, task="a"):
    """Record a push, and return how often the ledger was found to be a restored copy."""
    with capture_logs() as events:
        await push(ledger, task)
    return [each["event"] for each in events].count("ledger.restored")


@pytest.fixture
async def path(tmp_path):
    path = tmp_path / "live" / "receiver.db"
    assert await use(path) == 0
    return path


@pytest.fixture
def elsewhere(tmp_path):
    return tmp_path / "receiver.db"


async def test_a_backup_is_restored_once_and_looking_does_not_change_it(path, elsewhere):
    path.chmod(0o600)
    back_up(path, elsewhere)
    assert elsewhere.stat().st_mode & 0o777 == 0o600
    before = elsewhere.read_bytes()
    async with open_app(Receiver(), str(elsewhere), dispatch=False) as r:
        assert (await r.ledger.restores.last()).at is None
    assert elsewhere.read_bytes() == before

    assert [await use(elsewhere), await use(elsewhere), await use(path)] == [1, 0, 0]
    async with open_app(Receiver(), str(elsewhere), dispatch=False) as r:
        assert (await r.ledger.restores.last()).at == r.components.clock.now()


async def test_a_send_that_was_queued_at_the_backup_is_not_sent(ledger_url, elsewhere, request):
    original = ScriptedAgent(ledger_url)
    async with original.open(still=True) as agents:
        await agents.enqueue("Pay 100 EUR", key="k", source="default")
        if "://" in ledger_url:
            postgres = request.getfixturevalue("postgres")
            postgres.restore(postgres.dump(ledger_url), copy := postgres.create_database())
        else:
            back_up(Path(ledger_url), copy := elsewhere.with_name("backup.db"))
        await original.drain()
    restored = ScriptedAgent(str(copy))
    async with restored.open(still=True):
        await restored.advance(60)
        assert (await restored.send("k")).state == "unsure"
    assert (len(original.messages), restored.messages) == (1, [])


async def test_a_plain_copy_that_is_put_back_is_restored(path, elsewhere):
    shutil.copy(path, elsewhere)
    await use(path, "later")
    shutil.copy(elsewhere, path)
    assert [await use(path), await use(path)] == [1, 0]


async def test_a_copy_of_an_open_ledger_is_restored_in_any_folder(path, elsewhere):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("b"))
        with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(elsewhere)) as copy:
            live.backup(copy)
    assert [await use(elsewhere), await use(elsewhere)] == [1, 0]


async def test_a_copy_of_a_closed_ledger_is_restored_unless_its_mark_came_along(path, elsewhere):
    shutil.copy(path, elsewhere)
    assert [await use(elsewhere), await use(elsewhere)] == [1, 0]
    for ending in ("", "-mark"):
        shutil.copy(f"{path}{ending}", f"{elsewhere}{ending}")
    assert await use(elsewhere) == 0


async def test_a_newer_copy_is_restored_after_an_older_one_was_tried(path, tmp_path):
    monday = shutil.copy(path, tmp_path / "monday.db")
    await use(path, "b")
    tuesday = shutil.copy(path, tmp_path / "tuesday.db")
    await use(path, "c")
    for copy in (monday, tuesday):
        shutil.copy(copy, path)
        assert await use(path) == 1


async def test_a_folder_may_move_after_a_crash(path, tmp_path):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("b"))
        # By another process, since closing the file here would drop SQLite's locks.
        subprocess.run(["cp", "-R", path.parent, tmp_path / "moved"], check=True)
    assert await use(tmp_path / "moved" / path.name) == 0


async def test_a_new_ledger_in_the_place_of_a_deleted_one_is_not_restored(path):
    path.unlink()
    assert await use(path) == 0


async def test_a_move_to_postgresql_is_a_restore_only_from_a_backup(path, elsewhere, postgres):
    back_up(path, elsewhere)
    for source, restores in ((path, 0), (elsewhere, 1)):
        await migrate(source, url := postgres.create_database())
        assert await use(url) == restores


async def test_pg_restore_is_noticed_by_one_of_several_replicas(postgres, postgres_url):
    assert await use(postgres_url) == 0
    postgres.restore(postgres.dump(postgres_url), copy := postgres.create_database())
    with capture_logs() as events:
        await asyncio.gather(*(push(copy, task) for task in "bcd"))
    assert [each["event"] for each in events].count("ledger.restored") == 1
    assert [await use(copy), await use(postgres_url)] == [0, 0]


async def test_a_restore_during_an_outage_is_noticed_without_a_restart(postgres, postgres_url):
    async def is_recorded():
        with suppress(LedgerUnavailable):
            return await r.push(status("b"))

    server, _, name = postgres_url.rpartition("/")
    async with open_app(Receiver(), postgres_url, dispatch=False) as r:
        await r.push(status("a"))
        dump = postgres.dump(postgres_url)
        postgres.sql(f"{server}/postgres", f"DROP DATABASE {name} WITH (FORCE)")
        postgres.sql(f"{server}/postgres", f"CREATE DATABASE {name}")
        postgres.restore(dump, postgres_url)
        await until(is_recorded)
        assert (await r.ledger.restores.last()).at is not None


async def test_vacuum_full_and_pg_upgrade_are_no_restore(postgres):
    with Cluster(find_programs(), fsync=False) as old, Cluster(find_programs(), fsync=False) as new:
        await use(url := old.create_database())
        old.sql(url, "VACUUM (FULL, FREEZE) a2a_receiver.ledger_mark")
        new.upgrade_from(old)
        assert await use(url.replace(f":{old.port}/", f":{new.port}/")) == 0
