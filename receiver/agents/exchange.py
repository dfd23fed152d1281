"""One message to an agent, and the recording of its answer, which may be a whole stream."""

import asyncio
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from receiver.agents.agent import Agent
from receiver.agents.outage import retry_during_outage
from receiver.agents.push_config import with_authentication
from receiver.agents.sent import Sent
from receiver.client.client import Answer
from receiver.client.connection import within
from receiver.client.errors import INVALID_PARAMS, UNSUPPORTED, Refusal
from receiver.client.model import Call, can_subscribe, update_mode
from receiver.errors import AgentError
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.following import FollowedTask, Mode
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.logs import log
from receiver.protocol.digest import digest
from receiver.protocol.events import Event, MessageEvent, Snapshot, StatusEvent
from receiver.protocol.model import QUESTIONS, TERMINAL, Json

_AFTER_ENDING = 1.0  # seconds for which a stream may stay open after its task has ended


class PushOffer(Struct, frozen=True):
    """A push config for the agent. A later one with the same id replaces it."""

    config_id: str
    token: str


class Exchange:
    """`task` is the task that a reply is for, as it was before the call.

    The task is bound to `token` and given `labels`.
    """

    def __init__(
        self,
        agent: Agent,
        message: Json,
        *,
        task: FollowedTask | None = None,
        token: str | None,
        labels: TaskLabels = NO_LABELS,
    ) -> None:
        self._labels = labels
        self._agent = agent
        self._settings = agent.settings
        self._source = agent.source
        self._message = message
        self._task = task
        self._token = token and token_hash(token)
        self._sent = Sent(task_id=None, context_id=None, source=agent.source)
        self._has_task = False  # whether anything but a message has come

    async def run(self, push: PushOffer | None) -> Sent:
        """Send the message. If the agent refuses the push config, send it again without."""
        # An agent may refuse a message for its content, and that says nothing about its health.
        async with self._agent.health.watching(ignore=(INVALID_PARAMS, UNSUPPORTED)):
            try:
                return await self._call(push)
            except Refusal as refusal:
                if push is None or not self._may_be_about_push(refusal):
                    raise
                reason = str(refusal)
            sent = await self._call(None)
        log.warning("agent.refused_push", source=self._source, error=reason)
        refused = digest(self._settings.push_url(self._source))
        await self._agent.client.learn(refused_push_url=refused)
        return sent

    def _may_be_about_push(self, refusal: Refusal) -> bool:
        if self._settings.source(self._source).updates == "push":
            return False
        # An agent may act on a reply although it refuses it, so a reply is not repeated on a guess.
        return refusal.is_about_push or (refusal.is_invalid_call and not self._task)

    async def _call(self, push: PushOffer | None) -> Sent:
        call = Call(verb="send", message=self._message, push_config=self._push_configs(push))
        async with self._agent.client.open(call) as answer:
            first = answer.first
            if answer.is_stream:
                await self._record_stream(answer, first)
            elif isinstance(first, Snapshot | MessageEvent):
                await self._record(first, streamed=False)
            else:
                raise AgentError(
                    f"{answer.who} answered with neither a task nor a message", lost=True
                )
        if (task_id := self._sent.task_id or self._message.get("taskId")) is not None:
            follow = self._follow_mode(pushes=push is not None)
            await retry_during_outage(
                lambda: self._agent.expect_updates(task_id, follow), self._settings.agent_timeout
            )
        return self._sent

    def _push_configs(self, push: PushOffer | None) -> dict[str, Json] | None:
        if push is None:
            return None
        settings, source = self._settings, self._source
        config = {"id": push.config_id, "url": settings.push_url(source), "token": push.token}
        return {
            each: with_authentication(config, settings, source, each) for each in ("1.0", "0.3")
        }

    def _follow_mode(self, *, pushes: bool) -> Mode:
        if self._task:
            return self._task.follow or "push"
        profile = self._agent.client.known
        if pushes and not (profile and profile.route.streams_sends):
            return "push"
        streams = profile and can_subscribe(profile, self._settings, self._source)
        return "stream" if streams else "poll"

    async def _record_stream(self, answer: Answer, first: Event) -> None:
        """Hold the stream open to its end, since closing it may stop the agent's work."""
        event: Event | None = first
        try:
            while event is not None:
                state = event.status.state if isinstance(event, Snapshot | StatusEvent) else None
                if state in TERMINAL and isinstance(event, StatusEvent):
                    await self._record_final_snapshot(answer)
                await self._record(event, streamed=True)
                # The first event of a reply's stream may still show the question that it answers.
                is_answered = self._task and event is first and isinstance(event, Snapshot)
                if state in TERMINAL or (state in QUESTIONS and not is_answered):
                    return
                async with within(self._settings.send_timeout, "send_timeout", answer.who):
                    event = await answer.next_event()
        except AgentError as error:
            # The agent has the message, so this must not lead to another try.
            log.warning(
                "stream.failed", source=self._source, task=self._sent.task_id, error=str(error)
            )

    async def _record_final_snapshot(self, answer: Answer) -> None:
        """Some agents send the whole task after its ending. The ending's handlers need that."""
        with suppress(TimeoutError, AgentError):
            async with asyncio.timeout(_AFTER_ENDING):
                after = await answer.next_event()
            if after is not None:
                await self._record(after, streamed=True)

    async def _record(self, event: Event, *, streamed: bool) -> None:
        task_id = self._sent.task_id
        if task_id is not None and not isinstance(event, MessageEvent):
            event = replace(event, task_id=task_id)  # Agno reports a failure under a new id
        is_first = self._sent.context_id is None and task_id is None
        as_of = self._task.update_count if self._task else 0
        self._has_task |= not isinstance(event, MessageEvent)
        self._sent = Sent(
            task_id=task_id or event.task_id,
            context_id=self._sent.context_id or event.context_id,
            message=event.message
            if isinstance(event, MessageEvent) and not self._has_task
            else None,
            source=self._source,
        )
        # A message without a task cannot become overdue.
        labels = self._labels if event.task_id else replace(self._labels, deadline_at=None)
        await retry_during_outage(
            lambda: self._agent.intake.feed(
                event,
                source=self._source,
                as_of=as_of if is_first else None,
                token=self._token,
                labels=labels,
                streamed=streamed,
            ),
            self._settings.agent_timeout,
        )


async def takes_push(agent: Agent) -> bool:
    return update_mode(await agent.profile(), agent.settings, agent.source) == "push"
