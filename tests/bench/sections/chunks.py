"""Whether an artifact's cost grows in step with its chunks."""

from statistics import mean

from tests.bench import processes, report, trial, workload

APPS = {"streaming": "`update`", "streaming_with_task": "`update` and `task`"}


def chunks(plan):
    """A long streamed artifact"""
    few, many = plan.size(2_000), plan.size(20_000)
    rows = []
    for app, parameters in APPS.items():
        folder = plan.folder()
        with processes.sidecar(folder, app) as server:
            # The long stream takes too long to repeat, so a short one goes on each side of it.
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
                report.at_most(ratio, 12),
            ]
        )
    header = [
        "The chunk handler asks for",
        f"{few:,} chunks",
        f"{many:,} chunks",
        "Ratio",
        "Target",
    ]
    report.table(header, rows)
