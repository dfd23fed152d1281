"""Run the benchmark and print its report as Markdown."""

import os
import platform
import sqlite3
import tempfile
import time
from importlib import metadata
from pathlib import Path

import click
import psutil

from tests.bench import report
from tests.bench.contestants import PEERS
from tests.bench.plan import Plan
from tests.bench.processes import ROOT, WorkNotDone
from tests.bench.sections.agents import restart, send, streams
from tests.bench.sections.chunks import cache, chunks, snapshots
from tests.bench.sections.footprint import footprint, idle
from tests.bench.sections.guard import guard
from tests.bench.sections.million import million
from tests.bench.sections.peers import rate, single
from tests.bench.sections.replay import replay
from tests.bench.sections.replicas import replicas
from tests.bench.sections.sends import batch, sends
from tests.bench.sections.workers import busy, latency, released

SECTIONS = {
    section.__name__: section
    for group in (
        (rate, released, single, busy, latency),
        (send, sends, batch, streams, restart, guard),
        (million, chunks, snapshots, cache, idle, footprint, replay, replicas),
    )
    for section in group
}
PACKAGES = (
    "litestar",
    "uvicorn",
    "a2a-sdk",
    "aiosqlite",
    "asyncpg",
    "huey",
    "knockerlite",
    "dbos",
)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--quick", is_flag=True, help="Tiny loads and one round, to see that it all works.")
@click.option("--rounds", type=click.IntRange(1), help="Interleaved rounds.  [default: 3]")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(list(PEERS)),
    help="Compare `rate` with this peer only. Can be repeated.",
)
@click.option(
    "--large-ledger",
    type=click.Path(dir_okay=False, resolve_path=True, path_type=Path),
    help="Keep the ledger of `million` in this file, and use it again if it is there. Delete it "
    "when the schema changes, or after 7 days, when it is due for pruning.",
)
@click.option(
    "--folder",
    default=ROOT / "build",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where the databases go. On a RAM disk a sync costs nothing.  [default: build]",
)
def main(sections, quick, rounds, peers, large_ledger, folder):
    """Measure the named sections, or all of them.

    Exit 1 means that some work was not done, or not done once.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if large_ledger:
        large_ledger.parent.mkdir(parents=True, exist_ok=True)
    rounds = rounds or (1 if quick else 3)
    report.paragraph(_describe_machine(folder))
    if quick:
        report.paragraph("These loads are too small to judge by: run it without `--quick`.")
    for name in sections or SECTIONS:
        report.paragraph(f"### {SECTIONS[name].__doc__}")
        started_at = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="bench-", dir=folder) as scratch:
            plan = Plan(
                scratch=Path(scratch),
                rounds=rounds,
                quick=quick,
                peers=list(peers or PEERS),
                large_ledger=large_ledger,
            )
            try:
                SECTIONS[name](plan)
            except (WorkNotDone, ConnectionError, TimeoutError) as error:
                raise click.ClickException(f"{name}: {error}") from error
        report.progress(f"{name} took {time.monotonic() - started_at:.0f} s")


def _describe_machine(folder):
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}. "
        f"A 4 KiB write with its sync takes {report.milliseconds(_sync_seconds(folder))}.\n"
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {versions}."
    )


def _sync_seconds(folder, writes=200):
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        started_at = time.monotonic()
        for _ in range(writes):
            file.write(bytes(4096))
            os.fsync(file.fileno())
        return (time.monotonic() - started_at) / writes


if __name__ == "__main__":
    main()
