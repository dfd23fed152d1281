"""One source's agent: whatever it says about a task goes to the intake."""

import httpx

from receiver.agents.client import TASK_NOT_FOUND, Client
from receiver.agents.sent import AgentError
from receiver.intake.intake import Intake, Receipt
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL
from receiver.settings import Settings


class Agent:
    def __init__(
        self,
        source: str,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self.settings = settings
        self.ledger = ledger
        self.intake = intake
        self.source = source
        self.client = Client(settings, source, ledger.clock, transport)

    async def refresh(self, task_id: str) -> tuple[Snapshot, Receipt] | None:
        """Ask for a task and record the answer. None: the agent does not know it."""
        as_of = await self.ledger.tasks.update_count(self.source, task_id)
        try:
            snapshot = await self.client.get_task(task_id)
        except AgentError as error:
            if error.code != TASK_NOT_FOUND:
                raise
            await self._mark_gone(task_id)
            return None
        return snapshot, await self.intake.feed(snapshot, source=self.source, as_of=as_of)

    async def cancel(self, task_id: str) -> None:
        as_of = await self.ledger.tasks.update_count(self.source, task_id)
        try:
            snapshot = await self.client.cancel_task(task_id)
        except AgentError as error:
            if error.code == TASK_NOT_FOUND:
                await self._mark_gone(task_id)
            elif error.code is None or not await self._is_over(task_id):
                raise
        else:
            await self.intake.feed(snapshot, source=self.source, as_of=as_of)
            if snapshot.status.state not in TERMINAL:
                await self.expect_news(task_id)

    async def expect_news(self, task_id: str) -> None:
        """The task was set in motion, so a long silence before says nothing about the next one."""
        due = self.ledger.clock.now() + self.settings.reconcile_after
        await self.ledger.following.restart(self.source, [task_id], due=due)

    async def _is_over(self, task_id: str) -> bool:
        # One error stands both for "it has ended" and for "it cannot be stopped".
        found = await self.refresh(task_id)
        return found is None or found[0].status.state in TERMINAL

    async def _mark_gone(self, task_id: str) -> None:
        await self.ledger.following.mark_gone(self.source, task_id)
        log.warning("task.gone", source=self.source, task=task_id)
