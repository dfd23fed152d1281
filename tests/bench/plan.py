"""The command line's choices, which each section is given."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.bench.trial import CONNECTIONS

QUICK = 50  # How many times smaller every load is under --quick.


@dataclass(frozen=True, kw_only=True)
class Plan:
    scratch: Path
    rounds: int
    quick: bool
    peers: list[str]
    large_ledger: Path | None

    def size(self, full):
        return max(1, full // QUICK) if self.quick else full

    def tasks(self, per_connection=40):
        """The tasks of one round. The default keeps the sidecar busy for a few seconds."""
        return self.size(per_connection * CONNECTIONS)

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def interleave(self, contestants, measure):
        """Measure each contestant once a round, in an order that rotates from round to round."""
        contestants = list(contestants)
        results = {contestant: [] for contestant in contestants}
        for turn in range(self.rounds):
            first = turn % len(contestants)
            for contestant in contestants[first:] + contestants[:first]:
                results[contestant].append(measure(contestant))
        return results
