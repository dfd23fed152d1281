"""Sending to an agent and following its tasks."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from statistics import median

from tests.bench import processes, report, trial, workload
from tests.bench.client import TIMEOUT
from tests.bench.processes import WorkNotDone, require
from tests.released.source import COMMIT

QUIET = 3  # seconds without a call to the agent, after which the work at start counts as done


def send(plan):
    """From `send` to the handler, beside the official client"""
    folder = plan.folder()
    with (
        processes.agent(folder, "streaming") as agent,
        processes.sidecar(folder, "completing") as server,
    ):

        def measure(program):
            numbers = workload.new_numbers(2 if plan.quick else 6)
            earlier = len(server.tally)
            url = [agent.url] if program == "official" else []
            with processes.caller(folder, program, *url, *numbers) as caller:
                caller.finish()
            if program == "send":
                trial.wait_for_runs([server], earlier + len(numbers))
            runs = server.tally.runs(earlier) if program == "send" else caller.tally.runs()
            trial.require_each_once(runs, [[number] for number in numbers])
            began_at = json.loads(caller.output.read_text().splitlines()[-1])
            seconds = {number: at - began_at[str(number)] for at, number in runs}
            return [seconds[number] for number in numbers[1:]]  # The first one warms up.

        results = plan.interleave(["official", "send"], measure)
    official, ours = (median(t for times in each for t in times) for each in results.values())
    ratio = ours / official
    report.table(
        ["One second of work", "Median", "Ratio"],
        [
            ["The SDK's streaming client", report.milliseconds(official), ""],
            [
                "`app.send`, until the handler starts",
                report.milliseconds(ours),
                f"{ratio:.2f}",
            ],
        ],
    )


def streams(plan):
    """Many tasks followed by stream at once"""
    folder, numbers = plan.folder(), workload.new_numbers(plan.size(1_000))
    with (
        processes.agent(folder, "streaming") as agent,
        processes.sidecar(folder, "completing") as server,
    ):
        with processes.caller(folder, "hold", numbers[0], numbers[-1] + 1) as caller:
            caller.finish()
        deadline = time.monotonic() + trial.MAX_SILENCE
        while (open_streams := processes.counts(agent)["streams"]) != len(numbers):
            if time.monotonic() > deadline:
                raise server.failure(f"has {open_streams} streams for {len(numbers)} tasks")
            time.sleep(0.2)
        finished_at = time.monotonic()
        processes.request(agent.port, "/finish", "POST")
        trial.wait_for_runs([server], len(numbers))
        require("Tasks that the agent started", processes.counts(agent)["started"], len(numbers))
    runs, peak = server.tally.runs(), server.peak_megabytes
    trial.require_each_once(runs, [[number] for number in numbers])
    report.table(
        ["Open streams", "Handled once", "All handled in", "Peak resident memory"],
        [
            [
                f"{open_streams:,}",
                f"{len(runs):,}",
                f"{runs[-1][0] - finished_at:.1f} s",
                f"{peak:.0f} MB",
            ]
        ],
    )


def restart(plan):
    """Starting with many open tasks"""
    numbers = workload.new_numbers(plan.size(10_000))
    ended = numbers[::100]  # while the sidecar was down
    an_hour_ago = datetime.now(UTC) - timedelta(hours=1)
    tasks = {number: _working_task(an_hour_ago) for number in numbers}
    released = processes.released_code(plan.folder())
    original = plan.folder()
    _write_ledger(original, tasks.values(), released)
    for number in ended:
        ending = workload.completed_task(number)
        tasks[number] |= {name: ending[name] for name in ("status", "artifacts")}

    rows, cpu = [], []
    with processes.agent(original, "push") as agent:
        processes.request(agent.port, "/tasks", "POST", json.dumps(list(tasks.values())))
        for title, code in ((f"Commit {COMMIT}", released), ("Now", {})):
            folder = plan.folder()
            for name in ("receiver.db", "receiver.toml"):
                shutil.copy(original / name, folder)
            _replay(folder, [], code)  # This upgrades the ledger, which a usual start need not.
            calls_before = processes.counts(agent)["calls"]
            # The routine questions that follow a minute later are no part of the start either.
            settings = code | {"RECEIVER_RECONCILE_AFTER": "1h"}
            with processes.sidecar(folder, "completing", **settings) as server:
                _wait_until_quiet(agent, server, len(ended))
                cpu.append(server.cpu_seconds())
            trial.require_each_once(server.tally.runs(), [[number] for number in ended])
            rows.append(
                [title, f"{processes.counts(agent)['calls'] - calls_before:,}", f"{cpu[-1]:.1f} s"]
            )
    ratio = cpu[1] / cpu[0]
    report.table(
        [f"{len(tasks):,} open tasks", "Calls to the agent", "CPU", "Ratio"],
        [[*rows[0], ""], [*rows[1], f"{ratio:.2f}"]],
    )


def _working_task(since):
    status = {"state": "TASK_STATE_WORKING", "timestamp": since.isoformat()}
    return {"id": workload.new_id(), "contextId": workload.new_id(), "status": status}


def _replay(folder, tasks, code):
    path = folder / "tasks.jsonl"
    path.write_text("".join(json.dumps({"task": task}) + "\n" for task in tasks))
    app = "tests.bench.handlers:completing"
    replayed = processes.command(folder, "replay", path, "--app", app, **code)
    require("Accepted tasks", replayed.result["accepted"], len(tasks))


def _write_ledger(folder, tasks, released):
    """A ledger that both versions can open, whose tasks were last heard of an hour ago."""
    _replay(folder, tasks, released)
    with closing(sqlite3.connect(folder / "receiver.db")) as db:
        db.executescript(
            "UPDATE ledger_tasks SET created_at = created_at - 3600, heard_at = heard_at - 3600;"
            "UPDATE ledger_updates SET received_at = received_at - 3600;"
        )


def _wait_until_quiet(agent, server, endings):
    """Wait until the endings are handled, and the agent has had no call for a while."""
    started_at = called_at = time.monotonic()
    calls = None
    while (silence := time.monotonic() - called_at) < QUIET or len(server.tally) < endings:
        server.require_alive()
        if silence > trial.MAX_SILENCE:
            raise server.failure(f"found {len(server.tally)} of {endings} endings")
        if time.monotonic() - started_at > TIMEOUT:
            raise WorkNotDone(f"The sidecar still calls the agent after {TIMEOUT} s.")
        if (latest := processes.counts(agent)["calls"]) != calls:
            calls, called_at = latest, time.monotonic()
        time.sleep(0.2)
