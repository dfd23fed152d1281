"""Firing deadlines: ask the agent once more, then create the `on_overdue` runs."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from receiver.background import in_background
from receiver.db.database import Transaction
from receiver.errors import LedgerDamaged, LedgerUnavailable, ReceiverError
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.deadlines import Deadline
from receiver.ledger.tasks.notice import Notice
from receiver.logs import log
from receiver.protocol.digest import digest
from receiver.settings import Settings

if TYPE_CHECKING:
    from receiver.agents.agents import Agents

_LONGEST_SLEEP = 60.0  # timers do not notice when the wall clock is set or the machine sleeps
_OUTAGE_PAUSE = 1.0


class Deadlines:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        agents: Callable[[], "Agents"],
        intake: Intake,
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._agents = agents
        self._intake = intake

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Fire each source's deadlines in the background, while no other process does.

        Each source has its own role and loop. So neither a process whose settings lack a source
        nor another source's slow agent can hold up its deadlines.
        """
        async with AsyncExitStack() as stack:
            for source in self._settings.sources:
                role, job = f"deadlines-{source}", partial(self._watch, source)
                await stack.enter_async_context(in_background(self._ledger.roles, role, [job]))
            yield

    async def next_due_at(self) -> float:
        """When the earliest deadline that has not fired is due, or infinity."""
        earliest = self._ledger.deadlines.earliest
        due = [each.due_at for name in self._settings.sources for each in await earliest(name, 1)]
        return min(due, default=math.inf)

    async def fire_due(self) -> None:
        """Fire the deadlines that have passed, one by one."""
        for source in self._settings.sources:
            while earliest := await self._ledger.deadlines.earliest(source, 1):
                if earliest[0].due_at > self._ledger.clock.now():
                    break
                await self._fire(source, earliest[0])

    async def _watch(self, source: str) -> None:
        limit = self._settings.reconcile_concurrency
        firing: set[str] = set()  # task keys
        changed = asyncio.Event()

        async def fire(deadline: Deadline) -> None:
            try:
                await self._fire(source, deadline)
            except Exception as error:  # one damaged task must not stop the other deadlines
                if isinstance(error, LedgerUnavailable) and not isinstance(error, LedgerDamaged):
                    log.warning("background.waiting", error=str(error))
                    await asyncio.sleep(_OUTAGE_PAUSE)
                else:
                    log.error("background.failed", cause=error, task=deadline.task_id)
                    await asyncio.sleep(_LONGEST_SLEEP)
            firing.remove(deadline.key)
            changed.set()

        with self._ledger.changes.subscribe("deadlines", changed.set):
            async with asyncio.TaskGroup() as group:
                while True:
                    changed.clear()
                    sleep = _LONGEST_SLEEP
                    # Copied first: a deadline that fires during the read may still be listed.
                    started = set(firing)
                    try:
                        earliest = await self._ledger.deadlines.earliest(source, limit)
                    except LedgerUnavailable:
                        earliest, sleep = [], _OUTAGE_PAUSE
                    for deadline in earliest:
                        if (remaining := deadline.due_at - self._ledger.clock.now()) > 0:
                            sleep = min(sleep, remaining)
                        elif deadline.key not in started and len(firing) < limit:
                            firing.add(deadline.key)
                            group.create_task(fire(deadline))
                    with suppress(TimeoutError):
                        async with asyncio.timeout(sleep):
                            await changed.wait()

    async def _fire(self, source: str, deadline: Deadline) -> None:
        if self._settings.sources[source].agent:
            await self._ask_agent(source, deadline.task_id)
        await self._intake.record_spooled(deadline.key)  # its ending may be in the spool

        async def mark(tx: Transaction) -> bool:
            key = deadline.key
            await tx.lock([key])
            if is_new := await self._ledger.deadlines.mark_overdue(key, tx):
                notice = Notice(task_key=key, kind="overdue", id=digest(key, "overdue"))
                await self._ledger.notify(tx, [notice])
            return is_new

        if await self._ledger.db.write(mark):
            log.warning("task.overdue", source=source, task=deadline.task_id)

    async def _ask_agent(self, source: str, task_id: str) -> None:
        """The task may have ended unnoticed. An agent that cannot say has missed the deadline."""
        try:
            await self._agents().refresh(source, task_id)
        except LedgerUnavailable:
            raise  # the answer, which may be an ending, was not recorded
        except ReceiverError as error:
            log.warning("reconcile.failed", source=source, task=task_id, error=str(error))
        except Exception as error:
            log.error("reconcile.failed", cause=error, source=source, task=task_id)
