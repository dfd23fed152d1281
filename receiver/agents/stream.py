"""Following tasks by their event streams."""

import asyncio
import resource
from typing import TYPE_CHECKING

from receiver.agents.agent import Agent
from receiver.client.model import Call, can_subscribe
from receiver.errors import AgentError
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log
from receiver.protocol.events import ArtifactEvent, Event, Snapshot, StatusEvent
from receiver.protocol.model import QUESTIONS, TERMINAL

if TYPE_CHECKING:
    from receiver.client.client import Answer

_CATCH_UP = 2.0  # seconds within which a working stream delivers what a poll has found


class Subscription:
    def __init__(self, agent: Agent, task: FollowedTask) -> None:
        self._agent = agent
        self._task = task
        self._idle: asyncio.Timeout | None = None
        self._is_stopped = False
        self._artifacts_before: set[str] = set()  # those in the opening snapshot
        self._artifacts_begun: set[str] = set()  # those whose first chunk was streamed
        self._is_too_large = False
        self._has_result = False
        self._may_have_gap = False
        self.events = 0
        self.new_updates = 0

    async def run(self) -> bool:
        """Record events until the stream ends or the task asks. True: there is no more to get."""
        agent = self._agent
        if not can_subscribe(
            await agent.client.profile(self._task.account), agent.settings, agent.source
        ):
            return False  # the card or the settings have changed since the task was sent
        call = Call(verb="subscribe", account=self._task.account, task_id=self._task.task_id)
        async with agent.client.open(call) as answer:
            event: Event | None = answer.first
            while event is not None and not self._is_stopped:
                if event.task_id not in (None, self._task.task_id):
                    raise AgentError(f"{answer.who} streamed an event of another task")
                await self._record(event)
                if self._is_too_large:
                    return True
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

    async def _next_event(self, answer: "Answer") -> Event | None:
        """A stream may be quiet for ever, since polls check its task meanwhile."""
        try:
            async with asyncio.timeout(0 if self._is_stopped else None) as self._idle:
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
        receipt = await agent.intake.receive(event, source=agent.source, as_of=as_of, streamed=True)
        self.new_updates += len(receipt.new)
        self._is_too_large = receipt.reason is not None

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
            await agent.fetch(
                await agent.ledger.following.task(agent.source, task_id) or self._task
            )
        except AgentError as error:
            log.warning("reconcile.failed", source=agent.source, task=task_id, error=str(error))


class Streams:
    """The streams that one process has open, for all sources together."""

    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self._open: dict[tuple[str, str], Subscription] = {}

    def get(self, source: str, task_id: str) -> Subscription | None:
        return self._open.get((source, task_id))

    def has_room_for(self, source: str, task_id: str) -> bool:
        """False also for a task that has a stream already."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Each stream is a socket, and the rest of the process needs some too.
        limit = self._max_streams if files < 0 else min(self._max_streams, files // 2)
        return len(self._open) < limit and (source, task_id) not in self._open

    def add(self, agent: Agent, task: FollowedTask) -> Subscription:
        subscription = self._open[agent.source, task.task_id] = Subscription(agent, task)
        return subscription

    def remove(self, source: str, task_id: str) -> None:
        del self._open[source, task_id]

    def remove_all(self, source: str) -> None:
        self._open = {key: stream for key, stream in self._open.items() if key[0] != source}
