"""A record of handler runs. Every handler in the benchmark notes which update it got, and when.

The notes go to a memory-mapped file, so they cost the server no system call and the benchmark
can watch them without asking the server. The monotonic clock is the same in all processes.
"""

import functools
import mmap
import os
import time
from pathlib import Path

VARIABLE = "BENCH_TALLY"
CAPACITY = 4_000_000  # The file is sparse.


class Tally:
    """An array of doubles: the count, then an update's number and a time for each run.

    Only one process may write to it, so a sidecar must have at most one worker.
    """

    def __init__(self, path):
        with Path(path).open("a+b") as file:
            file.truncate(8 + 16 * CAPACITY)
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def __len__(self):
        return int(self._cells[0])

    def add(self, number):
        count = len(self)
        self._cells[1 + 2 * count] = number
        self._cells[2 + 2 * count] = time.monotonic()
        self._cells[0] = count + 1

    def runs(self, start=0):
        """The (time, update number) of each run from the `start`-th on."""
        cells = self._cells[1 + 2 * start : 1 + 2 * len(self)]
        return list(zip(cells[1::2], map(int, cells[::2]), strict=True))


@functools.cache
def _own():
    return Tally(os.environ[VARIABLE])


def count(text):
    """Note a run. The text of each update begins with the update's number."""
    _own().add(int(text.partition(" ")[0]))
