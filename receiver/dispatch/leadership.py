"""This process's place among the ledger's dispatchers, and which handlers it runs.

On PostgreSQL, each replica runs all its handlers. On SQLite, a handler is run by the oldest live
dispatcher that has it, and the next oldest takes over when that one dies.
"""

import asyncio
import math
from collections.abc import Mapping

from receiver.dispatch.attempts import Attempts
from receiver.dispatch.executor import Executor
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.dispatchers import DispatcherRow
from receiver.ledger.runs.model import Policy
from receiver.logs import log


class Leadership:
    def __init__(self, ledger: Ledger, executor: Executor, attempts: Attempts) -> None:
        self._ledger = ledger
        self._executor = executor
        self._attempts = attempts
        self._owner: int | None = None
        self._former_owners: set[int] = set()
        self._stored: Mapping[str, Policy] = {}  # as the ledger has them
        self._reviewed: Mapping[str, Policy] = {}  # those from which `_active` was chosen
        self._active: Mapping[str, Policy] = {}
        self._checked_at = math.inf  # by the wall clock, which may have gone back before this start
        self._refreshing = asyncio.Lock()

    @property
    def owner(self) -> int | None:
        """The number to claim attempts under. None while this process may not claim."""
        return self._owner if self._owner == self._ledger.dispatchers.owner else None

    @property
    def is_lost(self) -> bool:
        return self._owner is not None and self.owner is None

    @property
    def is_current(self) -> bool:
        """False from a change of the executor's handlers until a `refresh` has finished."""
        return self._reviewed == self._executor.capacity.policies

    @property
    def policies(self) -> Mapping[str, Policy]:
        """The handlers that this process runs."""
        return self._active if self.owner is not None else {}

    async def refresh(self) -> None:
        """Store this process's handlers, and recover the attempts of dispatchers that have died."""
        async with self._refreshing:
            if self.is_lost:
                await self._step_down()
            policies = self._executor.capacity.policies
            self._ledger.runs.own_policies = tuple(policies.values())
            if not policies and self._owner is None:
                return  # a process without handlers leaves the other dispatchers' rows alone
            dispatchers = self._ledger.dispatchers
            if self._owner is None or policies != self._stored:
                await self._register(policies)
            review = await dispatchers.review(self._former_owners)
            for outcome in review.recovered:
                run = str(outcome.attempt.run)
                log.warning("run.interrupted", run=run, state=outcome.state.value)
            if not self.is_lost and self._owner not in {row.owner for row in review.alive}:
                self._stored = {}  # our row is gone, as after restoring a backup

            was_running, self._active = self._active, self._share(policies, review.alive)
            self._reviewed = policies
            if self._active and not was_running:
                log.info("dispatcher.leading")
            if self._ledger.clock.now() < self._checked_at:
                await self._ledger.runs.follow_clock_back()
            self._checked_at = self._ledger.clock.now()

    async def _register(self, policies: Mapping[str, Policy]) -> None:
        in_process = self._executor.in_process
        owner = await self._ledger.dispatchers.register(
            list(policies.values()), in_process=in_process
        )
        if self._owner not in (None, owner):  # the connection was lost just now
            await self._step_down()
        self._owner, self._stored = owner, policies

    async def _step_down(self) -> None:
        """The connection that showed us to be alive is lost, so others may retry our attempts.

        Outcomes that are waiting for the ledger go first. Each is stored only if its run has not
        been recovered meanwhile, and then that handler does not run again.
        """
        assert self._owner is not None
        log.warning("dispatcher.lost")
        self._former_owners.add(self._owner)
        self._owner, self._active = None, {}
        self._attempts.abandon()
        await self._attempts.wait_for_outcomes()

    def _share(
        self, policies: Mapping[str, Policy], alive: list[DispatcherRow]
    ) -> Mapping[str, Policy]:
        """Of our handlers, those that no older dispatcher runs for us."""
        if self._ledger.dispatchers.share_handlers:
            return policies
        joined = next((row.joined for row in alive if row.owner == self._owner), 0)
        taken = [policy for row in alive if row.joined < joined for policy in row.policies]
        return {
            name: policy
            for name, policy in policies.items()
            if not any(policy.is_same_as(other) for other in taken)
        }
