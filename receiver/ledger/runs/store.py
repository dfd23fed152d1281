"""What a dispatcher asks of the ledger: claim attempts, and store their outcomes."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from receiver.db.database import Database, Transaction
from receiver.ledger.runs.dispatchers import DispatcherRow
from receiver.ledger.runs.limits import LimitRow, RunningRow
from receiver.ledger.runs.model import RUNS_TOPIC, Outcome, Policy
from receiver.ledger.runs.notices import add_notices
from receiver.ledger.runs.scheduling import Claim, ClaimRequest, reorder
from receiver.ledger.runs.subscribers import read_subscribers
from receiver.ledger.store import Store
from receiver.ledger.tasks.notice import Notice
from receiver.ledger.writer import Writer
from receiver.util.clock import Clock

_CLOCK_SKEW = 2.0  # seconds by which replicas' clocks may differ


class HandlerStatus(Struct, frozen=True, kw_only=True):
    """A handler that a dispatcher has stored, or that is paused."""

    name: str
    paused: bool
    running: int  # attempts under way, over all processes
    known: bool = True  # False: it is paused, but no dispatcher has stored it
    concurrency: int | None = None
    rate: float | None = None  # attempts a second
    at_most_once: bool = False


class Runs(Store):
    def __init__(
        self,
        db: Database,
        clock: Clock,
        writer: Writer[ClaimRequest, Claim],
        policies: Sequence[Policy],
    ) -> None:
        super().__init__(db, clock)
        self._writer = writer
        # This process's handlers. They get runs whether or not a dispatcher has stored them.
        self.own_policies = tuple(policies)

    def claim(self, request: ClaimRequest, *, now: bool) -> asyncio.Future[Claim | None]:
        """Start attempts in this process's next commit. With `now`, make that commit at once.

        The result is None if `withdraw_claim` came first.
        """
        return self._writer.attach(request, now=now)

    def withdraw_claim(self) -> None:
        """End the claim that is waiting for a commit, if there is one."""
        self._writer.detach()

    def finish(self, outcome: Outcome, *, urgent: bool) -> asyncio.Future[bool]:
        """Store an outcome. The result is False if a recovery has taken over its run."""
        if outcome.writes:
            return self._writer.submit_user_sql(outcome)
        return self._writer.submit(outcome, urgent=urgent)

    async def follow_clock_back(self) -> None:
        """Keep waiting runs from waiting longer because the clock has been set back."""

        async def work(tx: Transaction) -> None:
            now = self._clock.now()
            if await tx.change("follow_clock_back", now=now, future=now + _CLOCK_SKEW):
                tx.announce(RUNS_TOPIC)

        await self._db.write(work)

    async def notify(self, tx: Transaction, notices: Sequence[Notice]) -> None:
        """Store notices and create their runs. The caller has locked their `task_key`s."""
        now, totals = self._clock.now(), Counter[str]()
        subscribers = await read_subscribers(tx, self.own_policies)
        runs = await add_notices(tx, notices, subscribers, now, totals)
        await reorder(tx, (), now, runs, totals)
        tx.announce(*[notice.task_key for notice in notices])

    async def handlers(self) -> list[HandlerStatus]:
        """The handlers of this process and of the dispatchers, and any other that is paused."""

        async def read(tx: Transaction) -> list[HandlerStatus]:
            dispatchers = await tx.fetch(DispatcherRow, "dispatchers")
            dispatchers.sort(key=lambda row: row.announced)
            stored = [policy for row in dispatchers for policy in row.policies]
            policies = {policy.name: policy for policy in (*self.own_policies, *stored)}
            paused = {row.name for row in await tx.fetch(LimitRow, "handler_limits") if row.paused}
            running = Counter[str]()
            for row in await tx.fetch(RunningRow, "running_counts"):
                running[row.handler] += row.attempts
            return [
                HandlerStatus(
                    name=name,
                    paused=name in paused,
                    running=running[name],
                    concurrency=policy.concurrency,
                    rate=policy.rate,
                    at_most_once=policy.at_most_once,
                )
                for name, policy in policies.items()
            ] + [
                HandlerStatus(name=name, paused=True, running=running[name], known=False)
                for name in sorted(paused - policies.keys())
            ]

        return await self._db.read(read)
