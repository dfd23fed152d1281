"""Asking an agent for its tasks, and leaving it alone when it asks for that."""

import asyncio

from receiver.agents.agent import Agent, Refreshed
from receiver.agents.sent import Reconciled
from receiver.errors import AgentError, LedgerUnavailable
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log

_MAX_REASONS = 5


class Poller:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clock = agent.ledger.clock
        self.paused_until = 0.0

    def pause(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, self._clock.now() + seconds)

    def note_retry_after(self, error: AgentError) -> None:
        self.pause(min(error.retry_after or 0, self._agent.settings.reconcile_max))

    async def poll(self, task: FollowedTask) -> Refreshed | None:
        """Ask for a task and record the answer. None: the agent does not know it."""
        try:
            found = await self._agent.fetch(task.task_id, task)
        except AgentError as error:
            self.note_retry_after(error)
            raise
        if found and found.new_updates:
            source = self._agent.source
            log.info("reconcile.found", source=source, task=task.task_id, updates=found.new_updates)
        return found

    async def poll_all(self, result: Reconciled) -> None:
        """Ask for every unfinished task now, and add to `result`."""
        agent = self._agent
        tasks = await agent.ledger.following.unfinished(agent.source)
        result.tasks += len(tasks)
        waiting = iter(tasks)

        async def work() -> None:
            for task in waiting:
                try:
                    if found := await self._poll_patiently(task.task_id):
                        result.updates += found.new_updates
                    else:
                        await agent.mark_gone(task.task_id)
                        result.gone += 1
                except (AgentError, LedgerUnavailable) as error:
                    result.failed += 1
                    if str(error) not in result.errors and len(result.errors) < _MAX_REASONS:
                        result.errors.append(str(error))

        async with asyncio.TaskGroup() as group:
            for _ in range(agent.settings.reconcile_concurrency):
                group.create_task(work())

    async def _poll_patiently(self, task_id: str) -> Refreshed | None:
        """Wait for one Retry-After, if it is no longer than an answer may take."""
        try:
            return await self._poll_after_pause(task_id)
        except AgentError as error:
            if error.retry_after is None:
                raise
        return await self._poll_after_pause(task_id)

    async def _poll_after_pause(self, task_id: str) -> Refreshed | None:
        agent = self._agent
        while (pause := self.paused_until - self._clock.now()) > 0:
            if pause > agent.settings.agent_timeout:
                raise AgentError(
                    f"the agent of source {agent.source!r} asks to be called later (Retry-After)"
                )
            await asyncio.sleep(pause)
        task = await agent.ledger.following.task(agent.source, task_id)
        return await self.poll(task) if task else None
