"""One writer that commits whatever has queued, so that many deliveries share one sync."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from receiver.clock import Clock
from receiver.db.database import Database, Transaction
from receiver.errors import LedgerUnavailable
from receiver.ledger.counts import count
from receiver.ledger.deliveries.batch import Recording
from receiver.ledger.deliveries.entries import Entry, Invalid, Receipt
from receiver.ledger.runs.dispatchers import subscribed
from receiver.ledger.runs.model import Outcome, Subscription, Want
from receiver.ledger.runs.outcomes import finish_some
from receiver.ledger.runs.scheduling import Claim, schedule
from receiver.logs import log

_MAX_ITEMS = 256
_MAX_BYTES = 16 * 2**20
# An outcome that nothing waits for may ride with the next delivery, so that a lone sender's
# delivery does not queue behind a sync of its own handler's outcome.
_LINGER = 0.002

_Queued = tuple[Entry | Invalid | Outcome, asyncio.Future[Any]]


class Claimant(Protocol):
    """A dispatcher. Its attempts start in the commits of deliveries and outcomes."""

    def want(self) -> Want | None: ...

    def claimed(self, want: Want, claim: Claim) -> None:
        """Follows each `want`, whether or not anything was committed."""


class Writer:
    def __init__(self, db: Database, clock: Clock, subscriptions: Sequence[Subscription]) -> None:
        self._db = db
        self._clock = clock
        self._subscriptions = subscriptions
        self._main: deque[_Queued] = deque()
        # A user's statement can take its whole transaction down, so these stay apart.
        self._effects: deque[_Queued] = deque()
        self._wake = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._work(), name="receiver.writer")
        self.claimant: Claimant | None = None
        self.last_error: str | None = None  # why the last commit failed, if it did

    def record(self, item: Entry | Invalid) -> asyncio.Future[Receipt]:
        """Resolves once the delivery is on disk."""
        self._wake.set()
        return self._enqueue(self._main, item)

    def finish(self, outcome: Outcome, *, urgent: bool) -> asyncio.Future[bool]:
        """Resolves once the outcome is on disk, or to False if the run has moved on."""
        if urgent or outcome.writes:
            self._wake.set()
        elif self._linger is None:
            self._linger = self._loop.call_later(_LINGER, self._wake.set)
        return self._enqueue(self._effects if outcome.writes else self._main, outcome)

    def wake(self) -> None:
        """Have the claimant asked what it wants."""
        self._wake.set()

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        await self._task

    def _enqueue(
        self, queue: deque[_Queued], item: Entry | Invalid | Outcome
    ) -> asyncio.Future[Any]:
        if self._closing:
            raise LedgerUnavailable("the ledger is closed")
        future = self._loop.create_future()
        queue.append((item, future))
        return future

    async def _work(self) -> None:
        alone: deque[_Queued] = deque()
        while not (self._closing and not (self._main or self._effects or alone)):
            await self._wake.wait()
            self._wake.clear()
            if self._linger:
                self._linger.cancel()
                self._linger = None
            batch = _take(self._main)
            if not await self._commit(batch):
                for queued in batch:  # at once and in order, since order is part of identity
                    await self._commit([queued])
            if self._effects and not await self._commit(batch := _take(self._effects)):
                alone.extend(batch)
            if alone:  # one a turn, so that deliveries are not kept waiting
                await self._commit([alone.popleft()])
            if self._closing or self._effects or alone or (self._main and not self._linger):
                self._wake.set()

    async def _commit(self, batch: list[_Queued]) -> bool:
        """Settle the batch's futures, or return False if its items must be tried one by one."""
        claimant = self.claimant
        want = claimant.want() if claimant else None
        items = [item for item, _ in batch]
        claim = Claim()
        try:
            if not batch and not (want and want.scan):
                return True
            receipts, stored, claim = await self._db.write(lambda tx: self._write(tx, items, want))
        except Exception as error:
            if isinstance(error, LedgerUnavailable):
                self.last_error = str(error)
            elif len(batch) > 1:
                return False
            elif not batch:
                log.error("ledger.claim_failed", cause=error)
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            if batch:
                self.last_error = None
            in_order = iter(receipts)
            left = []
            for item, future in batch:
                result = stored.get(id(item)) if isinstance(item, Outcome) else next(in_order)
                if result is None:
                    left.append((item, future))
                elif not future.done():
                    future.set_result(result)
            self._effects.extendleft(reversed(left))
        finally:
            if claimant and want:
                claimant.claimed(want, claim)
        return True

    async def _write(
        self, tx: Transaction, items: list[Entry | Invalid | Outcome], want: Want | None
    ) -> tuple[list[Receipt], dict[int, bool], Claim]:
        """Returns the receipts, whether each outcome was stored, and what was started.

        Outcomes go by their `id`. One that is missing has to wait for the next turn.
        """
        now, owner = self._clock.now(), self._db.owner
        if want and want.owner != owner:
            want = None
        outcomes = [item for item in items if isinstance(item, Outcome) and item.owner == owner]
        deliveries = [item for item in items if not isinstance(item, Outcome)]
        recording = Recording(deliveries, now)
        await tx.lock(recording.locks() | {outcome.task_key for outcome in outcomes})
        stored = {id(i): False for i in items if isinstance(i, Outcome) and i.owner != owner}
        stored.update(zip(map(id, outcomes), await finish_some(tx, outcomes, now), strict=False))
        outcomes = [outcome for outcome in outcomes if stored.get(id(outcome))]
        if deliveries:
            sole = want is not None and not self._db.shared  # no other dispatcher can exist
            own = self._subscriptions
            await recording.record(tx, own if sole else await subscribed(tx, own))
        lines = recording.lines | {(each.run.task, each.run.handler) for each in outcomes}
        claim = await schedule(tx, lines, now, want, recording.runs)
        await count(tx, recording.totals, recording.traffic, now)
        return recording.receipts, stored, claim


def _take(queue: deque[_Queued]) -> list[_Queued]:
    batch: list[_Queued] = []
    size = 0
    while queue and len(batch) < _MAX_ITEMS and size < _MAX_BYTES:
        batch.append(queue.popleft())
        item = batch[-1][0]
        size += 0 if isinstance(item, Outcome) else len(item.body.content)
    return batch
