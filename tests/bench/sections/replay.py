"""Whether `receiver replay` needs more memory for a longer file."""

from tests.bench import processes, report, trial, workload
from tests.bench.processes import require


def replay(plan):
    """Replaying a long file"""
    rows = []
    for lines in (plan.size(10_000), plan.size(100_000)):
        process = replay_updates(plan.folder(), lines)
        rows.append([f"{lines:,}", f"{process.seconds:.1f} s", f"{process.peak_megabytes:.0f} MB"])
    report.table(["Lines", "Time", "Peak resident memory"], rows)


def replay_updates(folder, updates):
    """Make a ledger in `folder` by replaying that many updates. Gives the ended process."""
    path = folder / "updates.jsonl"
    numbers = []
    with path.open("wb") as file:
        for task in workload.lifecycles(updates // len(workload.STATES), repeats=False):
            file.writelines(delivery.body + b"\n" for delivery in task)
            numbers.append([delivery.number for delivery in task])
    process = processes.command(folder, "replay", path, "--app", "tests.bench.handlers:counting")
    path.unlink()
    require("Accepted deliveries", process.result["accepted"], updates)
    trial.require_each_once(process.tally.runs(), numbers)
    trial.require_recorded(folder, before=updates)
    report.progress(f"replayed {updates:,} updates in {process.seconds:.1f} s")
    return process
