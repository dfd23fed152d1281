"""Following one task by its event stream."""

import asyncio

from receiver.agents.agent import Agent
from receiver.client.client import Answer
from receiver.client.model import Call, can_subscribe
from receiver.errors import AgentError
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log
from receiver.protocol.events import ArtifactEvent, Event, Snapshot, StatusEvent
from receiver.protocol.model import QUESTIONS, TERMINAL

_IDLE_LIMIT = 5  # times `reconcile_after` without an event, after which the stream is opened anew
_CATCH_UP = 2.0  # seconds within which a working stream delivers what a poll has found


class Subscription:
    def __init__(self, agent: Agent, task: FollowedTask) -> None:
        self._agent = agent
        self._task = task
        self._idle: asyncio.Timeout | None = None
        self._is_stopped = False
        self._artifacts_before: set[str] = set()  # those in the opening snapshot
        self._artifacts_begun: set[str] = set()  # those whose first chunk was streamed
        self._has_result = False
        self._may_have_gap = False
        self.events = 0
        self.new_updates = 0

    async def run(self) -> bool:
        """Record events until the stream ends or the task asks a question. True: it has ended."""
        agent = self._agent
        if not can_subscribe(await agent.profile(), agent.settings, agent.source):
            return False  # the card or the settings have changed since the task was sent
        call = Call(verb="subscribe", task_id=self._task.task_id)
        async with agent.client.open(call) as answer:
            event: Event | None = answer.first
            while event is not None and not self._is_stopped:
                if event.task_id not in (None, self._task.task_id):
                    raise AgentError(f"{answer.who} streamed an event of another task")
                await self._record(event)
                state = event.status.state if isinstance(event, Snapshot | StatusEvent) else None
                if state in TERMINAL or state in QUESTIONS:
                    return state in TERMINAL
                event = await self._next_event(answer)
        return False

    def expect_event(self) -> None:
        """Polling has found an update, so the stream is broken unless an event comes soon."""
        self._give_up_in(_CATCH_UP)

    def stop(self) -> None:
        self._is_stopped = True
        self._give_up_in(0)

    def _give_up_in(self, seconds: float) -> None:
        if self._idle and not self._idle.expired():
            deadline = asyncio.get_running_loop().time() + seconds
            self._idle.reschedule(min(deadline, self._idle.when() or deadline))

    async def _next_event(self, answer: Answer) -> Event | None:
        limit = max(_IDLE_LIMIT * self._agent.settings.reconcile_after, _CATCH_UP)
        try:
            async with asyncio.timeout(0 if self._is_stopped else limit) as self._idle:
                return await answer.next_event()
        except TimeoutError:
            return None
        finally:
            self._idle = None

    async def _record(self, event: Event) -> None:
        self._note(event)
        is_ending = isinstance(event, StatusEvent) and event.status.state in TERMINAL
        if is_ending and (self._may_have_gap or not self._has_result):
            await self._fetch_result()
        as_of = None if self.events else self._task.update_count
        self.events += 1
        agent = self._agent
        receipt = await agent.intake.feed(event, source=agent.source, as_of=as_of, streamed=True)
        self.new_updates += len(receipt.new)

    def _note(self, event: Event) -> None:
        """Keep track of whether the stream alone has given the whole result.

        Servers take the opening snapshot and attach the subscriber in two steps. A chunk from
        between the two is missed or comes twice.
        """
        if isinstance(event, Snapshot):
            self._artifacts_before = {artifact.id for artifact in event.artifacts}
            self._has_result = bool(event.artifacts)
            return
        self._may_have_gap |= not self.events
        if isinstance(event, ArtifactEvent):
            artifact_id = event.artifact.id
            if not event.append and artifact_id not in self._artifacts_before:
                self._artifacts_begun.add(artifact_id)
            self._may_have_gap |= artifact_id not in self._artifacts_begun
            self._has_result = True
        elif isinstance(event, StatusEvent) and event.status.state in TERMINAL:
            self._has_result |= event.status.message is not None

    async def _fetch_result(self) -> None:
        """Record the ended task as the agent has it, before the ending starts any handler."""
        agent, task_id = self._agent, self._task.task_id
        try:
            await agent.fetch(task_id, await agent.ledger.following.task(agent.source, task_id))
        except AgentError as error:
            log.warning("reconcile.failed", source=agent.source, task=task_id, error=str(error))
