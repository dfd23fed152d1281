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
    """A claim is always waiting for this process's next commit, and shares that commit's sync.

    The claim also scans the ledger when there is a reason to: a retry has fallen due, runs are
    waiting for a slot, or another process has announced runs.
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
        self._started = 0
        self._turns: dict[str, int] = {}  # `_started` at each handler's last start
        self._scan_wanted = asyncio.Event()
        self._review_wanted = asyncio.Event()
        self._scan_waiters: list[asyncio.Future[Claim | None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._stopping = False
        self._last_error: str | None = None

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
            self._scan_after(math.inf)
            await asyncio.gather(
                claiming, reviewing, self._attempts.close(), return_exceptions=True
            )

    def stop_claiming(self) -> None:
        """Start no further attempt."""
        self._stopping = True
        self._request_scan()

    async def drain(self, *, patience: float = math.inf) -> bool:
        """Return once nothing is running, and no run can start now.

        False if for `patience` seconds nothing ran but handlers that will not stop.
        """
        waited = 0.0
        await self._leadership.refresh()
        while not self._stopping:
            await self._attempts.wait(_DRAIN_POLL)
            if self._attempts.count:
                waited = waited + _DRAIN_POLL if self._attempts.count == self._executor.stuck else 0
                if waited > patience:
                    return False
                continue
            started = self._started
            self._scan_waiters.append(scanned := asyncio.get_running_loop().create_future())
            self._request_scan()
            claim = await scanned
            if not self._leadership.policies:
                break
            if claim and not claim.more and started == self._started:
                break
        return True

    async def _claim_forever(self) -> None:
        backlog = False
        while not self._stopping:
            waiters, self._scan_waiters = self._scan_waiters, []
            claim = None
            try:
                claim = await self._claim(backlog)
            except Exception as error:
                if isinstance(error, LedgerUnavailable):
                    self._log_once(error)
                elif str(error) != self._last_error:
                    log.error("ledger.claim_failed", cause=error)
                    self._last_error = str(error)
                await asyncio.sleep(_ERROR_PAUSE)
                self._scan_wanted.set()
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(claim)
            if claim:
                self._last_error = None
                self._plan_scan(claim)
                backlog = claim.backlog or (backlog and not claim.scanned)
                self._attempts.slots_are_wanted = backlog
        for waiter in self._scan_waiters:
            waiter.cancel()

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
                self._attempts.start(attempt, policies[attempt.run.handler])
        return claim

    def _plan_scan(self, claim: Claim) -> None:
        if claim.scanned or claim.next_due_at < self.next_due_at:
            self.next_due_at = claim.next_due_at
            self._scan_after(self.next_due_at - self._ledger.clock.now())
        if claim.more and claim.attempts:
            self._scan_wanted.set()
        elif claim.more:
            self._scan_after(_LOCKED_PAUSE)

    def _scan_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if seconds <= _REVIEW_INTERVAL:  # a later time is found again by the scan after a review
            delay = max(seconds, 0.001)
            self._timer = asyncio.get_running_loop().call_later(delay, self._request_scan)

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
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_INTERVAL):
                    await self._review_wanted.wait()
            self._review_wanted.clear()
            try:
                await self._leadership.refresh()
            except Exception as error:
                self._log_once(error)
            self._request_scan()

    def _log_once(self, error: Exception) -> None:
        if str(error) != self._last_error:
            unexpected = None if isinstance(error, LedgerUnavailable) else error
            log.error("dispatcher.waiting", error=str(error), cause=unexpected)
        self._last_error = str(error)
