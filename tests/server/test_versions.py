"""Processes with different handlers on one ledger."""

import subprocess
import sys

from tests.server.audit import run_states
from tests.server.watching import PRELUDE, effects, outcomes, reload, write_handlers
from tests.support import environment, eventually, status


def version(name, *states, more=""):
    return f"""{PRELUDE}
    @app.on_status(*{states!r})
    async def work(update):
        note("{name}", update.state)
    {more}"""


def test_each_version_gets_the_updates_that_it_subscribes_to(forked, ledger_url):
    added = "app.on_status(name='added')(lambda update: note('added', update.state))"
    old = forked(version("old", "completed"), ledger=ledger_url)
    forked(version("new", "failed", more=added), ledger=ledger_url)
    for state in ("completed", "failed"):
        assert old.push(status(state, state)).status_code == 202
    eventually(lambda: run_states(ledger_url) == {"succeeded": 4})
    expected = ["added completed", "added failed", "new failed", "old completed"]
    assert sorted(old.lines("ran")) == expected


def test_a_reload_gives_no_waiting_run_to_code_that_has_dropped_its_state(forked, tmp_path):
    sidecar = forked(version("old", "completed"))
    assert sidecar.cli("pause", "work").returncode == 0
    sidecar.push(status("waiting", "completed"))
    write_handlers(sidecar, version("new", "failed"))
    assert reload(sidecar) is None
    sidecar.push(status("wanted", "failed"))
    assert sidecar.cli("resume", "work").returncode == 0
    eventually(lambda: not run_states(tmp_path / "receiver.db").keys() & {"pending", "running"})
    assert sidecar.lines("ran") == ["new failed"]


def test_a_script_without_handlers_does_not_hold_up_the_sidecar(forked, ledger_url, tmp_path):
    script = f"""
import asyncio, sys
from receiver import Receiver

async def main():
    async with Receiver({ledger_url!r}).running():
        print("open", flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as holder:
        assert b"open\n" in iter(holder.stdout.readline, b"")
        sidecar = forked(effects(), ledger=ledger_url)
        sidecar.push(status())
        eventually(lambda: outcomes(ledger_url) == {"t1": ("succeeded", 1)})
        holder.communicate()
