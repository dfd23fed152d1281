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


def at_least(value, target, unit=""):
    return f"at least {target:g}{unit}: {_verdict(value >= target)}"


def at_most(value, target, unit=""):
    return f"at most {target:g}{unit}: {_verdict(value <= target)}"


def milliseconds(seconds):
    return f"{seconds * 1000:,.{2 if abs(seconds) < 0.1 else 0}f} ms"


def rates(trials):
    """The median rate, with the slowest and the quickest round."""
    found = [trial.rate for trial in trials]
    return f"{median_rate(trials):,.0f} ({min(found):,.0f} to {max(found):,.0f})"


def median_rate(trials):
    return statistics.median(trial.rate for trial in trials)


def _verdict(met):
    return "met" if met else "**missed**"
