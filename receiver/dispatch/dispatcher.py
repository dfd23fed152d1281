"""The loop that claims attempts from the ledger and starts them."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from receiver.db.database import LOCK_TIMEOUT
from receiver.dispatch.attempts import AttemptObserver, Attempts
from receiver.dispatch.executor import Executor
from receiver.dispatch.leadership import Leadership
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.dispatchers import DISPATCHERS_TOPIC
from receiver.ledger.runs.model import RUNS_TOPIC
from receiver.ledger.runs.scheduling import Claim, ClaimRequest
from receiver.logs import log

_REVIEW_INTERVAL = 1.0  # between looks for dead dispatchers. Each is followed by a scan.
_LOCKED_PAUSE = 0.02  # before trying again for runs that another replica had locked
_ERROR_PAUSE = 0.25
_DRAIN_POLL = 0.25


class Dispatcher:
    """A claim is a request to the ledger to start as many attempts as there is room for.

    One is always waiting for this process's next commit, and shares that commit's sync. It looks
    only at the tasks that the commit changes, unless there is a reason to scan the whole ledger:
    a retry has fallen due, runs are waiting for a slot, or another process has announced runs.
    """

    def __init__(
        self, ledger: Ledger, executor: Executor, observers: list[AttemptObserver]
    ) -> None:
        self.observers = observers
        self.next_due_at = math.inf  # when a waiting run can start, by the ledger's clock
        self._ledger = ledger
        self._executor = executor
        self._attempts = Attempts(ledger, executor, observers)
        self._leadership = Leadership(ledger, executor, self._attempts)
        self._started = 0  # attempts so far
        self._turns: dict[str, int] = {}  # `_started` at each handler's last start
        self._scan_wanted = asyncio.Event()
        self._review_wanted = asyncio.Event()
        self._scan_waiters: list[asyncio.Future[Claim | None]] = []
        self._timer: asyncio.TimerHandle | None = None  # for the next scan
        self._timer_at = math.inf  # by the event loop's clock
        self._stopping = False

    @property
    def leading(self) -> bool:
        """False while another process runs all our handlers, or the ledger is lost."""
        return bool(self._leadership.policies) or not self._executor.capacity.policies

    @asynccontextmanager
    async def running(self, grace: float) -> AsyncIterator[None]:
        """Dispatch, and on leaving give the handlers `grace` seconds."""
        self._executor.on_change = self._executor_changed
        with suppress(LedgerUnavailable):
            await self._leadership.refresh()
        self._scan_wanted.set()
        claiming = asyncio.create_task(self._claim_forever(), name="receiver.dispatcher")
        reviewing = asyncio.create_task(self._review_forever(), name="receiver.leadership")
        changes = self._ledger.changes
        try:
            with (
                changes.subscribe(RUNS_TOPIC, self._request_scan),
                changes.subscribe(DISPATCHERS_TOPIC, self._review_wanted.set),
            ):
                try:
                    yield
                finally:
                    self.stop_claiming()
                    await asyncio.wait([claiming], timeout=LOCK_TIMEOUT * 2)
                    await self._attempts.wait(grace)
                    await self._attempts.wait_for_outcomes(LOCK_TIMEOUT)
        finally:
            claiming.cancel()
            reviewing.cancel()
            self._cancel_timer()
            await asyncio.gather(
                claiming, reviewing, self._attempts.close(), return_exceptions=True
            )

    def stop_claiming(self) -> None:
        """Start no further attempt."""
        self._stopping = True
        self._request_scan()  # which wakes the loop, so that it ends

    async def drain(self, *, patience: float = math.inf) -> bool:
        """Return once nothing is running, and no run can start now.

        False if for `patience` seconds nothing ran but handlers that will not stop.
        """
        waited = 0.0
        await self._leadership.refresh()
        while not self._stopping:
            if self._attempts.count:
                await self._attempts.wait(_DRAIN_POLL)
                only_stuck = 0 < self._attempts.count == self._executor.stuck
                waited = waited + _DRAIN_POLL if only_stuck else 0
                if waited > patience:
                    return False
                continue
            started = self._started
            self._scan_waiters.append(scanned := asyncio.get_running_loop().create_future())
            self._request_scan()
            claim = await scanned
            if not self._leadership.policies:
                break
            if claim and not claim.more and started == self._started and not self._attempts.count:
                break
        return True

    async def _claim_forever(self) -> None:
        backlog = False  # due runs may be waiting for a slot, so every claim scans
        has_failed = False
        errors = _ErrorLog("ledger.claim_failed")
        while not self._stopping:
            waiters, self._scan_waiters = self._scan_waiters, []
            claim = None
            try:
                if has_failed and (owner := self._leadership.owner) is not None:
                    # The failed claim may have been committed, with attempts that nobody runs.
                    await self._ledger.dispatchers.give_back(owner, self._attempts.runs)
                has_failed = False
                claim = await self._claim(backlog)
            except Exception as error:
                has_failed = True
                errors.add(error)
                await asyncio.sleep(_ERROR_PAUSE)
                self._scan_wanted.set()
            _answer(waiters, claim)
            if claim:
                errors.clear()
                self._plan_scan(claim)
                backlog = claim.backlog or (backlog and not claim.scanned)
                self._attempts.slots_are_wanted = backlog
        _answer(self._scan_waiters, None)

    async def _claim(self, backlog: bool) -> Claim | None:
        """Start what this process's next commit claims. None if the wait was cut short."""
        scan_now = self._scan_wanted.is_set()
        self._scan_wanted.clear()
        owner, policies = self._leadership.owner, self._leadership.policies
        if owner is None or not policies or not self._leadership.is_current:
            if not scan_now:
                await self._scan_wanted.wait()
            return None
        capacity = self._executor.capacity
        request = ClaimRequest(
            owner=owner,
            policies=policies,
            slots=capacity.slots,
            isolated_slots=capacity.isolated_slots,
            turns=self._turns,
            scan=scan_now or backlog,
        )
        claim = await self._ledger.runs.claim(request, now=scan_now)
        if claim is None and scan_now:
            self._scan_wanted.set()
        if claim and owner == self._leadership.owner:  # else a recovery will find the attempts
            for attempt in claim.attempts:
                self._started += 1
                self._turns[attempt.run.handler] = self._started
                task = self._attempts.start(attempt, policies[attempt.run.handler])
                if attempt.isolated:  # `backlog` does not cover the runs that wait for its slot
                    task.add_done_callback(lambda _: self._request_scan())
        return claim

    def _plan_scan(self, claim: Claim) -> None:
        if claim.scanned or claim.next_due_at < self.next_due_at:
            self.next_due_at = claim.next_due_at
            self._scan_within(self.next_due_at - self._ledger.clock.now())
        if claim.more and claim.attempts:
            self._scan_wanted.set()
        elif claim.more:
            self._scan_within(_LOCKED_PAUSE)

    def _scan_within(self, seconds: float) -> None:
        """Plan a scan, unless an earlier one is planned. That one will plan the next."""
        loop = asyncio.get_running_loop()
        delay = max(seconds, 0.001)
        if loop.time() + delay < self._timer_at:
            self._cancel_timer()
            self._timer, self._timer_at = (
                loop.call_later(delay, self._on_timer),
                loop.time() + delay,
            )

    def _on_timer(self) -> None:
        self._cancel_timer()
        self._request_scan()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _request_scan(self) -> None:
        self._scan_wanted.set()
        self._ledger.runs.withdraw_claim()

    def _executor_changed(self) -> None:
        if not self._leadership.is_current:
            # Updates get runs for the new handlers from this moment on.
            self._ledger.runs.own_policies = tuple(self._executor.capacity.policies.values())
            self._review_wanted.set()
        self._request_scan()

    async def _review_forever(self) -> None:
        errors = _ErrorLog("dispatcher.waiting")
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_INTERVAL):
                    await self._review_wanted.wait()
            self._review_wanted.clear()
            try:
                await self._leadership.refresh()
            except Exception as error:
                errors.add(error)
            else:
                errors.clear()
            self._request_scan()


class _ErrorLog:
    """Logs a loop's error once for as long as it repeats."""

    def __init__(self, unexpected_event: str) -> None:
        self._unexpected_event = unexpected_event
        self._last: str | None = None

    def add(self, error: Exception) -> None:
        if str(error) == self._last:
            return
        self._last = str(error)
        if isinstance(error, LedgerUnavailable):
            log.error("dispatcher.waiting", error=str(error))
        else:
            log.error(self._unexpected_event, error=str(error), cause=error)

    def clear(self) -> None:
        self._last = None


def _answer(waiters: list[asyncio.Future[Claim | None]], claim: Claim | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(claim)
