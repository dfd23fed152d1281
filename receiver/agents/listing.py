"""Polling many tasks of one source together, by ListTasks."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from receiver.agents.agent import Agent, concerns_all
from receiver.client.model import PAGE_SIZE
from receiver.errors import AgentError
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL

_WORTH_LISTING = 50  # with fewer open tasks, a call for each is cheap enough
_CALLS_A_SECOND, _LONGEST_REST = 3, 7.0  # the pace of polls where tasks are listed
_AFTER_USELESS_LIST = 60.0  # seconds for which tasks are then polled singly


class Listing:
    """Each task that is added goes to `record` with what is listed of it, or to `poll_singly`."""

    def __init__(
        self,
        agent: Agent,
        start: Callable[[Coroutine[Any, Any, object]], None],
        record: Callable[[Snapshot, FollowedTask], Awaitable[None]],
        poll_singly: Callable[[dict[str, FollowedTask]], None],
    ) -> None:
        self.next_at = 0.0  # by the monotonic clock
        self._agent = agent
        self._source = agent.source
        self._following = agent.ledger.following
        self._start = start
        self._record = record
        self._poll_singly = poll_singly
        self._waiting: dict[str, FollowedTask] = {}  # by id
        self._listing: dict[str, FollowedTask] = {}
        self._lists_again_at = 0.0

    async def is_worthwhile(self) -> bool:
        profile = self._agent.client.known
        if (profile and not profile.lists) or time.monotonic() < self._lists_again_at:
            return False
        return await self._following.count(self._source, _WORTH_LISTING) >= _WORTH_LISTING

    def add(self, task: FollowedTask) -> None:
        if task.task_id not in self._listing:
            self._waiting[task.task_id] = task

    def start(self) -> float:
        """Returns the seconds until the tasks that wait for a list may have it."""
        wait = self.next_at - time.monotonic()
        if self._waiting and not self._listing and wait <= 0:
            self._listing, self._waiting = self._waiting, {}
            self._start(self._list_all())
        return wait if self._waiting and wait > 0 else math.inf

    async def _list_all(self) -> None:
        """Poll the waiting tasks in whichever way takes fewer calls, and then rest."""
        accounts = defaultdict[str | None, dict[str, FollowedTask]](dict)
        for task_id, task in self._listing.items():
            accounts[task.account][task_id] = task
        try:
            pages = 1 + (await self._following.count(self._source, 10**6) - 1) // PAGE_SIZE
            many = [each for each in accounts.items() if len(each[1]) > pages]
            calls = sum([await self._list(account, tasks, pages) for account, tasks in many])
            for unseen in accounts.values():
                self._poll_singly(unseen)
            calls += min(sum(map(len, accounts.values())), pages)
            self.next_at = time.monotonic() + min(calls / _CALLS_A_SECOND, _LONGEST_REST)
        finally:
            self._listing = {}

    async def _list(self, account: str | None, unseen: dict[str, FollowedTask], pages: int) -> int:
        """Record the listed tasks and take them out of `unseen`. Returns the number of calls."""
        agent, calls, token, has_helped = self._agent, 0, None, False
        try:
            # The agent may have far more tasks than ours, so the search is limited.
            while unseen and calls < 3 * pages and (await agent.client.profile(account)).lists:
                calls += 1
                async with asyncio.timeout(agent.patience):
                    page = await agent.client.list_tasks(
                        account=account, page_token=token, with_artifacts=True
                    )
                ours = {each.task_id: each for each in page.tasks if each.task_id in unseen}
                # An agent may leave artifacts out of a list, so an ending without any is polled.
                whole = [e for e in ours.values() if e.artifacts or e.status.state not in TERMINAL]
                has_helped |= bool(whole)
                await asyncio.gather(*(self._record(e, unseen.pop(e.task_id)) for e in whole))
                self._poll_singly({each: unseen.pop(each) for each in ours if each in unseen})
                if (token := page.next_token) is None:
                    break
        except (AgentError, TimeoutError) as error:
            reason = str(error) or "it took longer than reconcile_hold"
            log.info("reconcile.not_listed", source=self._source, error=reason)
            if isinstance(error, AgentError) and concerns_all(error):
                agent.reads(account).pause(agent.retry_after(error))
                await agent.note_failure(error, account)
                return calls
            has_helped = False
        if has_helped:
            await agent.note_health(None)
        else:
            self._lists_again_at = time.monotonic() + _AFTER_USELESS_LIST
        return calls
