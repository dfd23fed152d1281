"""The outbox under load: its rate, a long queue, many open tasks, and large batches."""

import json
import time
from collections import Counter
from contextlib import ExitStack
from statistics import median

from tests.bench import client, processes, report, trial, workload
from tests.bench.processes import require

SIZES = (10_000, 100_000)
SETTLE, WINDOW = 5, 20  # seconds before, and for which, the calls about open tasks are counted


def sends(plan):
    """Many sends"""
    with processes.instant_server(plan.folder()) as agent:
        _rates(plan, agent)
        _long_queues(plan, agent)
    _open_tasks(plan)


def _output_of(folder, *program):
    with processes.caller(folder, *program) as caller:
        caller.finish()
    return json.loads(caller.output.read_text().splitlines()[-1]), caller


def _rates(plan, agent):
    folder, url = plan.folder(), f"http://127.0.0.1:{agent.port}/"
    processes.name_agent(folder, agent)

    def measure(way, size=2_000):
        """Sends a second, and the CPU time of one. A number stands for so many httpx calls."""
        numbers = workload.new_numbers(1 + plan.size(size))
        limits, earlier, cpu = (
            (numbers[0], numbers[-1] + 1),
            len(server.tally),
            server.cpu_seconds(),
        )
        if isinstance(way, int):
            (began_at, callers_cpu), caller = _output_of(folder, "bare", url, *limits, way)
            runs, cpu = caller.tally.runs(), 0
        else:
            (began_at, callers_cpu), _ = _output_of(folder, "flood", way, *limits)
            trial.wait_for_runs([server], earlier + len(numbers))
            runs, cpu = server.tally.runs(earlier), server.cpu_seconds() - cpu
        trial.require_each_once(runs, [[number] for number in numbers])
        timed = len(numbers) - 1
        return timed / (runs[-1][0] - began_at), (cpu + callers_cpu) / timed

    with processes.sidecar(folder, "completing") as server:
        measure("enqueue", 100)
        best = max((1, 2, 4, 16), key=lambda at_once: measure(at_once, 500)[0])
        results = plan.interleave([best, "enqueue", "send"], measure)
    titles = [f"httpx alone, at its best of {best} at once", "`app.enqueue`", "`app.send`"]
    rates = [[rate for rate, _ in rounds] for rounds in results.values()]
    report.table(
        ["To the handler, with an agent that answers at once", "A second", "Ratio", "CPU for one"],
        [
            [
                title,
                report.spread(each),
                f"{median(each) / median(rates[0]):.2f}",
                report.milliseconds(median(cpu for _, cpu in rounds)),
            ]
            for title, each, rounds in zip(titles, rates, results.values(), strict=True)
        ],
    )
    commits, _ = _output_of(folder, "commits", *workload.new_numbers(1))
    report.paragraph(f"A lone `app.send` takes {commits} commits.")


def _long_queues(plan, agent):
    rows, warm, timed = [], plan.size(500), plan.size(3_000)
    for size in map(plan.size, SIZES):
        folder = plan.folder()
        processes.name_agent(folder, agent)
        _output_of(folder, "batch", size)
        with processes.sidecar(folder, "completing") as server:
            trial.wait_for_runs([server], warm)
            first, began_at, cpu = len(server.tally), time.monotonic(), server.cpu_seconds()
            trial.wait_for_runs([server], warm + timed)
            done, seconds = max(len(server.tally) - first, 1), time.monotonic() - began_at
            cpu, peak = server.cpu_seconds() - cpu, server.peak_megabytes
        runs = Counter(number for _, number in server.tally.runs())
        require("The most runs for one send", max(runs.values()), 1)
        figures = [f"{done / seconds:,.0f}", report.milliseconds(cpu / done), f"{peak:.0f} MB"]
        rows.append([f"{size:,}", *figures])
    report.table(["Queued sends", "Handled a second", "CPU for one", "Peak resident memory"], rows)


def _open_tasks(plan):
    """Both kinds of agent side by side, since most of the time is spent waiting."""
    size, stands = plan.size(2_000), {}
    with ExitStack() as stack:
        for title, capabilities in {"Polled": [], "Streamed": ["streaming"]}.items():
            folder = plan.folder()
            agent = stack.enter_context(processes.agent(folder, *capabilities))
            server = stack.enter_context(processes.sidecar(folder, "completing"))
            stands[title] = agent, server
            with processes.caller(folder, "hold", 0, size) as caller:
                caller.finish()
        time.sleep(plan.size(SETTLE))
        before = {title: processes.counts(agent) for title, (agent, _) in stands.items()}
        time.sleep(window := plan.size(WINDOW))
        after = {title: processes.counts(agent) for title, (agent, _) in stands.items()}
        rows = []
        for title, (agent, server) in stands.items():
            finished_at = time.monotonic()
            processes.request(agent.port, "/finish", "POST")
            trial.wait_for_runs([server], size)
            runs = server.tally.runs()
            trial.require_each_once(runs, [[number] for number in range(size)])
            calls = (after[title]["calls"] - before[title]["calls"]) / window
            handled_in = f"{runs[-1][0] - finished_at:.1f} s"
            rows.append([title, f"{after[title]['streams']:,}", f"{calls:.1f}", handled_in])
    header = [f"{size:,} open tasks", "Open streams", "Calls a second", "All endings handled in"]
    report.table(header, rows)


def batch(plan):
    """Large batches"""
    storing, reading = [], []
    for size in map(plan.size, SIZES):
        folder = plan.folder()
        with processes.instant_server(folder) as agent:  # which is never called
            processes.name_agent(folder, agent)
        storing.append([f"{size:,}", *_store_during_pushes(folder, size)])
        with processes.caller(folder, "complete") as caller:
            caller.finish()
        with processes.Process(folder, "-m", "receiver", "results", "all") as results:
            results.finish()
        texts = [json.loads(line)["text"] for line in results.output.read_text().splitlines()]
        require(
            "Whether the results are right", texts == [*map(workload.chunk_text, range(size))], True
        )
        each = report.milliseconds(results.seconds / size)
        reading.append(
            [f"{size:,}", f"{results.seconds:.1f} s", each, f"{results.peak_megabytes:.0f} MB"]
        )
    header = ["Stored in", "For one", "Longest write", "Slowest push meanwhile", "Pushes spooled"]
    report.table(["Items", *header], storing)
    report.table(["Items", "`receiver results`", "For one", "Peak resident memory"], reading)


def _store_during_pushes(folder, size):
    """The sidecar's settings name no agent, so it makes none of the sends."""
    answers = []
    with processes.sidecar(folder.parent, ledger=folder / "receiver.db") as server:
        with processes.caller(folder, "batch", size) as caller:
            while caller.is_running():
                answers += client.push([server.port], workload.lifecycles(1, repeats=False), 1)[0]
                time.sleep(0.1)
            caller.finish()
        require("The statuses of the pushes", {each.status for each in answers}, {202})
        trial.wait_for_runs([server], len(answers))
    seconds, longest_write = json.loads(caller.output.read_text().splitlines()[-1])
    return [
        f"{seconds:.1f} s",
        report.milliseconds(seconds / size),
        f"{longest_write:.1f} s",
        f"{max(each.answered_at - each.sent_at for each in answers):.1f} s",
        str((server.output.read_text() + server.log.read_text()).count('"delivery.spooled"')),
    ]
