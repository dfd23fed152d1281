"""Deciding when to ask the ledger for attempts, and how many."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from receiver.db.database import LOCK_TIMEOUT
from receiver.dispatch.attempts import Attempts, Finished
from receiver.dispatch.registry import Handler
from receiver.dispatch.run import Replier
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.dispatchers import announce, recover
from receiver.ledger.runs.model import Attempt, Policy, RunState, Want
from receiver.ledger.runs.scheduling import Claim, Waiting, waiting
from receiver.logs import log

__all__ = ["Dispatcher", "Finished"]

# After a crash, interrupted runs have the process to themselves for up to this many seconds.
# One of them may be what killed it, and would take fresh attempts down with it again.
_CALM = 1.0
_GLANCE = 0.25


class Dispatcher:
    def __init__(
        self,
        ledger: Ledger,
        handlers: Mapping[str, Handler],
        concurrency: int,
        resources: Any,
        replier: Replier,
    ) -> None:
        self.observers: list[Callable[[Finished], None]] = []
        self._ledger = ledger
        self._handlers = handlers
        self._concurrency = concurrency
        self._policies = {
            name: Policy(rank, each.max_attempts, each.at_most_once, "update" in each.parameters)
            for rank, (name, each) in enumerate(handlers.items())
        }
        self._attempts = Attempts(
            ledger,
            handlers,
            resources,
            replier,
            slot_is_wanted=lambda: self._backlog,
            on_settled=self._settled,
        )
        self._abandoned: dict[int, asyncio.Future[Any]] = {}
        self._owner: int | None = None
        self._stopping = False
        self._claiming = False  # a transaction is under way that may start attempts
        self._started = 0
        self._backlog = False  # runs may be due that no changed task leads to
        self._interrupted = False  # the same, of interrupted runs
        self._resumed: tuple[Attempt, float] | None = None  # and until when it has the turn
        self._calm_until = 0.0
        self._recovered_at = 0.0
        self._look_now = asyncio.Event()
        self._progress = asyncio.Event()

    @property
    def leading(self) -> bool:
        """Whether this process dispatches. On SQLite only one does."""
        return self._owner is not None and self._owner == self._ledger.db.owner

    def _only_stuck_left(self) -> bool:
        """Whether all that `drain` waits for is threads that have outlived their timeouts."""
        left = self._attempts.unsettled
        return (
            bool(left)
            and not self._claiming
            and all(work.task.done() and work.call.is_stuck for work in left)
        )

    @asynccontextmanager
    async def running(self, grace: float) -> AsyncIterator[None]:
        """Dispatch, and on leaving give the handlers `grace` seconds."""
        self._ledger.writer.claimant = self
        self._ledger.db.on_change = self._look_now.set
        with suppress(LedgerUnavailable):
            await self._keep_leading()
        watcher = asyncio.create_task(self._watch(), name="receiver.dispatcher")
        try:
            yield
        finally:
            self._stopping = True
            self._look_now.set()
            try:
                await self._until_idle(grace)
                if not self._attempts.running:  # only outcomes are left
                    await self._until_idle(LOCK_TIMEOUT)
            finally:
                self._ledger.writer.claimant = None
                left = self._attempts.abandon()
                await asyncio.wait([watcher, *left.values()], timeout=1)
                watcher.cancel()
                await asyncio.wait([watcher])

    async def drain(self, *, patience: float = math.inf) -> bool:
        """Return once no run is due or running.

        False if for `patience` seconds nothing ran but threads that had already timed out.
        """
        waited = 0.0
        while self.leading:
            await self._until_idle(_GLANCE)
            if not self._is_idle():
                waited = waited + _GLANCE if self._only_stuck_left() else 0.0
                if waited > patience:
                    return False
                continue
            started = self._started
            if await self._look(0) <= 0:
                await _wait(self._progress, 0.05)
            elif started == self._started and self._is_idle():
                break
        return True

    def want(self) -> Want | None:
        if self._owner is None or self._stopping:
            return None
        slots, resume = self._slots(), not self._resuming
        resume = resume and self._attempts.running < self._concurrency
        scan = (self._backlog and slots > 0) or (self._interrupted and resume)
        if scan:
            self._backlog = self._interrupted = False
        self._claiming = True
        return Want(self._owner, self._policies, slots, resume, scan)

    def claimed(self, want: Want, claim: Claim) -> None:
        self._claiming = False
        self._backlog = self._backlog or claim.more
        if want.owner == self._owner and self._ledger.writer.claimant is self:
            for attempt in claim.attempts:
                if attempt.resumed:
                    # Once interrupted, it is most likely a bystander. Twice, it is a suspect.
                    timeout = self._handlers[attempt.run.handler].timeout
                    turn = _CALM if attempt.number == 2 else timeout
                    self._resumed = attempt, time.monotonic() + turn
                self._attempts.start(attempt, self._abandoned)
            self._started += len(claim.attempts)
        if self._backlog and self._slots() > 0 and (claim.attempts or not want.scan):
            self._ledger.writer.wake()
        if want.scan and claim.attempts and not claim.more:
            self._look_now.set()  # for the time of the next retry
        self._progress.set()

    @property
    def _resuming(self) -> bool:
        """Interrupted runs take turns, so that one which kills the process takes no other along."""
        return self._resumed is not None and time.monotonic() < self._resumed[1]

    def _slots(self) -> int:
        if self._calm_until and time.monotonic() < self._calm_until:
            return 0
        return self._concurrency - self._attempts.running

    def _settled(self, attempt: Attempt, finished: Finished | None) -> None:
        if self._resumed and self._resumed[0] is attempt:
            self._resumed = None
        if attempt.resumed or (finished and finished.state is RunState.RETRYING):
            self._look_now.set()
        self._progress.set()
        if finished:
            for observer in self.observers:
                observer(finished)

    def _is_idle(self) -> bool:
        return not (self._claiming or self._attempts.unsettled)

    async def _until_idle(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._is_idle():
                    self._progress.clear()
                    await self._progress.wait()

    async def _watch(self) -> None:
        """Notice what no commit of ours shows: due retries, and other processes' changes."""
        interval = self._ledger.db.poll_interval
        trouble = None
        while not self._stopping:
            delay = interval
            try:
                await self._keep_leading()
                if self.leading:
                    delay = await self._look(interval)
                trouble = None
            except Exception as error:
                if str(error) != trouble:
                    unexpected = None if isinstance(error, LedgerUnavailable) else error
                    log.error("dispatcher.waiting", error=str(error), cause=unexpected)
                trouble = str(error)
            await _wait(self._look_now, min(delay, interval) if delay > 0 else interval)

    async def _keep_leading(self) -> None:
        db = self._ledger.db
        if self._owner is not None and not self.leading:
            log.warning("dispatcher.lost")  # others may already be resuming these attempts
            self._owner = None
            # An attempt that was abandoned earlier may still run, with its successor waiting.
            left = [*self._attempts.abandon().items(), *self._abandoned.items()]
            self._abandoned = {task: each for task, each in left if not each.done()}
        if self._owner is None:
            owner = await db.lead()
            if owner is not None:
                await announce(db, owner, [each.subscription for each in self._handlers.values()])
                await self._recover()
                self._owner = owner
                log.info("dispatcher.leading")
        elif db.shared and time.monotonic() - self._recovered_at >= db.poll_interval / 2:
            await self._recover()

    async def _recover(self) -> None:
        outcomes = await recover(self._ledger.db, self._ledger.clock.now())
        self._recovered_at = time.monotonic()
        for outcome in outcomes:
            log.warning("run.interrupted", run=str(outcome.run), state=outcome.state.value)
            self._calm_until = self._recovered_at + _CALM

    async def _look(self, ahead: float) -> float:
        """Ask for what is due. Returns the seconds until a run is, looking only so far ahead."""
        now = self._ledger.clock.now()
        found: Waiting = await self._ledger.db.read(
            lambda tx: waiting(tx, self._policies, now + ahead)
        )
        if not (found.interrupted or self._resuming):
            self._calm_until = 0.0
        delay = float("inf") if found.due_at is None else found.due_at - now
        self._backlog = self._backlog or delay <= 0
        self._interrupted = self._interrupted or found.interrupted
        if delay <= 0 or found.interrupted:
            self._ledger.writer.wake()
            return 0
        return delay


async def _wait(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()
