"""Handlers that die, block or will not stop cost no push."""

import fcntl
import os
import signal

import pytest

from tests.server.audit import rows, run_states
from tests.server.watching import (
    PRELUDE,
    Sender,
    effects,
    is_alive,
    outcomes,
    worker_pids,
    write_handlers,
)
from tests.support import eventually, message, status


def errors(ledger):
    return [error for (error,) in rows(ledger, "SELECT error FROM ledger_failures")]


@pytest.mark.parametrize(
    ("ledger_url", "death", "said"),
    [
        ("sqlite", "os._exit(3)", "exited with code 3"),
        ("postgresql", "import ctypes; ctypes.string_at(0)", "killed by signal 11"),
    ],
    indirect=["ledger_url"],
)
def test_a_handler_that_kills_its_worker_is_retried_alone(forked, ledger_url, death, said):
    sidecar = forked(
        f"""{effects()}
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    @app.on_status("failed", max_attempts=4, backoff=0)
    async def killer():
        {death}
    """,
        ledger=ledger_url,
    )
    with Sender(sidecar.port) as sender:
        assert sidecar.push(status("killer", "failed")).status_code == 202
        eventually(lambda: outcomes(ledger_url, "killer") == {"killer": ("failed", 4)}, 60)
        sender.goes_on()
    sender.assert_each_was_handled_once(ledger_url)
    assert len(sidecar.events("worker.died")) == 4
    assert all(said in error for error in errors(ledger_url))
    # The last two deaths were those of spare workers.
    assert (
        "receiver_worker_restarts_total 2.0"
        in sidecar.http.get(f"{sidecar.admin_url}/metrics").text
    )


def test_other_runs_go_on_beside_an_isolated_one(forked, tmp_path):
    sidecar = forked(f"""{PRELUDE}
    @app.on_status("failed", backoff=0)
    async def suspect(run):
        if run.attempt < 3:
            os._exit(1)
        note("suspect", os.getpid())
        await go()

    @app.on_status("completed")
    async def other():
        note("other", os.getpid())
        await go()
    """)
    sidecar.push(status("suspect", "failed"))
    eventually(lambda: sidecar.lines("ran"))
    for number in range(10):
        sidecar.push(status(f"other-{number}"))
    eventually(lambda: len(sidecar.lines("ran")) == 11)
    (suspect, spare), (other, regular) = (
        line.split() for line in dict.fromkeys(sidecar.lines("ran"))
    )
    assert (suspect, other) == ("suspect", "other")
    assert spare != regular

    (tmp_path / "go").touch()
    eventually(lambda: run_states(tmp_path / "receiver.db") == {"succeeded": 11})
    eventually(lambda: worker_pids(sidecar) == {int(regular)})


def test_an_async_handler_that_blocks_costs_no_push(forked, tmp_path):
    ledger = tmp_path / "receiver.db"
    sidecar = forked(
        f"""{effects()}
    @app.on_status("working")
    async def blocker():
        note("blocking")
        block()
    """,
    )
    with Sender(sidecar.port) as sender:
        sidecar.push(status("blocker", "working"))
        eventually(lambda: sidecar.lines("ran"))
        sender.goes_on(20)
        (sidecar.folder / "go").touch()
    sender.assert_each_was_handled_once(ledger)
    assert set(outcomes(ledger).values()) == {("succeeded", 1)}


def test_a_worker_that_blocks_past_a_timeout_is_killed_and_its_queue_is_not_blamed(
    forked, tmp_path
):
    sidecar = forked(f"""{PRELUDE}
    @app.on_status("working", timeout=0.1, max_attempts=1)
    async def blocker():
        note("blocker", os.getpid())
        block()

    @app.on_status("completed", at_most_once=True)
    async def pay():
        note("pay", os.getpid())
    """)
    ledger = tmp_path / "receiver.db"
    sidecar.push(status("blocker", "working"))
    eventually(lambda: sidecar.lines("ran"))
    sidecar.push(status("queued"))

    eventually(lambda: run_states(ledger) == {"failed": 1, "succeeded": 1})
    (_, blocked), (handler, replacement) = (line.split() for line in sidecar.lines("ran"))
    assert (handler, is_alive(blocked), is_alive(replacement)) == ("pay", False, True)
    assert errors(ledger) == ["TimeoutError: it ran for more than 0.1 s"]
    assert sidecar.events("run.stuck")[0]["task"] == "blocker"


def test_a_stuck_worker_is_killed_only_after_its_other_attempts(forked, tmp_path):
    sidecar = forked(f"""{PRELUDE}
    import subprocess

    @app.on_status("working", timeout=0.1, backoff=0)
    def stuck(run):
        if run.attempt == 1:
            child = subprocess.Popen(["sleep", "120"])
            note("child", child.pid)
            child.wait()

    @app.on_status("completed")
    async def neighbour(update):
        note(update.task_id, os.getpid())
        await go(update.task_id)
    """)
    ledger = tmp_path / "receiver.db"
    sidecar.push(status("slow"))
    sidecar.push(status("stuck", "working"))
    eventually(lambda: sidecar.events("worker.stuck"))
    (tmp_path / "quick").touch()
    sidecar.push(status("quick"))
    eventually(lambda: outcomes(ledger)["quick"] == ("succeeded", 1))
    pids = dict(line.split() for line in sidecar.lines("ran"))
    assert pids["quick"] != pids["slow"]
    assert outcomes(ledger)["stuck"] == ("running", 1)

    (tmp_path / "slow").touch()
    eventually(lambda: outcomes(ledger)["stuck"] == ("succeeded", 2))
    assert outcomes(ledger)["slow"] == ("succeeded", 1)
    eventually(lambda: not is_alive(pids["slow"]) and not is_alive(pids["child"]))


@pytest.mark.parametrize("workers", [0, 1])
def test_handlers_that_swallow_cancellation_do_not_stop_dispatch(forked, tmp_path, workers):
    handlers = f"""{effects()}
    @app.on_status("working", timeout=0.1, max_attempts=1)
    async def deaf():
        while True:
            try:
                await asyncio.sleep(3600)
            except asyncio.CancelledError:
                pass
    """
    sidecar = forked(handlers, args=["--workers", workers])
    for number in range(64):
        sidecar.push(status(f"deaf-{number}", "working"))
    with Sender(sidecar.port) as sender:
        eventually(lambda: sidecar.events("run.stuck"))
        sender.goes_on()
    sender.assert_each_was_handled_once(tmp_path / "receiver.db")


@pytest.mark.parametrize(
    ("blocking", "without_kernel_signal"),
    [("time.sleep(600)", True), ("import ctypes; ctypes.PyDLL(None).sleep(600)", False)],
    ids=["as on macOS", "holding the GIL"],
)
def test_a_blocked_worker_ends_with_a_killed_sidecar(
    forked, tmp_path, blocking, without_kernel_signal
):
    env = {}
    if without_kernel_signal:
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text(
            "import fcntl\nvars(fcntl).pop('F_SETSIG', None)"
        )
        env["PYTHONPATH"] = tmp_path / "site"
    elif not hasattr(fcntl, "F_SETSIG"):
        pytest.skip("only Linux can end a process whose C code holds the GIL this way")
    sidecar = forked(
        f"""{PRELUDE}
    import fcntl, subprocess

    @app.on_status()
    async def blocker():
        note(hasattr(fcntl, "F_SETSIG"), os.getpid(), subprocess.Popen(["sleep", "120"]).pid)
        {blocking}
    """,
        env=env,
    )
    sidecar.push(status())
    has_signal, *pids = eventually(lambda: sidecar.lines("ran"))[0].split()
    assert has_signal == str(not without_kernel_signal)
    sidecar.kill()
    eventually(lambda: not any(map(is_alive, pids)))


def test_runs_of_a_killed_sidecar_resume_side_by_side(forked, ledger_url):
    handlers = f"""{PRELUDE}
    @app.on_status()
    async def slow(run):
        note(run.attempt)
        await go()
    """
    sidecar = forked(handlers, ledger=ledger_url)
    for number in range(20):
        sidecar.push(status(f"t{number}"))
    for attempt in "12":
        eventually(lambda: sidecar.lines("ran").count(attempt) == 20)  # noqa: B023
        sidecar.kill()
        sidecar.start()
    eventually(lambda: sidecar.lines("ran").count("3") == 20)  # and none has ended yet
    (sidecar.folder / "go").touch()
    eventually(lambda: run_states(ledger_url) == {"succeeded": 20})


def test_several_workers_share_the_attempts_and_sigterm_replaces_one_gently(forked, tmp_path):
    handlers = f"""{PRELUDE}
    @app.on_status()
    async def work():
        note(os.getpid())
        await go()
    """
    sidecar = forked(handlers, args=["--workers", 2])
    before = worker_pids(sidecar)
    for task in "abcd":
        sidecar.push(status(task))
    eventually(lambda: sorted(map(int, sidecar.lines("ran"))) == sorted([*before] * 2))

    os.kill(leaving := min(before), signal.SIGTERM)
    eventually(lambda: len(worker_pids(sidecar)) == 3)
    (tmp_path / "go").touch()
    eventually(lambda: not is_alive(leaving))
    eventually(lambda: set(outcomes(tmp_path / "receiver.db").values()) == {("succeeded", 1)})
    eventually(lambda: len(worker_pids(sidecar)) == 2)
    assert not sidecar.events("worker.died")


def test_a_replacement_that_cannot_start_is_tried_again(forked, tmp_path):
    sidecar = forked(effects())
    (tmp_path / "handlers.py").write_text("def broken(:")
    with Sender(sidecar.port) as sender:
        os.kill(*worker_pids(sidecar), signal.SIGKILL)
        assert (
            "SyntaxError" in eventually(lambda: sidecar.events("worker.start_failed"))[0]["error"]
        )
        assert "SyntaxError" in sidecar.http.get(sidecar.admin_url).text
        sender.goes_on()
        write_handlers(sidecar, effects() + "\n    app.on_message(name='added')(lambda: None)")
    sender.assert_each_was_handled_once(tmp_path / "receiver.db")

    sidecar.push(message(taskId="t1"))  # the changed handlers have reached the ledger
    eventually(lambda: outcomes(tmp_path / "receiver.db", "added") == {"t1": ("succeeded", 1)})
