"""The one source of wall time, so that tests can move it."""

import time


class Clock:
    """Seconds since the epoch. Everything that the ledger dates or schedules asks here."""

    def __init__(self) -> None:
        self._offset = 0.0

    def now(self) -> float:
        return time.time() + self._offset

    def advance(self, seconds: float) -> None:
        self._offset += seconds
