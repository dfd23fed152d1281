"""One source's agent: whatever it says about a task goes to the intake."""

from typing import TYPE_CHECKING

from receiver.agents.client import TASK_NOT_FOUND, Client
from receiver.agents.sent import AgentError
from receiver.intake import Receipt
from receiver.ledger import reconciling
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL

if TYPE_CHECKING:
    from receiver.runtime import Runtime


class Agent:
    def __init__(self, runtime: "Runtime", source: str) -> None:
        self.runtime = runtime
        self.source = source
        self.client = Client(runtime.settings, source, runtime.clock, runtime.agent_transport)

    async def refresh(self, task_id: str) -> tuple[Snapshot, Receipt] | None:
        """Ask for a task and record the answer. None: the agent does not know it."""
        as_of = await self.runtime.ledger.update_count(self.source, task_id)
        try:
            snapshot = await self.client.get_task(task_id)
        except AgentError as error:
            if error.code != TASK_NOT_FOUND:
                raise
            await self._mark_gone(task_id)
            return None
        return snapshot, await self.runtime.intake.feed(snapshot, source=self.source, as_of=as_of)

    async def cancel(self, task_id: str) -> None:
        as_of = await self.runtime.ledger.update_count(self.source, task_id)
        try:
            snapshot = await self.client.cancel_task(task_id)
        except AgentError as error:
            if error.code == TASK_NOT_FOUND:
                await self._mark_gone(task_id)
            elif error.code is None or not await self._is_over(task_id):
                raise
        else:
            await self.runtime.intake.feed(snapshot, source=self.source, as_of=as_of)
            if snapshot.status.state not in TERMINAL:
                await self.expect_news(task_id)

    async def expect_news(self, task_id: str) -> None:
        """The task was set in motion, so a long silence before says nothing about the next one."""
        due = self.runtime.clock.now() + self.runtime.settings.reconcile_after
        await reconciling.restart(self.runtime.ledger, self.source, [task_id], due=due)

    async def _is_over(self, task_id: str) -> bool:
        # One error stands both for "it has ended" and for "it cannot be stopped".
        found = await self.refresh(task_id)
        return found is None or found[0].status.state in TERMINAL

    async def _mark_gone(self, task_id: str) -> None:
        await reconciling.mark_gone(self.runtime.ledger, self.source, task_id)
        log.warning("task.gone", source=self.source, task=task_id)
