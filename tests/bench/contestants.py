"""Who is measured, and how much faster than each peer the sidecar should be."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from tests.bench import processes, report, trial, workload
from tests.bench.trial import EVERYTHING, Promises

ANSWERS_ONLY = Promises(handles=False, tells_duplicates=False)


@dataclass(frozen=True)
class Contestant:
    title: str
    start: Callable
    tasks_per_connection: int  # Fewer for the slower, so that each round takes a few seconds.
    target: float | None = None
    promises: Promises = EVERYTHING
    needs: str | None = None

    def measure(self, plan, tasks, connections=trial.CONNECTIONS):
        """One trial on a new process and an empty database."""
        folder = plan.folder()
        with self.start(folder) as server:
            warm = trial.warm([server], self.promises)
            load = workload.lifecycles(tasks)
            result = trial.run([server], load, connections=connections, promises=self.promises)
        if self is SIDECAR:
            trial.require_recorded(folder, warm, result)
        report.progress(f"{self.title}: {result.rate:,.0f}/s for {result.seconds:.1f} s")
        return result


def _peer(module):
    return partial(processes.peer, module=module)


SIDECAR = Contestant("a2a-receiver", processes.sidecar, 40)
MIRROR = Contestant("The client's own limit", processes.mirror, 120, promises=ANSWERS_ONLY)
PEERS = {
    "nothing": Contestant("An endpoint that does nothing", _peer("nothing"), 60, 0.6, ANSWERS_ONLY),
    "hand-rolled": Contestant("Hand-rolled aiosqlite", _peer("hand_rolled"), 20, 2.5),
    "huey": Contestant("Huey", _peer("on_huey"), 6, 3, needs="huey"),
    "knocker": Contestant("Knocker", _peer("on_knocker"), 6, 3.5, needs="knocker"),
    "dbos": Contestant(
        "DBOS", _peer("on_dbos"), 1, 20, Promises(tells_duplicates=False, keeps_order=False), "dbos"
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
