"""New code and settings, broken ones too, cost no push."""

import signal
import subprocess
import sys

from tests.server.audit import rows
from tests.server.watching import (
    PRELUDE,
    Sender,
    effects,
    is_alive,
    outcomes,
    reload,
    worker_pids,
    write_handlers,
)
from tests.support import environment, eventually, status


def versions(ledger):
    return {version for (version,) in rows(ledger, "SELECT version FROM effects")}


def test_old_workers_finish_their_attempts_while_new_ones_take_over(forked, tmp_path):
    ledger = tmp_path / "receiver.db"
    slow = """
    @app.on_status("working")
    async def slow():
        note(os.getpid())
        await go()
    """
    sidecar = forked(effects("v1") + slow)
    sidecar.push(status("slow", "working"))
    (old,) = eventually(lambda: sidecar.lines("ran"))
    with Sender(sidecar.port) as sender:
        eventually(lambda: versions(ledger))
        write_handlers(sidecar, effects("v2") + slow)
        assert reload(sidecar) is None
        sender.goes_on()
    sender.assert_each_was_handled_once(ledger)
    assert versions(ledger) == {"v1", "v2"}
    assert is_alive(old)

    (sidecar.folder / "go").touch()
    eventually(lambda: not is_alive(old))
    eventually(lambda: outcomes(ledger)["slow"] == ("succeeded", 1))
    assert not sidecar.events("worker.died")


def test_a_broken_reload_leaves_the_old_workers_serving_and_says_why(forked, tmp_path):
    lifespan = "from receiver import Receiver\napp = Receiver(lifespan=lambda: 1 / 0)"
    sidecar = forked(effects("v1"), args=["--workers", 2])
    before = worker_pids(sidecar)
    with Sender(sidecar.port) as sender:
        for handlers, toml, said in [
            ("def broken(:", "", "SyntaxError"),
            ("import os; os._exit(7)", "", "exited with code 7"),
            (lifespan, "", "ZeroDivisionError"),
            (effects("v2"), "concurency = 3", "concurency"),
            (effects("v2"), '[sources.a]\ntokens = ["env:NOT_SET_HERE"]', "NOT_SET_HERE"),
        ]:
            write_handlers(sidecar, handlers)
            (tmp_path / "receiver.toml").write_text(toml)
            assert said in reload(sidecar)
            assert said in sidecar.http.get(sidecar.admin_url).text
        sender.goes_on()
    sender.assert_each_was_handled_once(tmp_path / "receiver.db")
    assert versions(tmp_path / "receiver.db") == {"v1"}
    eventually(lambda: worker_pids(sidecar) == before)


def test_a_reload_brings_new_sources_handlers_and_tables_but_not_listeners(forked, tmp_path):
    sidecar = forked(PRELUDE)
    assert sidecar.push(status(), source="shop", token="shop-token").status_code == 404
    (tmp_path / "receiver.toml").write_text(
        'workers = 2\nhost = "::1"\n[sources.shop]\ntokens = ["shop-token"]'
    )
    write_handlers(
        sidecar,
        """
        from receiver import Receiver

        app = Receiver(schema="CREATE TABLE IF NOT EXISTS orders (task TEXT)")

        @app.on_status(source="shop")
        async def added(update, run):
            run.write_on_success("INSERT INTO orders VALUES (?)", [update.task_id])
        """,
    )
    assert reload(sidecar) is None
    assert sidecar.push(status(), source="shop", token="shop-token").status_code == 202
    eventually(lambda: rows(tmp_path / "receiver.db", "SELECT * FROM orders") == [("t1",)])
    assert sidecar.events("reload.needs_restart")[0]["settings"] == "host"
    eventually(lambda: len(worker_pids(sidecar)) == 2)


def test_a_reload_that_hangs_gives_way_to_the_next(forked, tmp_path):
    sidecar = forked(PRELUDE)
    write_handlers(sidecar, PRELUDE + "    note(os.getpid()); block()")
    sidecar.process.send_signal(signal.SIGHUP)
    (hanging,) = eventually(lambda: sidecar.lines("ran"))
    write_handlers(sidecar, effects())
    assert reload(sidecar) is None
    eventually(lambda: not is_alive(hanging))


def test_an_edit_of_the_same_size_in_the_same_second_is_seen(tmp_path):
    script = """
import os, pathlib, sys, time
from receiver.server.loading import distrust_fresh_bytecode

sys.dont_write_bytecode = False
distrust_fresh_bytecode()
now = time.time()
time.time = lambda: now
for version in "12":
    pathlib.Path("edited.py").write_text(f"print({version})")
    os.utime("edited.py", (now, now))
    import edited
    del sys.modules["edited"]
"""
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment()) == b"1\n2\n"


def test_without_workers_a_reload_is_refused_and_the_sidecar_goes_on(forked):
    sidecar = forked(PRELUDE, toml="workers = 0")
    assert not worker_pids(sidecar)
    assert "need a restart" in reload(sidecar)
    assert sidecar.push(status()).status_code == 202
    assert "--reload needs" in sidecar.cli("serve", "--reload").stderr


def test_reload_follows_changed_files_without_a_gap(forked, tmp_path):
    sidecar = forked(effects("v1"), args=["--reload"])
    with Sender(sidecar.port) as sender:
        write_handlers(sidecar, "def broken(:")
        eventually(lambda: "SyntaxError" in sidecar.output)
        sender.goes_on()
        write_handlers(sidecar, effects("v2"))
        eventually(lambda: "v2" in versions(tmp_path / "receiver.db"))
    sender.assert_each_was_handled_once(tmp_path / "receiver.db")
    assert sidecar.stop() == 0


def test_reload_waits_for_a_change_that_mends_the_first_start(forked):
    sidecar = forked("def broken(:", args=["--reload"], wait=False)
    eventually(lambda: "SyntaxError" in sidecar.output)
    write_handlers(sidecar, effects())
    sidecar.wait_until_up()
    assert sidecar.push(status()).status_code == 202


def test_a_reload_changes_the_log_level(forked, tmp_path):
    sidecar = forked(PRELUDE)
    (before,) = worker_pids(sidecar)
    (tmp_path / "receiver.toml").write_text('log_level = "warning"')
    sidecar.process.send_signal(signal.SIGHUP)
    eventually(lambda: not is_alive(before))
    assert sidecar.push(status()).status_code == 202
    assert sidecar.stop() == 0
    assert sidecar.events("reload.started")
    assert not sidecar.events("delivery.accepted")
