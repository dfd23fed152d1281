"""The dispatcher: it has the ledger start attempts, and hands them to an executor."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from receiver.db.database import LOCK_TIMEOUT
from receiver.dispatch.attempts import AttemptObserver, Attempts
from receiver.dispatch.executor import Executor
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs import recovery
from receiver.ledger.runs.model import RUNS_TOPIC, Attempt, Policy
from receiver.ledger.runs.plan import Claim, ClaimRequest
from receiver.logs import log

_REVIEW_INTERVAL = 1.0  # between looks for dead dispatchers. Each is followed by a scan.
_LOCKED_PAUSE = 0.02  # before trying again for runs that another replica had locked
_ERROR_PAUSE = 0.25
_DRAIN_POLL = 0.25
# A replica that is cut off stops its handlers after this share of the time until a takeover.
_STOP_AFTER = 0.8


class Dispatcher:
    """Each commit of this process asks for its `request`, and starts what there is room for.

    A commit looks only at the tasks that it changes. The loop asks for a scan of the whole ledger
    when there is a reason: a retry has fallen due, or another process has announced runs. It also
    reviews the other dispatchers.
    """

    def __init__(
        self, ledger: Ledger, executor: Executor, observers: list[AttemptObserver]
    ) -> None:
        self.observers = observers
        self.next_due_at = math.inf  # when a waiting run can start, by the ledger's clock
        self._ledger = ledger
        self._dispatchers = ledger.dispatchers
        self._executor = executor
        self._attempts = Attempts(ledger, executor, observers)
        self._loop = asyncio.get_running_loop()
        self._under_way: set[Attempt] = set()  # as the ledger has them
        self._started = 0  # attempts so far
        self._turns: dict[str, int] = {}  # `_started` at each handler's last start

        self._subscribed: Mapping[str, Policy] = {}  # the handlers that the ledger has for our app
        self._reviewed: Mapping[str, Policy] = {}  # those from which `_leading` was chosen
        self._leading: Mapping[str, Policy] = {}  # those that no other process runs for us
        self._review: recovery.Review | None = None  # the last one
        self._reviewing = asyncio.Lock()
        self._is_in_doubt = False  # whether the ledger has the same attempts as `_under_way`
        self._cut_off_timer: asyncio.TimerHandle | None = None

        self._review_at = self._scan_at = 0.0  # by the event loop's clock
        self._wake = asyncio.Event()
        self._last_error: str | None = None
        self._stopping = False

    @property
    def leading(self) -> bool:
        """False while another process runs all our handlers, or the ledger is lost."""
        return not self._executor.policies or bool(self._leading and not self._dispatchers.is_lost)

    @asynccontextmanager
    async def running(self, grace: float) -> AsyncIterator[None]:
        """Dispatch, and on leaving give the handlers `grace` seconds."""
        self._executor.on_change = self._executor_changed
        with suppress(LedgerUnavailable):
            await self._review_dispatchers()
        self._ledger.commits.claimant = self
        working = asyncio.create_task(self._work(), name="receiver.dispatcher")
        changes = self._ledger.changes
        try:
            with (
                changes.subscribe(RUNS_TOPIC, self._scan_within),
                changes.subscribe(recovery.DISPATCHERS_TOPIC, self._review_now),
            ):
                try:
                    yield
                finally:
                    self.stop_claiming()
                    with suppress(LedgerUnavailable, TimeoutError):
                        async with asyncio.timeout(LOCK_TIMEOUT * 2):
                            await self._ledger.commits.scan()  # behind any claim under way
                    await self._attempts.wait(grace)
                    await self._attempts.wait(LOCK_TIMEOUT, for_handlers=False)
        finally:
            self.stop_claiming()
            self._ledger.commits.claimant = None
            working.cancel()
            await asyncio.gather(working, self._attempts.close(), return_exceptions=True)
            if self._cut_off_timer:
                self._cut_off_timer.cancel()

    def stop_claiming(self) -> None:
        """Start no further attempt."""
        self._stopping = True

    async def drain(self, *, patience: float = math.inf) -> bool:
        """Return once nothing is running, and no run can start now.

        False if for `patience` seconds nothing ran but handlers that will not stop.
        """
        waited = 0.0
        await self._review_dispatchers()
        while not self._stopping:
            if self._attempts.unreported:
                await self._attempts.wait(_DRAIN_POLL)
                only_stuck = 0 < len(self._attempts.unreported) == self._executor.stuck
                waited = waited + _DRAIN_POLL if only_stuck else 0
                if waited > patience:
                    return False
                continue
            started, claim = self._started, await self._step()
            if not self._leading:
                break
            if self._review and self._review.awaits_takeover:
                await asyncio.sleep(_DRAIN_POLL)
            elif claim and not claim.more and started == self._started:
                break
        return True

    def request(self, scan: bool) -> ClaimRequest | None:
        lock_number, executor = self._dispatchers.lock_number, self._executor
        is_current = self._reviewed == executor.policies and not self._is_in_doubt
        if self._stopping or lock_number is None or not (self._leading and is_current):
            return None
        return ClaimRequest(
            owner=self._dispatchers.owner,
            lock_number=lock_number,
            policies=self._leading,
            slots=executor.slots,
            isolated_slots=executor.isolated_slots,
            under_way=frozenset(self._under_way),
            turns=self._turns,
            scan=scan or self._attempts.slots_are_wanted,
        )

    def committed(
        self, ended: Sequence[Attempt], request: ClaimRequest | None, claim: Claim | None
    ) -> None:
        self._under_way.difference_update(ended)
        if any(attempt.isolated for attempt in ended):  # `backlog` does not cover their slots
            self._scan_within()
        if request is None or claim is None:
            return
        for attempt in claim.attempts:
            self._started += 1
            self._turns[attempt.run.handler] = self._started
            self._under_way.add(attempt)
            self._attempts.start(attempt, request.policies[attempt.run.handler])
        if claim.scanned or claim.backlog:
            self._attempts.slots_are_wanted = claim.backlog
        if claim.scanned or claim.next_due_at < self.next_due_at:
            self.next_due_at = claim.next_due_at
            self._scan_within(max(self.next_due_at - self._ledger.clock.now(), 0.001))
        if claim.more:
            self._scan_within(0 if claim.attempts else _LOCKED_PAUSE)

    def claim_failed(self) -> None:
        self._is_in_doubt = True
        self._review_now()

    async def _work(self) -> None:
        while True:
            self._wake.clear()
            if (wake_at := min(self._review_at, self._scan_at)) <= self._loop.time():
                await self._step()
                continue
            timer = self._loop.call_at(wake_at, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()

    async def _step(self) -> Claim | None:
        """Review if that is due, and scan. An error is logged once for as long as it repeats."""
        try:
            if self._review_at <= self._loop.time():
                await self._review_dispatchers()
            self._scan_at = math.inf
            claim = await self._ledger.commits.scan() if self._leading else None
        except Exception as error:
            if str(error) == self._last_error:
                pass
            elif isinstance(error, LedgerUnavailable):
                log.error("dispatcher.waiting", error=str(error))
            else:
                log.error("ledger.claim_failed", error=str(error), cause=error)
            self._last_error = str(error)
            await asyncio.sleep(_ERROR_PAUSE)
            self._review_now()
            return None
        self._last_error = None
        return claim

    def _scan_within(self, seconds: float = 0) -> None:
        """Plan a scan, unless an earlier one is planned. That one will plan the next."""
        if (at := self._loop.time() + seconds) < self._scan_at:
            self._scan_at = at
            self._wake.set()

    def _review_now(self) -> None:
        self._review_at = 0
        self._wake.set()

    def _executor_changed(self) -> None:
        if self._reviewed != self._executor.policies:
            # Updates get runs for the new handlers from this moment on.
            self._ledger.runs.own = tuple(self._executor.policies.values())
            self._review_now()
        self._scan_within()

    async def _review_dispatchers(self) -> None:
        """Store our handlers, recover dead dispatchers' attempts, and choose what we run."""
        async with self._reviewing:
            began = self._loop.time()
            self._review_at = began + _REVIEW_INTERVAL
            policies = self._executor.policies
            self._ledger.runs.own = tuple(policies.values())
            if not policies and self._dispatchers.lock_number is None:
                return  # a process without handlers retires none
            await self._register(policies)
            review = self._review = await self._dispatchers.review()
            if review.is_registered:
                self._watch_connection(began if review.has_replicas else None)
            if self._is_in_doubt or review.is_in_doubt:
                await self._settle()

            was_leading, self._reviewed = self._leading, policies
            self._leading = {
                name: policy
                for name, policy in policies.items()
                if not any(map(policy.is_same_as, review.run_by_others))
            }
            if self._leading and not was_leading:
                log.info("dispatcher.leading")

    async def _register(self, policies: Mapping[str, Policy]) -> None:
        is_start = policies != self._subscribed  # a reconnection is none, so it retires nothing
        if self._dispatchers.is_lost and self._leading:
            log.warning("dispatcher.lost")
            self._leading = {}
        if (
            is_start
            or self._dispatchers.is_lost
            or not (self._review and self._review.is_registered)
        ):
            app = self._executor.app if is_start else None
            await self._dispatchers.register(
                list(policies.values()), self._executor.in_process, app
            )
            self._subscribed = policies

    async def _settle(self) -> None:
        """Give back the attempts that we never got, and stop those that others have taken over."""
        self._is_in_doubt = True
        # This scan claims nothing, but it ends after any claim before it.
        await self._ledger.commits.scan()
        self._attempts.abandon(await self._dispatchers.settle(frozenset(self._under_way)))
        self._is_in_doubt = False

    def _watch_connection(self, seen_alive_at: float | None) -> None:
        """Plan to stop our handlers just before other replicas may take them for dead."""
        if self._cut_off_timer:
            self._cut_off_timer.cancel()
        if seen_alive_at is not None:
            at = seen_alive_at + recovery.TAKEOVER * _STOP_AFTER
            self._cut_off_timer = self._loop.call_at(at, self._stop_if_cut_off)

    def _stop_if_cut_off(self) -> None:
        if self._dispatchers.is_lost:
            self._attempts.abandon(self._under_way)
        else:  # the reviews are only slow, but the lock may be lost at any moment
            self._cut_off_timer = self._loop.call_later(_ERROR_PAUSE, self._stop_if_cut_off)
