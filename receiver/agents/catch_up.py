"""Finding what happened to a source's unfinished tasks while nobody followed them."""

import asyncio
from collections.abc import Callable
from functools import partial

from receiver.agents.agent import Agent
from receiver.agents.outage import retry_during_outage
from receiver.client.model import PAGE_SIZE
from receiver.errors import AgentError
from receiver.ledger.tasks.following import FollowedTask, Turn
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL

WORTH_LISTING = 50  # with fewer tasks, a call for each is as cheap as ListTasks
# Tasks are made due 100 at a time, 50 ms apart, so that a large backlog does not slow deliveries.
_STEP, _BETWEEN_STEPS = 100, 0.05


class CatchUp:
    """Brings `tasks` up to date, by ListTasks where there are many.

    The tasks in `to_stream` are only made due, since a stream begins with a snapshot. `next_turn`
    gives the turn that follows a poll, for a task and its quiet time.
    """

    def __init__(
        self,
        agent: Agent,
        tasks: list[FollowedTask],
        to_stream: list[FollowedTask],
        next_turn: Callable[[FollowedTask, float], Turn],
    ) -> None:
        self._agent = agent
        self._unseen = {task.task_id: task for task in tasks}
        for task in to_stream:
            del self._unseen[task.task_id]
        self._to_stream = to_stream
        self._next_turn = next_turn

    async def run(self) -> None:
        """Record the tasks that the agent lists, and make the others due."""
        await self._make_due(self._to_stream)
        if len(self._unseen) >= WORTH_LISTING:
            try:
                await self._list()
            except AgentError as error:
                log.info("reconcile.not_listed", source=self._agent.source, error=str(error))
        await self._make_due(list(self._unseen.values()))

    async def _make_due(self, tasks: list[FollowedTask]) -> None:
        for start in range(0, len(tasks), _STEP):
            if start:
                await asyncio.sleep(_BETWEEN_STEPS)
            step = tasks[start : start + _STEP]
            await self._schedule({t.task_id: Turn(wait=0, quiet_for=self._quiet(t)) for t in step})

    async def _list(self) -> None:
        if (await self._agent.profile()).route.version != "1.0":
            return
        token = None
        # The agent may have far more tasks than these, so the search is limited.
        for _ in range(3 * (len(self._unseen) // PAGE_SIZE + 1)):
            page = await self._agent.client.list_tasks(page_token=token, with_artifacts=True)
            listed = {
                snapshot.task_id: (snapshot, self._unseen[snapshot.task_id])
                for snapshot in page.tasks
                if snapshot.task_id in self._unseen and _is_whole(snapshot)
            }
            changed = [each for each in listed.values() if not _is_unchanged(*each)]
            moved = set(await asyncio.gather(*(self._record(*each) for each in changed)))
            await self._schedule(
                {
                    task_id: self._next_turn(task, 0 if task_id in moved else self._quiet(task))
                    for task_id, (_, task) in listed.items()
                }
            )
            for task_id in listed:
                del self._unseen[task_id]
            token = page.next_token
            if token is None or not self._unseen:
                return

    async def _record(self, snapshot: Snapshot, task: FollowedTask) -> str | None:
        """Returns the task's id if the snapshot has a new update."""
        found = await retry_during_outage(partial(self._agent.record, snapshot, task))
        return task.task_id if found.new_updates else None

    def _quiet(self, task: FollowedTask) -> float:
        """The task's quiet time, including the time in which nobody asked for it."""
        unheard = max(0.0, self._agent.ledger.clock.now() - task.heard_at)
        return max(unheard, task.quiet_for or 0) if task.reconciles else unheard

    async def _schedule(self, turns: dict[str, Turn]) -> None:
        agent = self._agent
        if turns:
            await retry_during_outage(partial(agent.ledger.following.schedule, agent.source, turns))


def _is_whole(snapshot: Snapshot) -> bool:
    """An agent may leave artifacts out of a list, so an ending without any is asked for singly."""
    return snapshot.status.state not in TERMINAL or bool(snapshot.artifacts)


def _is_unchanged(snapshot: Snapshot, task: FollowedTask) -> bool:
    """A cheap test that the snapshot adds nothing. False if only recording it would tell."""
    known, status = task.dedupe_state, snapshot.status
    return (
        known.current is not None
        and status.timestamp is not None
        and (status.state, status.timestamp) == (known.current.state, known.current.timestamp)
        and len(snapshot.history) == known.history_length
        and not (status.message or snapshot.artifacts or snapshot.metadata)
        and task.gone_at is None
    )
