"""A SQLite ledger's file at start, under a running process, and in a backup."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from receiver import Receiver
from receiver.db.sqlite_upkeep import back_up
from receiver.errors import LedgerDamaged, LedgerUnavailable, SetupError
from tests.db.damage import damage
from tests.opened import open_app
from tests.server.audit import rows
from tests.support import artifact, eventually, status


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receiver.db"


def task_ids(ledger):
    return sorted(task for (task,) in rows(ledger, "SELECT task_id FROM ledger_tasks"))


async def test_an_old_sqlite_is_refused_with_the_way_out(connect, path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(SetupError, match=r"SQLite 3\.34\.1.*3\.35 or newer.*PostgreSQL"):
        await connect(path)
    assert not path.exists()


@pytest.mark.parametrize("token", [{}, {"RECEIVER_TOKEN": "t"}])
def test_a_start_on_a_full_disk_exits_with_1(tmp_path, token):
    (tmp_path / "handlers.py").write_text("from receiver import Receiver\napp = Receiver()")
    done = subprocess.run(
        [sys.executable, "-m", "receiver", "serve", "--port", "0", "--admin-port", "0"],
        cwd=tmp_path,
        env=os.environ | token | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
        capture_output=True,
        text=True,
        timeout=80,
    )
    assert (done.returncode, "Error: cannot" in done.stderr) == (1, True), done.stderr


async def test_a_path_that_cannot_be_a_ledger_is_a_mistake(connect, tmp_path):
    (tmp_path / "file").touch()
    for wrong in (tmp_path, tmp_path / "file" / "receiver.db"):
        with pytest.raises(SetupError, match="cannot open the ledger"):
            await connect(wrong)


def delete(path):
    path.unlink()


def delete_all(path):
    for each in path.parent.glob("receiver.db*"):
        shutil.rmtree(each) if each.is_dir() else each.unlink()


def delete_the_log(path):
    Path(f"{path}-wal").unlink()


def replace(path):
    path.with_name("backup.db").replace(path)


@pytest.mark.parametrize("harm", [delete, delete_all, delete_the_log, replace])
async def test_a_lost_file_takes_no_push_and_what_was_answered_is_saved(path, harm):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("first"))
        back_up(path, path.with_name("backup.db"))
        await r.push(status("second"))
        harm(path)
        with pytest.raises(LedgerUnavailable, match="deleted or replaced"):
            await r.push(status("third"))
        assert "deleted or replaced" in await r.ledger.health.probe()
    (rescued,) = path.parent.glob("receiver.db.rescued-*")
    assert task_ids(rescued) == ["first", "second"]
    if harm is replace:
        assert (rows(path, "PRAGMA integrity_check"), task_ids(path)) == ([("ok",)], ["first"])


async def test_a_file_that_was_deleted_after_the_last_push_is_saved_at_the_end(path):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("first"))
        delete_all(path)
    (rescued,) = path.parent.glob("receiver.db.rescued-*")
    assert task_ids(rescued) == ["first"]


async def test_a_backup_copied_over_the_open_file_takes_no_push(path):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        back_up(path, path.with_name("backup.db"))
        await r.push(artifact("large", text="x" * 200_000))
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("second"))
        # By another process, since closing the file here would drop SQLite's locks.
        subprocess.run(["cp", path.with_name("backup.db"), path], check=True)
        with pytest.raises(LedgerUnavailable, match="deleted or replaced"):
            await r.push(status("third"))


def test_a_sidecar_whose_ledger_is_deleted_loses_nothing(forked, path):
    sidecar = forked()
    assert sidecar.push(status("first")).status_code == 202
    path.unlink()
    assert sidecar.push(status("second")).json() == {"result": "spooled"}
    assert sidecar.http.get("/readyz").status_code == 503
    event, *_ = eventually(lambda: sidecar.events("ledger.file_lost"))
    assert sidecar.stop() == 0

    Path(event["saved_as"]).rename(path)
    assert task_ids(path) == ["first"]
    assert "Pushes wait in receiver.db.spool" in sidecar.cli("status").stdout
    forked()
    eventually(lambda: task_ids(path) == ["first", "second"])


async def test_a_backup_leaves_out_free_pages(path):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(artifact("large", text="x" * 3_000_000))
        await r.push(status("large"))
        r.components.clock.advance(8 * 86400)
        await r.ledger.retention.prune(r.components.settings)
        back_up(path, backup := path.with_name("backup.db"))
    assert backup.stat().st_size < 500_000 < path.stat().st_size
    async with open_app(Receiver(), str(backup), dispatch=False) as r:
        assert (await r.push(status("large"))).result == "duplicate"


async def test_a_damaged_page_fails_the_backup_and_the_reads_that_meet_it(path):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("a"))
    damage(path, "ledger_updates")
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        with pytest.raises(LedgerDamaged, match="no backup was written"):
            back_up(path, path.with_name("backup.db"))
        with pytest.raises(LedgerDamaged):
            await r.ledger.tasks.load("default", "a")
    assert list(path.parent.glob("backup*")) == []


async def test_text_that_is_not_utf_8_is_damage_and_is_not_quoted(path):
    async with open_app(Receiver(), str(path), dispatch=False) as r:
        await r.push(status("a"))
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(
                "UPDATE ledger_updates SET payload = 'secret' || CAST(x'ff' AS TEXT)"
            )
        with pytest.raises(LedgerDamaged, match="payload is not UTF-8") as raised:
            await r.ledger.tasks.load("default", "a")
        assert "secret" not in str(raised.value)
        assert await r.ledger.integrity.check() == [str(raised.value)]
