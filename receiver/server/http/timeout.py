"""A timeout that is cheap to start and stop for each request of a connection."""

import asyncio
from collections.abc import Callable


class Timeout:
    """Calls `on_expiry` at its deadline.

    Moving the deadline later only changes a number. The loop's timer is kept, and is set again if
    it fires too early.
    """

    def __init__(self, on_expiry: Callable[[], None]) -> None:
        self.running = False
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0

    def start(self, seconds: float) -> None:
        self.running = True
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._set_timer()

    def stop(self) -> None:
        self.running = False

    def close(self) -> None:
        self.running = False
        if self._timer:
            self._timer.cancel()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self.running and self._deadline > self._timer_due:
            self._set_timer()
        elif self.running:
            self.running = False
            self._on_expiry()
