"""How many attempts may start now: free slots, and each handler's pause, concurrency and rate."""

import math
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.runs.model import Policy
from receiver.protocol.digest import digest

# Commits are not frequent enough to start each attempt of a high rate by itself. So a handler may
# start together the attempts of this many seconds.
_RATE_WINDOW = 0.02
# A next start that is further ahead than this was set under another clock or rate, and is ignored.
_MAX_CLOCK_SKEW = 60.0


class LimitRow(Struct):
    name: str
    paused: int
    next_start_at: float


class RunningRow(Struct):
    handler: str
    owner: int
    isolated: int
    attempts: int


class Room:
    """What one transaction may start. `take` uses it up, and `store` records the rates."""

    def __init__(self, policies: Mapping[str, Policy], now: float) -> None:
        self._policies = policies
        self._now = now
        self._closed: set[str] = set()  # paused, or locked by another replica
        self._next_start: dict[str, float] = {}
        self._started_with_rate: set[str] = set()
        self.slots = 0
        self.isolated_slots = 0
        self.running: Counter[str] = Counter()  # over all processes
        self.is_contended = False

    async def load(self, tx: Transaction, owner: int, slots: int, isolated_slots: int) -> None:
        # Locked before they are counted, so that two replicas cannot both take a last place.
        limited = {
            digest("handler", name): name
            for name, policy in self._policies.items()
            if policy.concurrency or policy.rate
        }
        if limited:
            self._closed = {limited[key] for key in limited.keys() - await tx.try_lock(limited)}
            self.is_contended = bool(self._closed)

        stored = {row.name: row for row in await tx.fetch(LimitRow, "handler_limits")}
        self._closed.update(name for name, row in stored.items() if row.paused)
        for name in limited.values():
            if rate := self._policies[name].rate:
                at = stored[name].next_start_at if name in stored else 0.0
                earliest = self._now - max(0.0, _RATE_WINDOW - 1 / rate)
                is_outdated = at > self._now + 1 / rate + _MAX_CLOCK_SKEW
                self._next_start[name] = earliest if is_outdated else max(at, earliest)

        self.slots, self.isolated_slots = slots, isolated_slots
        for row in await tx.fetch(RunningRow, "running_counts"):
            self.running[row.handler] += row.attempts
            if row.owner == owner and row.isolated:
                self.isolated_slots -= row.attempts
            elif row.owner == owner:
                self.slots -= row.attempts

    def is_open(self, handler: str) -> bool:
        """Whether the handler is one of this dispatcher's, and is not paused."""
        return handler in self._policies and handler not in self._closed

    def allowance(self, handler: str) -> float:
        """How many more attempts an open handler's own limits allow now."""
        policy = self._policies[handler]
        allowed = policy.concurrency - self.running[handler] if policy.concurrency else math.inf
        if policy.rate:
            ahead = self._now - self._next_start[handler]
            allowed = min(allowed, 1 + math.floor(ahead * policy.rate))
        return max(allowed, 0)

    def rate_allows_at(self, handler: str) -> float:
        return self._next_start.get(handler, 0.0)

    def has_slot(self, *, isolated: bool) -> bool:
        return (self.isolated_slots if isolated else self.slots) > 0

    def take(self, handler: str, *, isolated: bool) -> None:
        self.running[handler] += 1
        if isolated:
            self.isolated_slots -= 1
        else:
            self.slots -= 1
        if rate := self._policies[handler].rate:
            self._next_start[handler] += 1 / rate
            self._started_with_rate.add(handler)

    async def store(self, tx: Transaction) -> None:
        for name in sorted(self._started_with_rate):
            await tx.run("set_next_start", name=name, at=self._next_start[name])
