"""Whether the cost of streamed artifacts grows in step with what is sent."""

from functools import partial
from statistics import mean, median

from tests.bench import processes, report, trial, workload
from tests.bench.trial import Guarantees

PAGE = 4096  # A ledger grows by whole pages.
APPS = {"streaming": "`update`", "streaming_with_task": "`update` and `task`"}


def chunks(plan):
    """A long streamed artifact"""
    few, many = plan.size(2_000), plan.size(20_000)
    rows = []
    for app, parameters in APPS.items():
        folder = plan.folder()
        with processes.sidecar(folder, app) as server:
            # The long stream is too slow to repeat, so a short one runs before and after it.
            trials = [
                trial.run([server], [workload.stream(count)], connections=1)
                for count in (20, few, many, few)
            ]
        trial.require_recorded(folder, *trials)
        _, before, long, after = (each.seconds for each in trials)
        short = mean([before, after])
        ratio = long / short
        report.progress(f"{app}: {before:.1f} s, {long:.1f} s, {after:.1f} s")
        rows.append(
            [
                parameters,
                f"{short:.2f} s",
                f"{long:.2f} s",
                f"{ratio:.1f}",
            ]
        )
    header = [
        "The chunk handler asks for",
        f"{few:,} chunks",
        f"{many:,} chunks",
        "Ratio",
    ]
    report.table(header, rows)


def snapshots(plan):
    """Snapshots that repeat one growing text"""
    counts = plan.size(200), plan.size(2_000)
    empty, few, many = (_ledger_bytes(plan, count) for count in (0, *counts))
    rows = []
    for title, base in (("Ledger", 0), ("Less an empty ledger", empty)):
        small, large = max(PAGE, few - base), many - base
        ratio = large / small
        rows.append([title, *_kilobytes(small, large), f"{ratio:.1f}"])
    report.table(["", *(f"{count:,} snapshots" for count in counts), "Ratio"], rows)


def _ledger_bytes(plan, count):
    folder = plan.folder()
    with processes.sidecar(folder, "growing") as server:
        if count:
            trial.run([server], [list(workload.growing_snapshots(count))], connections=1)
    return sum(path.stat().st_size for path in folder.glob("receiver.db*"))


def _kilobytes(*sizes):
    return [f"{size / 1000:,.0f} kB" for size in sizes]


def cache(plan):
    """Many tasks that stream at once"""
    # The released version's task cache held 32 MiB or 512 tasks. Each pair straddles one limit.
    loads = [
        ("Each holds a 3 MiB file", (7, 9), plan.size(200), 3 * 2**20),
        ("Text only", (plan.size(480), plan.size(560)), 3 if plan.quick else 40, 0),
    ]
    rows = []
    for title, counts, chunk_count, file_bytes in loads:
        measure = partial(_cpu_per_task, plan, chunk_count, file_bytes)
        few, many = map(median, plan.interleave(counts, measure).values())
        cells = [
            f"{report.milliseconds(cpu)} with {count} tasks"
            for cpu, count in zip((few, many), counts, strict=True)
        ]
        rows.append([title, *cells, f"{many / few:.2f}"])
    report.table(["CPU for each task", "Fewer", "More", "Ratio"], rows)


def _cpu_per_task(plan, chunk_count, file_bytes, tasks):
    """The tasks take turns, one chunk each. The handler of each chunk asks for the task."""
    streams = [workload.stream(chunk_count, file_bytes=file_bytes) for _ in range(tasks)]
    connections = 1 if file_bytes else 8
    turns = [
        [delivery for turn in zip(*streams[first::connections], strict=True) for delivery in turn]
        for first in range(connections)
    ]
    folder = plan.folder()
    with processes.sidecar(folder, "streaming_with_task") as server:
        warm = trial.run([server], [workload.stream(20)], connections=1)
        # A connection carries several tasks here, so order is checked by each task's final text.
        unordered = Guarantees(keeps_order=False)
        result = trial.run([server], turns, connections=connections, guarantees=unordered)
    trial.require_recorded(folder, warm, result)
    report.progress(f"{tasks} tasks: {result.server_cpu:.1f} s of CPU")
    return result.server_cpu / tasks
