"""The step from a released version: who may upgrade its ledger, and what else it leaves behind."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from receiver import Receiver
from receiver.db.database import LEDGER
from receiver.db.opening import open_database
from receiver.errors import LedgerUnavailable, SetupError
from tests.opened import open_app
from tests.released.project import (
    LATEST,
    Project,
    restore_postgresql,
    restore_sqlite,
    wait_for_runs,
)
from tests.server.audit import rows
from tests.server.forked import forked_cli
from tests.support import eventually, status

only_latest = pytest.mark.parametrize("fixture", [LATEST], ids=[LATEST.name])
NEWEST = len(LEDGER.scripts("sqlite"))


def format_of(ledger):
    ((number,),) = rows(
        ledger, "TABLE ledger_version" if "://" in ledger else "PRAGMA user_version"
    )
    return number


async def upgrade(ledger):
    await (await open_database(ledger)).close()


@only_latest
def test_commands_that_look_say_how_to_upgrade_and_change_nothing(project):
    for command in ("status", "agents"):
        done = forked_cli(command, cwd=project.folder, env=project.env)
        assert (done.returncode, "`receiver serve`" in done.stderr) == (2, True), done.stderr
    assert format_of(project.ledger) == 2


async def test_a_backup_keeps_the_format_and_is_known_as_a_copy(fixture, tmp_path, agent):
    project = Project(tmp_path, restore_sqlite(tmp_path, fixture), agent)
    project.output("backup", backup := str(tmp_path / "backup.db"))
    assert (tmp_path / "receiver.db").read_bytes() == (fixture / "ledger.sqlite3").read_bytes()
    assert format_of(backup) == format_of(project.ledger) < NEWEST
    assert [await is_restored(backup), await is_restored(project.ledger)] == [True, False]


async def test_an_old_dump_is_known_as_a_copy_unless_it_was_used_since(fixture, postgres):
    for used in (False, True):
        url = restore_postgresql(postgres.create_database(), fixture, used=used)
        assert await is_restored(url) is not used


async def is_restored(ledger):
    async with open_app(Receiver(), ledger, dispatch=False) as r:
        return await r.ledger.restores.last() is not None


async def test_no_upgrade_while_another_program_has_the_file_open(tmp_path):
    with closing(sqlite3.connect(ledger := restore_sqlite(tmp_path))) as old:
        old.execute("SELECT count(*) FROM ledger_sends").fetchall()
        with pytest.raises(LedgerUnavailable, match="Stop the older one first"):
            await upgrade(ledger)
        with old:
            old.execute("UPDATE ledger_sends SET busy_until = 0")
    await asyncio.gather(*(upgrade(ledger) for _ in range(4)))
    assert format_of(ledger) == NEWEST


@pytest.mark.parametrize(
    "sign",
    ["SET application_name = 'a2a-receiver'", f"SELECT pg_advisory_lock({0x41324152}, 7)"],
    ids=["its name", "its owner's lock"],
)
async def test_no_upgrade_while_an_older_version_is_connected(postgres_url, sign):
    import asyncpg

    old = await asyncpg.connect(restore_postgresql(postgres_url))
    try:
        await old.execute(sign)
        with pytest.raises(LedgerUnavailable, match="Stop the older one first"):
            await upgrade(postgres_url)
        with pytest.raises(SetupError, match="has format 2"):
            await open_database(postgres_url, upgrade=False)
    finally:
        await old.close()
    await asyncio.gather(*(upgrade(postgres_url) for _ in range(4)))
    assert await asyncio.to_thread(format_of, postgres_url) == NEWEST


@only_latest
def test_a_spool_that_was_left_behind_is_recorded(project):
    name = "receiver.spool" if "://" in project.ledger else "receiver.db.spool"
    shutil.copy(LATEST / "spool.sqlite3", project.folder / name)
    with project.sidecar() as sidecar:
        eventually(lambda: sidecar.events("spool.emptied"))
        wait_for_runs(sidecar)
    calls = project.calls()
    assert len(calls["every on 'spooled'"]) == 3
    assert [call["ref"] for call in calls["ended on 'spooled-with-token'"]] == ["order-unbound"]


def test_a_restored_backup_holds_at_most_once_runs_and_says_so(tmp_path, agent):
    project = Project(tmp_path, restore_sqlite(tmp_path), agent)
    with project.sidecar() as sidecar:
        sidecar.push(status("half-done", "working", at=1), source="shop")
        project.output("backup", "backup.db")
        sidecar.stop()
    (tmp_path / "backup.db").replace(project.ledger)
    with project.sidecar() as sidecar:
        for task in ("half-done", "new"):
            sidecar.push(status(task, "completed", at=2), source="shop")
        wait_for_runs(sidecar)
        assert len(sidecar.events("ledger.restored")) == 1
    states = {run["task_id"]: run["state"] for run in project.json("runs", "--handler", "charge")}
    assert (states["half-done"], states["new"]) == ("held", "succeeded")
    assert project.json("status")["restored"]["at"]
