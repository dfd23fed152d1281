"""Markdown on standard output, progress on standard error."""

import statistics
import sys


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def paragraph(text):
    print(text, end="\n\n", flush=True)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    paragraph("\n".join(f"| {' | '.join(line)} |" for line in lines))


def milliseconds(seconds):
    return f"{seconds * 1000:,.{2 if abs(seconds) < 0.1 else 0}f} ms"


def spread(rates):
    """The median, with the lowest and the highest."""
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def rates(trials):
    return spread([trial.rate for trial in trials])


def median_rate(trials):
    return statistics.median(trial.rate for trial in trials)


def cpu_per_delivery(trials):
    seconds = statistics.median(trial.server_cpu / len(trial.answers) for trial in trials)
    return f"{seconds * 1e6:,.0f} µs"
