"""Finding the pushes that never came, by asking one source's agent for its tasks."""

import asyncio
from contextlib import suppress

from receiver.agents.agent import Agent
from receiver.agents.sent import AgentError, Reconciled
from receiver.errors import LedgerUnavailable
from receiver.intake.intake import Receipt
from receiver.logs import log
from receiver.protocol.model import TERMINAL, StatusUpdate

_POLL = 0.5  # how soon a turn that another process has set is noticed
_REST = 1.0  # after a call that failed on the way, so that a dead agent costs next to nothing
_STEP, _BETWEEN_STEPS = 100, 0.05
_REASONS = 5


class Reconciler:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._source = agent.source
        self._ledger = agent.ledger
        self._settings = agent.settings
        self._clock = agent.ledger.clock
        self._silent_until = 0.0
        self._wake = asyncio.Event()

    async def once(self, result: Reconciled) -> None:
        """Ask for every unfinished task now, and add to `result`."""
        task_ids = await self._ledger.following.unfinished(self._source)
        result.tasks += len(task_ids)
        waiting = iter(task_ids)

        async def work() -> None:
            for task_id in waiting:
                try:
                    updates = await self._ask_patiently(task_id)
                except (AgentError, LedgerUnavailable) as error:
                    result.failed += 1
                    if str(error) not in result.errors and len(result.errors) < _REASONS:
                        result.errors.append(str(error))
                else:
                    result.gone += updates is None
                    result.updates += updates or 0

        async with asyncio.TaskGroup() as group:
            for _ in range(self._settings.reconcile_concurrency):
                group.create_task(work())

    async def _ask_patiently(self, task_id: str) -> int | None:
        """Sit out one Retry-After, if it is no longer than an answer may take."""
        await self._sit_out()
        try:
            return await self._ask(task_id)
        except AgentError as error:
            if error.retry_after is None:
                raise
        await self._sit_out()
        return await self._ask(task_id)

    async def _sit_out(self) -> None:
        while (silence := self._silent_until - self._clock.now()) > 0:
            if silence > self._settings.agent_timeout:
                raise AgentError(
                    f"the agent of source {self._source!r} asks to be called later (Retry-After)"
                )
            await asyncio.sleep(min(silence, _POLL))

    async def forever(self) -> None:
        """Ask for every unfinished task, and from then on for each whose turn has come."""
        observers = self._agent.intake.observers
        observers.append(self._notice)
        asking: set[asyncio.Task[None]] = set()

        def finished(task: asyncio.Task[None]) -> None:
            asking.discard(task)
            self._wake.set()

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._make_all_due())
                while True:
                    self._wake.clear()
                    room = self._settings.reconcile_concurrency - len(asking)
                    for task_id in await self._take_due(room):
                        task = group.create_task(self._take_turn(task_id))
                        asking.add(task)
                        task.add_done_callback(finished)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL):
                            await self._wake.wait()
        finally:
            observers.remove(self._notice)

    def _notice(self, source: str, receipt: Receipt) -> None:
        """An ending may hold runs until the agent is asked, so it does not wait for the poll."""
        if source == self._source and any(
            isinstance(update, StatusUpdate) and update.state in TERMINAL for update in receipt.new
        ):
            self._wake.set()

    async def _make_all_due(self) -> None:
        """In small steps with pauses, so that a large backlog does not slow deliveries."""
        now = self._clock.now()
        task_ids = None
        while task_ids != []:
            with suppress(LedgerUnavailable):
                if task_ids is None:
                    task_ids = await self._ledger.following.unfinished(self._source)
                await self._ledger.following.restart(self._source, task_ids[-_STEP:], due=now)
                del task_ids[-_STEP:]
                self._wake.set()
            await asyncio.sleep(_BETWEEN_STEPS)

    async def _take_due(self, room: int) -> list[str]:
        if room and self._clock.now() >= self._silent_until:
            with suppress(LedgerUnavailable):  # the next poll finds the same tasks due
                return await self._ledger.following.take_due(self._source, room, self._backoff)
        return []

    def _backoff(self, asked: int) -> float:
        doubled: float = self._settings.reconcile_after * 2.0 ** min(asked, 64)
        return min(doubled, self._settings.reconcile_max)

    async def _take_turn(self, task_id: str) -> None:
        try:
            await self._ask(task_id)
        except (AgentError, LedgerUnavailable) as error:
            log.warning("reconcile.failed", source=self._source, task=task_id, error=str(error))
            if isinstance(error, AgentError) and error.retry_after is not None:
                self._keep_silent(_REST)  # "Retry-After: 0" must not make this spin
                with suppress(LedgerUnavailable):
                    until = self._silent_until
                    await self._ledger.following.postpone(self._source, task_id, until)
            elif isinstance(error, LedgerUnavailable) or error.code is None:
                self._keep_silent(_REST)
        except Exception as error:  # one task's trouble must not end the asking for all others
            log.error("reconcile.failed", cause=error, source=self._source, task=task_id)

    async def _ask(self, task_id: str) -> int | None:
        """The number of updates found. None: the agent does not know the task."""
        try:
            found = await self._agent.refresh(task_id)
        except AgentError as error:
            self._keep_silent(min(error.retry_after or 0, self._settings.reconcile_max))
            raise
        if found is None:
            return None
        if updates := len(found[1].new):
            log.info("reconcile.found", source=self._source, task=task_id, updates=updates)
        return updates

    def _keep_silent(self, seconds: float) -> None:
        self._silent_until = max(self._silent_until, self._clock.now() + seconds)
