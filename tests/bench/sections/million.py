"""A ledger of a million updates beside an empty one."""

import json
import os
import shutil
import time
from statistics import median

from tests.bench import processes, report, trial, workload
from tests.bench.grow_ledger import grow_ledger
from tests.bench.processes import require
from tests.bench.sections.replay import replay_updates

LEDGER = "receiver.db"


def million(plan):
    """A large ledger"""
    large = _large_ledger(plan)
    held = processes.command(large, "status").result["updates"]
    size = (large / LEDGER).stat().st_size

    def measure(kind):
        if kind == "large":
            return _measure(plan, large)
        folder = plan.folder()
        with processes.sidecar(folder):  # Creating the schema is no part of start-up.
            pass
        return _measure(plan, folder)

    empty, full = plan.interleave(["empty", "large"], measure).values()
    rounds = [[result for result, _ in each] for each in (empty, full)]
    ratio = report.median_rate(rounds[1]) / report.median_rate(rounds[0])
    rows = [["Deliveries a second", *map(report.rates, rounds), f"{ratio:.2f}"]]
    for name in empty[0][1]:
        pair = [median(times[name] for _, times in each) for each in (empty, full)]
        ratio = pair[1] / pair[0]
        rows.append([name, *map(report.milliseconds, pair), f"{ratio:.2f}"])
    report.table(["", "Empty", f"{held:,} updates", "Ratio"], rows)
    report.paragraph(f"The ledger is {size / 1e6:,.0f} MB, or {size / held:,.0f} bytes an update.")


def _large_ledger(plan):
    """A folder with the ledger. A kept one is copied, so that it stays as it is."""
    folder, kept = plan.folder(), plan.large_ledger
    if kept and kept.exists():
        _copy_ledger(kept, folder / LEDGER)
    else:
        replay_updates(folder, plan.size(10_000))
        grow_ledger(folder / LEDGER, times=100)
        if kept:
            _copy_ledger(folder / LEDGER, kept)
    os.sync()  # Otherwise the first round's commits would wait for these pages.
    return folder


def _copy_ledger(source, target):
    for ending in ("", "-mark"):  # without its mark, it would count as restored
        shutil.copyfile(f"{source}{ending}", f"{target}{ending}")


def _measure(plan, folder):
    """A trial, and the seconds that each way of looking at the ledger took just before it."""
    before = processes.command(folder, "status")
    with processes.sidecar(folder) as server:
        warm = trial.warm_up([server])
        task_id = json.loads(warm.answers[0].delivery.body)["statusUpdate"]["taskId"]
        show = processes.command(folder, "show", task_id)
        require("Updates shown", len(show.result["updates"]), len(workload.STATES))
        times = {
            "Start-up": server.startup_seconds,
            "`receiver status`": before.seconds,
            "`receiver show`": show.seconds,
        }
        for name, (path, text) in _pages(task_id).items():
            times[f"Dashboard: {name}"] = _page_seconds(server, path, text)
        result = trial.run([server], workload.lifecycles(plan.tasks()))
    trial.require_recorded(folder, warm, result, before=before.result["updates"])
    report.progress(f"with {before.result['updates']:,} updates: {result.rate:,.0f}/s")
    return result, times


def _pages(task_id):
    """Each page's path, and text that it must hold."""
    return {
        "overview": ("/", ""),
        "tasks": ("/tasks", task_id),
        "search by id": (f"/tasks?q={task_id}", task_id),
        "search without a match": ("/tasks?q=no-such-task", ""),
        "one task": ("/tasks/1", ""),
        "failed tasks": ("/tasks?state=failed", ""),
        "runs": ("/runs", ""),
        "failed runs": ("/runs?state=failed", ""),
        "metrics": ("/metrics", ""),
    }


def _page_seconds(server, path, text):
    times = []
    for _ in range(3):  # The first also compiles the template.
        started_at = time.monotonic()
        status, body = processes.request(server.admin_port, path)
        times.append(time.monotonic() - started_at)
        require(f"The status of {path}", status, 200)
        require(f"{text} in {path}", text.encode() in body, True)
    return median(times)
