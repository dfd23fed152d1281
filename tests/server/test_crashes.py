"""Processes that die, are told to stop, or have handlers that misbehave."""

import os
import signal

import pytest

from tests.crash.pushes import WEIGHTS, crash
from tests.server.audit import run_states
from tests.server.watching import PRELUDE, is_alive, outcomes
from tests.support import eventually, status
from tests.webhook.wire import Wire, request

WAITS = f"""{PRELUDE}
    @app.on_status()
    async def work(update, run):
        note(update.task_id, run.attempt, os.getppid())
        await go()
"""


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_faults_under_load_lose_nothing_and_repeat_nothing(tmp_path, request, database):
    cluster = request.getfixturevalue("postgres") if database == "postgresql" else None
    if cluster and not cluster.running:
        cluster.start()
    result = await crash(tmp_path, [*WEIGHTS, "kill_a_worker"], 1, cluster)
    assert result["duplicates among them"] > 0
    assert result["pushes spooled"] > 0
    assert result["attempts interrupted"] >= result["runs held"]
    assert result["attempts interrupted"] > 0


def test_without_workers_a_handler_that_kills_the_process_uses_up_only_its_own_attempts(
    forked, ledger_url
):
    handlers = f"""{PRELUDE}
    @app.on_status("failed", max_attempts=4, backoff=0)
    async def killer(run):
        await go()
        await asyncio.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    @app.on_status("completed", max_attempts=3, backoff=0)
    async def bystander(update):
        note(update.task_id)
        await go()
        await asyncio.sleep(0.1)
    """
    sidecar = forked(handlers, ledger=ledger_url, args=["--workers", 0])
    for task in ("a", "b", "killer", "c"):
        sidecar.push(status(task, "failed" if task == "killer" else "completed"))
    eventually(lambda: len(sidecar.lines("ran")) == 3)
    (sidecar.folder / "go").touch()
    for _ in range(4):
        assert sidecar.process.wait(30) == -signal.SIGKILL
        sidecar.start(wait=False)

    eventually(lambda: run_states(ledger_url) == {"failed": 1, "succeeded": 3})
    assert outcomes(ledger_url)["killer"] == ("failed", 4)
    assert sidecar.running


def test_exits_and_stray_cancellations_are_failed_attempts(forked, tmp_path):
    handlers = f"""{PRELUDE}
    @app.on_status("completed", max_attempts=2, backoff=0)
    async def on_the_loop(update):
        match update.task_id:
            case "exit":
                sys.exit(3)
            case "exit in a task":
                async def leave():
                    sys.exit(3)
                await asyncio.gather(leave())
            case "interrupt":
                raise KeyboardInterrupt
            case "cancelled":
                raise asyncio.CancelledError
            case "cancels itself":
                asyncio.current_task().cancel()
                await asyncio.sleep(60)

    @app.on_status("failed", max_attempts=2, backoff=0)
    def in_a_thread(update):
        raise {{"thread exit": SystemExit, "thread cancelled": asyncio.CancelledError,
               "thread stop": StopIteration}}[update.task_id]
    """
    sidecar, ledger = forked(handlers), tmp_path / "receiver.db"
    bad = dict.fromkeys(
        ["exit", "exit in a task", "interrupt", "cancelled", "cancels itself"], "completed"
    )
    bad |= dict.fromkeys(["thread exit", "thread cancelled", "thread stop"], "failed")
    for task, state in bad.items():
        assert sidecar.push(status(task, state)).status_code == 202
    eventually(lambda: outcomes(ledger) == dict.fromkeys(bad, ("failed", 2)))

    sidecar.push(status("good"))
    eventually(lambda: outcomes(ledger)["good"] == ("succeeded", 1))
    assert sidecar.stop() == 0


def test_without_workers_a_thread_past_its_timeout_overlaps_nothing_of_its_task(forked, tmp_path):
    handlers = f"""{PRELUDE}
    @app.on_status("working", timeout=0.1, backoff=0, max_attempts=2)
    def slow(run):
        note("start", run.attempt)
        asyncio.run(go())
        note("end", run.attempt)

    @app.on_status("completed")
    async def later(update):
        note("completed", update.task_id)
    """
    sidecar = forked(handlers, args=["--workers", 0])
    sidecar.push(status("t1", "working"))
    eventually(lambda: sidecar.events("run.stuck") and sidecar.lines("ran"))
    for payload in (status("t1", "working"), status("t1"), status("t2")):
        sidecar.push(payload)
    eventually(lambda: "completed t2" in sidecar.lines("ran"))
    assert sidecar.lines("ran") == ["start 1", "completed t2"]

    (tmp_path / "go").touch()
    eventually(lambda: "end 2" in sidecar.lines("ran"))
    assert sidecar.lines("ran")[2:] == ["end 1", "completed t1", "start 2", "end 2"]
    assert "TimeoutError" in sidecar.events("run.retrying")[0]["error"]


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_ends_handlers_that_will_not_and_the_next_start_resumes_them(
    forked, tmp_path, workers
):
    handlers = f"""{PRELUDE}
    if "receiver.cli.process" in sys.modules:
        sys.modules["receiver.cli.process"]._LINGER = 0.5

    @app.on_status("working")
    def thread(run):
        note("thread")
        time.sleep(3600 * (run.attempt == 1))

    @app.on_status("submitted")
    async def deaf(run):
        note("deaf")
        while run.attempt == 1:
            try:
                await asyncio.sleep(3600)
            except asyncio.CancelledError:
                pass

    @app.on_status("completed", at_most_once=True)
    async def once():
        note("once")
        await asyncio.sleep(3600)
    """
    first = forked(handlers, toml='shutdown_grace = "0.2s"', args=["--workers", workers])
    for state in ("working", "submitted", "completed"):
        first.push(status(state, state))
    eventually(lambda: len(first.lines("ran")) == 3)
    assert first.stop(timeout=30) == 0

    forked(None)
    after = {"working": ("succeeded", 2), "submitted": ("succeeded", 2), "completed": ("held", 1)}
    eventually(lambda: outcomes(tmp_path / "receiver.db") == after)
    assert first.lines("ran").count("once") == 1


def test_sigterm_interrupts_no_attempt_that_ends_in_time(forked, tmp_path):
    ledger = tmp_path / "receiver.db"
    sidecar = forked(WAITS, toml="concurrency = 1")
    for task in ("running", "waiting"):
        sidecar.push(status(task))
    eventually(lambda: sidecar.lines("ran"))
    sidecar.process.send_signal(signal.SIGTERM)
    eventually(lambda: sidecar.events("server.stopping"))
    (sidecar.folder / "go").touch()
    assert sidecar.process.wait(30) == 0
    assert outcomes(ledger)["running"] == ("succeeded", 1)
    assert "running" not in run_states(ledger)

    sidecar.start()
    eventually(lambda: set(outcomes(ledger).values()) == {("succeeded", 1)})
    assert len(sidecar.lines("ran")) == 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_one_sidecar_dispatches_and_another_takes_over(forked, tmp_path, how):
    first = forked(WAITS, toml='shutdown_grace = "0.1s"')
    second = forked(None)
    assert second.push(status("t1")).status_code == 202
    eventually(lambda: first.lines("ran"))
    assert not second.events("dispatcher.leading")

    first.stop(how)
    (tmp_path / "go").touch()
    eventually(lambda: run_states(tmp_path / "receiver.db") == {"succeeded": 1})
    assert first.lines("ran") == [f"t1 1 {first.process.pid}", f"t1 2 {second.process.pid}"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_child_that_a_handler_forked_keeps_nothing_of_a_dead_sidecar(forked, ledger_url, workers):
    handlers = """
    import asyncio, os, time
    from receiver import Receiver

    app = Receiver()

    @app.on_status()
    async def forks(run):
        if run.attempt == 1:
            if os.fork() == 0:
                os.setsid()  # or it would end with its worker
                with open("child", "a") as file:
                    print(os.getpid(), file=file)
                time.sleep(120)
                os._exit(0)
            await asyncio.sleep(120)
    """
    dead = forked(handlers, ledger=ledger_url, args=["--workers", workers])
    with Wire(dead.port) as sender:
        assert sender.ask(request(status())).status == 202
        (child,) = eventually(lambda: dead.lines("child"))
        try:
            dead.kill()
            assert sender.closed()
            dead.start()
            eventually(lambda: run_states(ledger_url) == {"succeeded": 1})
        finally:
            assert is_alive(child)
            os.kill(int(child), signal.SIGKILL)


def test_an_idle_sidecar_notices_a_commands_change(forked, ledger_url):
    handlers = f"""{PRELUDE}
    @app.on_status(backoff=3600)
    async def work(run):
        note(run.attempt)
        assert run.attempt > 1
    """
    sidecar = forked(handlers, ledger=ledger_url)
    sidecar.push(status())
    eventually(lambda: sidecar.events("run.retrying"))
    assert sidecar.cli("retry", "--task", "t1").returncode == 0
    eventually(lambda: run_states(ledger_url) == {"succeeded": 1})
    assert sidecar.lines("ran") == ["1", "2"]
