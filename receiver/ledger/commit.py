"""The transaction that the writer runs: store outcomes, record deliveries, start attempts."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from receiver.db.database import Database, Transaction
from receiver.errors import LedgerUnavailable
from receiver.ledger.counts import count
from receiver.ledger.deliveries.batch import Recording
from receiver.ledger.deliveries.entries import Entry, Receipt
from receiver.ledger.runs import claiming
from receiver.ledger.runs.handlers import Subscriptions
from receiver.ledger.runs.model import RUNS_TOPIC, Attempt, Outcome
from receiver.ledger.runs.plan import Claim, ClaimRequest
from receiver.ledger.runs.transitions import Transitions
from receiver.ledger.tasks.notice import Notice
from receiver.ledger.writer import Writer
from receiver.util.clock import Clock

_Item = Entry | Outcome | None  # None asks for a scan
_Result = Receipt | bool | Claim | None


class Claimant(Protocol):
    """A dispatcher. Each commit of its process starts as many attempts as it has room for."""

    def request(self, scan: bool) -> ClaimRequest | None: ...

    def committed(
        self, ended: Sequence[Attempt], request: ClaimRequest | None, claim: Claim | None
    ) -> None:
        """Called before the next `request`."""

    def claim_failed(self) -> None:
        """The ledger has reported an error, but may have committed the claim."""


class Commits:
    def __init__(self, db: Database, clock: Clock, subscriptions: Subscriptions) -> None:
        self.claimant: Claimant | None = None
        self.writer = Writer(self._commit)
        self._db = db
        self._clock = clock
        self._subscriptions = subscriptions

    def finish(self, outcome: Outcome, *, urgent: bool) -> asyncio.Future[bool]:
        """Store an outcome. The result is False if a recovery has taken over its run."""
        if outcome.writes:
            return self.writer.submit_user_sql(outcome)
        return self.writer.submit(outcome, urgent=urgent)

    def scan(self) -> asyncio.Future[Claim | None]:
        """Search the whole ledger for runs that can start. None: the claimant asked for none."""
        return self.writer.submit(None)

    async def notify(self, tx: Transaction, notices: Sequence[Notice]) -> None:
        """Store notices and create their runs, in any transaction that has locked their keys."""
        runs = Transitions(tx, self._clock.now(), self._subscriptions.own)
        await runs.notify(notices)
        await runs.close()

    async def shorten_hold(self, task_key: str, until: float) -> None:
        """Let the runs that wait for a task's result start by this time, even without it."""

        async def work(tx: Transaction) -> None:
            await tx.lock([task_key])
            for number in await tx.values("shorten_hold", key=task_key, until=until):
                runs = Transitions(tx, self._clock.now(), self._subscriptions.own)
                await runs.release(number, until)
                await runs.close()
                tx.announce(task_key)

        await self._db.write(work)

    async def _commit(self, items: Sequence[_Item], again: bool) -> Sequence[_Result]:
        claimant, scan = self.claimant, any(item is None for item in items)
        # The claim may be what has failed the first try.
        request = claimant.request(scan) if claimant and (scan or not again) else None
        try:
            results, ended, claim = await self._db.write(lambda tx: self._write(tx, items, request))
        except LedgerUnavailable:
            if claimant and request:
                claimant.claim_failed()
            raise
        if claimant:
            claimant.committed(ended, request, claim)
        return results

    async def _write(
        self, tx: Transaction, items: Sequence[_Item], request: ClaimRequest | None
    ) -> tuple[Sequence[_Result], list[Attempt], Claim | None]:
        """Returns the items' results, the attempts that have ended, and those that start."""
        now = self._clock.now()
        outcomes = [item for item in items if isinstance(item, Outcome)]
        deliveries = [item for item in items if isinstance(item, Entry)]
        recording = Recording(deliveries, now)
        await tx.lock(recording.locks() | {outcome.attempt.task_key for outcome in outcomes})

        runs = Transitions(tx, now, self._subscriptions.own)
        stored = await runs.finish(outcomes) if outcomes else []
        ended = [outcome.attempt for outcome in outcomes[: len(stored)]]
        if deliveries:
            await runs.subscribers()
            await recording.record(tx, runs)
            for name, value in recording.totals.items():
                runs.totals[name] += value

        claim = None
        if request and request.lock_number == self._db.owner:
            claim = await claiming.claim(runs, request, ended)
        else:
            await runs.close(totals=False)
            if ended:  # so a slot is free
                tx.announce(RUNS_TOPIC)
        await count(tx, runs.totals, recording.traffic, now)

        if len(outcomes) == len(items):
            return stored, ended, claim
        flags, receipts = iter(stored), iter(recording.receipts)
        results = [
            claim if item is None else next(flags) if isinstance(item, Outcome) else next(receipts)
            for item in items
        ]
        return results, ended, claim
