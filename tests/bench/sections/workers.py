"""What running handlers in a worker process costs and gains."""

import json
import random
import time
from statistics import median, quantiles

from tests.bench import client, contestants, processes, report, trial, workload
from tests.bench.processes import require
from tests.released.source import COMMITS


def released(plan):
    """Beside the released versions"""
    releases = [
        contestants.sidecar(f"Version {name}", **processes.released_code(plan.folder(), commit))
        for name, commit in COMMITS.items()
    ]
    one_worker = contestants.sidecar("One worker")
    no_worker = contestants.sidecar("`--workers 0`", RECEIVER_WORKERS="0")
    loads = {
        "Deliveries a second": lambda each: each.measure(plan, plan.tasks()),
        "From a lone sender": lambda each: each.measure(plan, plan.size(300), connections=1),
    }
    for title, measure in loads.items():
        results, rows = plan.interleave([*releases, one_worker, no_worker], measure), []
        for contestant, trials in results.items():
            ratio = report.median_rate(trials) / report.median_rate(results[releases[0]])
            cpu = report.cpu_per_delivery(trials)
            rows.append([contestant.title, report.rates(trials), cpu, f"{ratio:.2f}"])
        report.table(["", title, "Server CPU a delivery", "Ratio"], rows)


def busy(plan):
    """Handlers that use the CPU"""
    results = plan.interleave(
        [
            contestants.sidecar("An empty handler"),
            contestants.sidecar("2 ms of CPU in each run", app="computing"),
        ],
        lambda each: each.measure(plan, plan.tasks(per_connection=20)).answer_rate,
    )
    (empty, baseline), (computing, rates) = results.items()
    ratio = median(rates) / median(baseline)
    report.table(
        ["", "Answers a second", "Ratio"],
        [
            [empty.title, report.spread(baseline), ""],
            [computing.title, report.spread(rates), f"{ratio:.2f}"],
        ],
    )


def latency(plan):
    """From an event to its handler, and to a waiter"""
    folder = plan.folder()
    task_ids = [workload.new_id() for _ in range(max(5, plan.size(200)))]
    endings = [workload.status(task_id, "context", "COMPLETED") for task_id in task_ids]
    (folder / "waits.json").write_text(json.dumps(task_ids))
    sent_at = {}
    with processes.sidecar(folder) as server:
        trial.run([server], [[workload.status(each, "context", "WORKING")] for each in task_ids])
        with processes.caller(folder, "wait", "waits.json") as waiter:
            while not waiter.output.read_text():  # It prints a line when it has opened the ledger.
                waiter.require_alive()
                time.sleep(0.01)
            for done, ending in enumerate(endings, 1):
                # Every process is idle at the push, and a timer cannot stay in step with it.
                time.sleep(random.uniform(0.03, 0.07))
                (answer,), _ = client.push([server.port], [[ending]], connections=1)
                require("The answer's status", answer.status, 202)
                sent_at[ending.number] = answer.sent_at
                trial.wait_for_runs([waiter], done)
            waiter.finish()
        trial.wait_for_runs([server], 2 * len(endings))
    rows = []
    for title, runs in (
        ("The handler starts, in the worker", server.tally.runs(len(endings))),
        ("`app.wait` returns, in another process", waiter.tally.runs()),
    ):
        trial.require_each_once(runs, [[number] for number in sent_at])
        cuts = quantiles([at - sent_at[number] for at, number in runs], n=100, method="inclusive")
        rows.append([title, *map(report.milliseconds, (cuts[49], cuts[98]))])
    report.table(["From the start of a push until", "p50", "p99"], rows)
