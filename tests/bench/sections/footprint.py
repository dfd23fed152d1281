"""Memory, idle CPU and disk, with and without a backlog."""

import time

from tests.bench import client, processes, report, trial, workload
from tests.bench.processes import require


def footprint(plan):
    """Memory, backlog, idling and disk"""
    waiting = plan.size(100_000)
    folder, backlog_folder = plan.folder(), plan.folder()
    # The blocked handler never returns, so a stop should not wait for it.
    short_grace = {"RECEIVER_SHUTDOWN_GRACE": "1s"}
    with (
        processes.sidecar(folder, "stalling") as clear,
        processes.sidecar(backlog_folder, "stalling", **short_grace) as behind,
    ):
        warm = trial.warm_up([clear])
        trial.warm_up([behind])
        _build_backlog(behind, waiting)
        results = plan.interleave(
            [clear, behind], lambda server: trial.run([server], workload.lifecycles(plan.tasks()))
        )
        idle_shares = _idle_percent([clear, behind], seconds=1 if plan.quick else 10)
        runs = processes.command(backlog_folder, "status").result["runs"]
        require("Waiting runs", runs["pending"] + runs["retrying"] + runs["running"], waiting)
        require("Runs that succeeded", runs["succeeded"], len(behind.tally))
    trial.require_recorded(folder, warm, *results[clear])

    peaks = [clear.peak_megabytes, behind.peak_megabytes]
    report.table(
        ["", "No backlog", f"{waiting:,} runs waiting"],
        [
            ["Deliveries a second", *map(report.rates, results.values())],
            [
                "Peak resident memory, with the worker",
                *(f"{peak:.0f} MB" for peak in peaks),
            ],
            [
                "Share of a core when idle",
                *(f"{percent:.1f}%" for percent in idle_shares),
            ],
        ],
    )
    size = sum(path.stat().st_size for path in folder.glob("receiver.db*"))
    body = len(warm.answers[0].delivery.body)
    report.paragraph(
        f"An update of {body} bytes takes {size / len(clear.tally):,.0f} bytes on disk, "
        "with its run and its share of the task and the indexes."
    )


def idle(plan):
    """The idle sidecar with its worker"""
    with processes.sidecar(plan.folder()) as server:
        trial.warm_up([server])
        (percent,) = _idle_percent([server], seconds=1 if plan.quick else 10)
        resident, private = server.megabytes(), server.private_megabytes()
        count = len(server.family())
    report.table(
        ["", f"All {count} processes"],
        [
            ["Resident memory", f"{resident:.0f} MB"],
            ["Without shared pages", f"{private:.0f} MB"],
            ["Share of a core", f"{percent:.1f}%"],
        ],
    )


def _build_backlog(server, runs):
    """Half on many tasks whose handler postpones, half on one task whose handler is stuck."""
    tasks = list(workload.lifecycles(runs // 10, repeats=False, context_id="postponed"))
    blocked = workload.new_id()
    tasks += [[workload.status(blocked, "blocked", "WORKING")] for _ in range(runs // 2)]
    answers, _ = client.push([server.port], tasks, trial.CONNECTIONS)
    require("Accepted deliveries", sum(answer.status == 202 for answer in answers), runs)
    report.progress(f"backlog built in {answers[-1].answered_at - answers[0].sent_at:.1f} s")


def _idle_percent(servers, seconds):
    time.sleep(1)  # The last outcomes are still being committed.
    before = [server.cpu_seconds() for server in servers]
    time.sleep(seconds)
    return [
        100 * (server.cpu_seconds() - cpu) / seconds
        for server, cpu in zip(servers, before, strict=True)
    ]
