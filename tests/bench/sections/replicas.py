"""One and two replicas on PostgreSQL, beside SQLite."""

from contextlib import ExitStack
from importlib.util import find_spec

from tests import postgres
from tests.bench import processes, report, trial, workload
from tests.bench.contestants import SIDECAR
from tests.bench.processes import require

TITLES = {0: "SQLite", 1: "PostgreSQL, one replica", 2: "PostgreSQL, two replicas"}


def replicas(plan):
    """PostgreSQL beside SQLite"""
    programs = postgres.find_programs()
    if programs is None or find_spec("asyncpg") is None:
        report.paragraph("Skipped: it needs PostgreSQL's server programs and the `postgres` extra.")
        return
    tasks = plan.tasks(per_connection=25)
    with postgres.Cluster(programs) as cluster:
        url = cluster.create_database()
        for setting in ("fsync", "synchronous_commit"):
            require(setting, cluster.sql(url, f"SHOW {setting}"), ["on"])
        (version,) = cluster.sql(url, "SHOW server_version")
        results = plan.interleave(
            TITLES,
            lambda count: (
                _measure(plan, cluster, count, tasks) if count else SIDECAR.measure(plan, tasks)
            ),
        )
    sqlite = report.median_rate(results[0])
    report.table(
        ["Ledger", "Deliveries a second", "Ratio to SQLite"],
        [
            [TITLES[count], report.rates(trials), f"{report.median_rate(trials) / sqlite:.2f}"]
            for count, trials in results.items()
        ],
    )
    report.paragraph(f"PostgreSQL {version.split()[0]} shares the cores with the replicas.")


def _measure(plan, cluster, count, tasks):
    folder, url = plan.folder(), cluster.create_database()
    with ExitStack() as stack:
        servers = [stack.enter_context(processes.sidecar(folder, ledger=url)) for _ in range(count)]
        warm = trial.warm_up(servers)
        result = trial.run(servers, workload.lifecycles(tasks))
    trial.require_recorded(folder, warm, result, ledger=url)
    report.progress(f"{TITLES[count]}: {result.rate:,.0f}/s for {result.seconds:.1f} s")
    return result
