"""No command hangs at its end."""

import json
import signal

import pytest

from tests.support import artifact, eventually, status

# For a module of handlers, which `replay` imports into its own process.
IMPATIENT = """
from receiver.cli import process
from receiver.server import signals
process._LINGER = signals._BLOCKED_AFTER = 0.5
"""


@pytest.mark.parametrize(
    ("ledger_url", "number"),
    [("sqlite", signal.SIGINT), ("postgresql", signal.SIGTERM)],
    indirect=["ledger_url"],
)
def test_a_signal_ends_a_replay_that_waits_for_input(either, number):
    either.handlers()
    process = either.start("replay", "-")
    process.stdin.write(json.dumps(status()).encode() + b"\n")
    process.stdin.flush()
    eventually(lambda: either.notes)
    process.send_signal(number)
    assert process.wait(30) == 128 + number
    assert process.stderr.read() == b""
    assert either.runs() == {"succeeded": 1}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_ctrl_c_ends_a_replay_whose_handler_is_stuck(project, kind):
    project.env["RECEIVER_SHUTDOWN_GRACE"] = "0.1s"
    stuck = f'@app.on_update()\n{kind} stuck(): note("started"); time.sleep(600)'
    project.handlers(IMPATIENT + stuck)
    process = project.start("replay", project.payloads(status()))
    eventually(lambda: project.notes)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130


@pytest.mark.parametrize(
    "handler",
    [
        "def stuck(): time.sleep(600)",
        "async def stuck(): await asyncio.to_thread(time.sleep, 600)",
    ],
)
def test_a_thread_that_outlives_its_timeout_does_not_hold_a_replay(project, handler):
    project.env["RECEIVER_SHUTDOWN_GRACE"] = "0.1s"
    project.handlers(f"{IMPATIENT}@app.on_update(timeout=0.1, max_attempts=1)\n{handler}")
    done = project.run("replay", project.payloads(status()), code=1, timeout=40, fresh=True)
    assert "1 accepted" in done.stdout


def test_a_closed_pipe_ends_a_command_quietly_unless_work_is_left_undone(project):
    project.handlers("")
    name = project.payloads(*(artifact(f"task-{n}" * 120) for n in range(800)))  # 4 batches
    project.run("replay", name, "--quiet")
    for call in (["export"], ["tasks", "--json"], ["tasks", "--limit", 300], ["replay", name]):
        process = project.start(*call)
        process.stdout.read(1)
        process.stdout.close()
        assert process.wait(60) == 1, call
        said = process.stderr.read().decode().splitlines()
        assert ["stopped early" in line for line in said] == [True] * (call[0] == "replay"), said


def test_ctrl_c_ends_a_command_stalled_on_a_full_pipe(project):
    project.handlers(IMPATIENT)
    project.replay(artifact(text="x" * 1_000_000))
    process = project.start("export")
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130


def test_output_to_a_full_disk_is_an_error(project):
    project.handlers("")
    project.replay(status())
    with open("/dev/full", "wb") as full:
        process = project.start("export", stdout=full)
    assert process.wait(60) == 1
    assert b"No space left" in process.stderr.read()


def test_sys_exit_in_a_task_that_a_handler_made_is_only_a_failed_attempt(project):
    project.handlers("""
        async def leave():
            raise SystemExit(7)

        @app.on_update(max_attempts=1)
        async def gathering():
            await asyncio.gather(leave())
    """)
    assert project.replay(status(), code=1)["accepted"] == 1
    assert project.runs() == {"failed": 1}
