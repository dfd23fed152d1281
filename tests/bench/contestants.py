"""The servers that are compared."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from tests.bench import processes, report, trial, workload
from tests.bench.trial import ALL_GUARANTEES, Guarantees

ANSWERS_ONLY = Guarantees(handles=False, tells_duplicates=False)


@dataclass(frozen=True, eq=False)
class Contestant:
    title: str
    start: Callable
    tasks_per_connection: int  # fewer for slow servers, so that a trial takes a few seconds
    guarantees: Guarantees = ALL_GUARANTEES
    needs: str | None = None  # a package that must be installed
    ledger_variables: dict | None = None  # with which its own version reads its ledger

    def measure(self, plan, tasks, connections=trial.CONNECTIONS):
        """One trial on a new process and an empty database."""
        folder = plan.folder()
        with self.start(folder) as server:
            warm = trial.warm_up([server], self.guarantees)
            load = workload.lifecycles(tasks)
            result = trial.run([server], load, connections=connections, guarantees=self.guarantees)
        if self.ledger_variables is not None:
            trial.require_recorded(folder, warm, result, **self.ledger_variables)
        report.progress(f"{self.title}: {result.rate:,.0f}/s for {result.seconds:.1f} s")
        return result


def _peer(module):
    return partial(processes.peer, module=module)


def sidecar(title, tasks_per_connection=40, app="counting", **variables):
    """A contestant that runs `receiver serve`, with these environment variables."""
    start = partial(processes.sidecar, app=app, **variables)
    return Contestant(title, start, tasks_per_connection, ledger_variables=variables)


SIDECAR = sidecar("a2a-receiver")
INSTANT_SERVER = Contestant(
    "The client's own limit", processes.instant_server, 120, guarantees=ANSWERS_ONLY
)
PEERS = {
    "nothing": Contestant("An endpoint that does nothing", _peer("nothing"), 60, ANSWERS_ONLY),
    "hand-rolled": Contestant("Hand-rolled aiosqlite", _peer("hand_rolled"), 20),
    "huey": Contestant("Huey", _peer("on_huey"), 6, needs="huey"),
    "knocker": Contestant("Knocker", _peer("on_knocker"), 6, needs="knocker"),
    "dbos": Contestant(
        "DBOS",
        _peer("on_dbos"),
        1,
        Guarantees(tells_duplicates=False, keeps_order=False),
        "dbos",
    ),
}


def installed(names):
    """The named peers that can run here. The report says which cannot."""
    peers = []
    for peer in map(PEERS.get, names):
        if peer.needs is None or find_spec(peer.needs):
            peers.append(peer)
        elif peer.needs == "knocker" and sys.version_info < (3, 12):
            report.paragraph("Knocker is skipped: it needs Python 3.12 or newer.")
        else:
            report.paragraph(f"{peer.title} is skipped: it is not installed. Use `make bench`.")
    return peers
