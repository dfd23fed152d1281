"""Run each job on SQLite and on PostgreSQL, and print what happened."""

import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.crash import pushes, sends
from tests.postgres import Cluster, find_programs


def _half_of(count, weights, seed):
    return random.Random(seed).choices(list(weights), list(weights.values()), k=count // 2)


async def _pushes(folder, count, seed, cluster):
    """Nothing was lost, repeated or out of order, and no process was left behind."""
    return await pushes.crash(folder, _half_of(count or 1000, pushes.WEIGHTS, seed), seed, cluster)


async def _prompts(folder, count, seed, cluster):
    """No prompt ran twice. Each result was handled once, or its send is listed as unsure."""
    return await sends.many_prompts(folder, count or 2000, cluster, as_batch=bool(cluster))


async def _sends(folder, count, seed, cluster):
    """No message started work twice, and no send was lost or left `sending`."""
    faults = _half_of(count or 1000, sends.WEIGHTS, seed)
    return await sends.lose_answers(folder, faults, seed, cluster)


async def _guard(folder, count, seed, cluster):
    """Each send ran once and was handled once, and none stayed unsure."""
    faults = _half_of(count or 1000, sends.WEIGHTS, seed)
    return await sends.lose_answers(folder, faults, seed, cluster, kinds=("guarded",))


# A job's docstring says what its audit has shown.
JOBS = {"pushes": _pushes, "prompts": _prompts, "sends": _sends, "guard": _guard}


async def _run(job, count, seed, cluster):
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="receiver-crash-") as folder:
        result = await job(Path(folder), count, seed, cluster)
    return result + Counter(seconds=round(time.monotonic() - started))


async def _run_both(job, count, seed, cluster):
    """Side by side, since each spends most of its time waiting for a process to start."""
    return await asyncio.gather(_run(job, count, seed, None), _run(job, count, seed + 1, cluster))


@click.command()
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option(
    "--count",
    type=click.IntRange(2),
    help="Faults, half on each database, or prompts on each.  [default: 1000, or 2000 prompts]",
)
@click.option("--seed", default=lambda: random.randrange(10**6), type=int)
def main(jobs, count, seed):
    """Run the named jobs, or all of them. A failed audit ends the run."""
    if (programs := find_programs()) is None:
        raise click.ClickException("PostgreSQL's server programs (initdb) are not installed")
    for name in jobs or JOBS:
        print(f"{f'{name}, seed {seed}':44}{'SQLite':>12}{'PostgreSQL':>12}", flush=True)
        with Cluster(programs) as cluster:
            on_sqlite, on_postgres = asyncio.run(_run_both(JOBS[name], count, seed, cluster))
        for row in dict.fromkeys([*on_sqlite, *on_postgres]):
            print(f"{row.replace('_', ' '):44}{on_sqlite[row]:>12,}{on_postgres[row]:>12,}")
        print(JOBS[name].__doc__, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
