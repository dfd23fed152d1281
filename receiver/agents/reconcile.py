"""Asking an agent for all of its unfinished tasks at once, for `receiver reconcile`."""

import asyncio

from msgspec import Struct

from receiver.agents.agent import Agent, Fetched
from receiver.errors import AgentError, LedgerUnavailable
from receiver.ledger.tasks.following import FollowedTask

_MAX_REASONS = 5


class Reconciled(Struct, kw_only=True):
    """What came of asking agents for their unfinished tasks."""

    tasks: int = 0  # unfinished tasks found
    updates: int = 0  # new updates in the answers
    gone: int = 0  # tasks that their agent no longer knows
    failed: int = 0  # tasks without an answer
    errors: list[str] = []  # the first few distinct reasons for those


async def reconcile(agent: Agent, result: Reconciled) -> None:
    """Ask for every unfinished task now, and add to `result`."""
    tasks = await agent.ledger.following.unfinished(agent.source)
    result.tasks += len(tasks)
    waiting, following = iter(tasks), agent.ledger.following

    async def fetch(task: FollowedTask) -> Fetched | None:
        """It waits for one Retry-After, if that is no longer than an answer may take."""
        for is_last in (False, True):
            pause = agent.reads(task.account).retry_at - agent.clock.now()
            if pause > agent.settings.agent_timeout:
                break
            await asyncio.sleep(pause)
            try:
                return await agent.fetch(await following.task(agent.source, task.task_id) or task)
            except AgentError as error:
                if is_last or error.retry_after is None:
                    raise
        raise AgentError(
            f"the agent of source {agent.source!r} asks to be called later (Retry-After)"
        )

    async def work() -> None:
        for task in waiting:
            try:
                if found := await fetch(task):
                    result.updates += found.new_updates
                else:
                    await agent.mark_gone(task.task_id)
                    result.gone += 1
            except (AgentError, LedgerUnavailable) as error:
                result.failed += 1
                if str(error) not in result.errors and len(result.errors) < _MAX_REASONS:
                    result.errors.append(str(error))

    await asyncio.gather(*(work() for _ in range(agent.settings.reconcile_concurrency)))
