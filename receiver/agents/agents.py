"""Talking to the agents of all sources: send, reply, cancel, track and follow."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx

from receiver.agents import checkup
from receiver.agents.agent import Agent
from receiver.agents.checkup import Checkup
from receiver.agents.follower import Follower
from receiver.agents.labels import require_text, task_labels
from receiver.agents.polling import Poller
from receiver.agents.replying import Reply
from receiver.agents.roles import FollowingRole
from receiver.agents.sending import FirstMessage
from receiver.agents.sent import Reconciled, Sent
from receiver.agents.streams import Streams
from receiver.client import messages
from receiver.errors import InvalidPayload, KeyConflict, SetupError
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.keys import Send, SendKey
from receiver.logs import log
from receiver.protocol.digest import digest, task_key
from receiver.protocol.model import QUESTIONS, Content, Json
from receiver.settings import DEFAULT_SOURCE, Settings


class Agents:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._intake = intake
        self._transport = transport
        self._agents: dict[str, Agent] = {}
        self._roles: dict[str, FollowingRole] = {}
        self._streams = Streams(settings.max_streams)

    async def aclose(self) -> None:
        for role in self._roles.values():
            await role.stop()
        for agent in self._agents.values():
            await agent.client.aclose()

    async def send(
        self,
        content: Content,
        *,
        key: str,
        source: str = DEFAULT_SOURCE,
        ref: str | None = None,
        topic: str | None = None,
        deadline: float | None = None,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        may_push: bool = True,
    ) -> Sent:
        """Start a task, once for `key`. Pass `may_push=False` if no webhook serves the source."""
        agent, stored = self._agent(source), self._key("send", source, key)
        labels = task_labels(ref=ref, topic=topic, deadline=deadline, now=self._ledger.clock.now())
        message = messages.user_message(
            stored.key, content, contextId=context_id, metadata=metadata
        )
        # The deadline is left out, since a caller who repeats the call may have less time left.
        identity = digest(message, ref) if topic is None else digest(message, ref, topic)
        send = await stored.find() or await _create_key(agent, stored, message, identity)
        _check_content(send, identity, key)
        sent = await FirstMessage(agent, stored, message, labels, may_push=may_push).deliver()
        assert sent is not None
        return sent

    async def reply(
        self,
        task_id: str,
        content: Content,
        *,
        key: str,
        source: str = DEFAULT_SOURCE,
        question: str | int | None = None,
    ) -> Sent | None:
        """Answer a question, once for `key`. None: not sent, as the question is not current.

        A caller names the `question` by the id of its update, and a run by that update's seq.
        Without it, the question is the one that the task is asking when the key is first used.
        """
        agent, stored = self._agent(source), self._key("reply", source, key)
        require_text("task_id", task_id)
        message = messages.user_message(stored.key, content, taskId=task_id)
        task = await self._ledger.following.task(source, task_id)
        current = task.status_seq if task and task.state in QUESTIONS else None
        if isinstance(question, int):
            # A handler may word its answer differently on each attempt, and it is the same reply.
            identity, seq = digest(task_id), question
        elif question is None:
            identity, seq = digest(message), current or 0
        else:
            require_text("question", question)
            identity = digest(message, question)
            seq = await self._ledger.sends.question_seq(task_key(source, task_id), question) or 0
            if not seq and task and not task.has_ended:
                raise InvalidPayload(f"question: {task_id!r} has no status update {question!r}")

        send = await stored.find()
        if send:
            _check_content(send, identity, key)
        if question is not None and seq != current and not (send and send.tries):
            log.info("reply.not_sent", source=source, task=task_id)
            return None
        if send is None:
            row: Json = {"task_key": task_key(source, task_id), "question": seq or None}
            _check_content(
                await _create_key(agent, stored, message, identity, **row), identity, key
            )
        named = None if question is None else seq
        return await Reply(agent, stored, message, task_id=task_id, question=named).deliver()

    async def cancel(self, task_id: str, *, source: str = DEFAULT_SOURCE) -> None:
        """Ask the agent to stop. A task that has ended, or that it does not know, is no error."""
        require_text("task_id", task_id)
        await self._agent(source).cancel(task_id)

    async def track(
        self,
        task_id: str,
        *,
        source: str = DEFAULT_SOURCE,
        ref: str | None = None,
        topic: str | None = None,
        deadline: float | None = None,
    ) -> Sent:
        """Adopt a task that was started elsewhere, running or ended."""
        require_text("task_id", task_id)
        labels = task_labels(ref=ref, topic=topic, deadline=deadline, now=self._ledger.clock.now())
        return await self._agent(source).track(task_id, labels)

    async def refresh(self, source: str, task_id: str) -> bool:
        """Ask for a task once and record the answer. False: the agent does not know it."""
        return await self._agent(source).refresh(task_id) is not None

    @asynccontextmanager
    async def following(self, sources: Iterable[str] | None = None) -> AsyncIterator[None]:
        """Follow the unfinished tasks of these sources, or of all, unless another process does.

        It may be nested, and may be entered and left in different asyncio tasks.
        """
        async with AsyncExitStack() as stack:
            for source in self._sources() if sources is None else sources:
                try:
                    role = self._role(source)
                except SetupError as error:
                    log.error("reconcile.off", source=source, error=str(error))
                    continue
                role.acquire()
                stack.push_async_callback(role.release)
            yield

    async def reconcile_now(self, source: str | None = None) -> Reconciled:
        """Ask for every unfinished task of one source, or of all that have an agent."""
        result = Reconciled()
        for agent in [self._agent(name) for name in self._chosen(source)]:
            await Poller(agent).poll_all(result)
        return result

    async def check(self, source: str | None = None) -> list[Checkup]:
        """Try the agent of one source, or of each, without starting a task."""

        async def check_one(name: str) -> Checkup:
            try:
                return await checkup.check(self._agent(name))
            except SetupError as error:
                return Checkup(source=name, reachable=False, error=str(error))

        return await asyncio.gather(*map(check_one, self._chosen(source)))

    def _sources(self) -> list[str]:
        return [name for name, source in self._settings.sources.items() if source.agent]

    def _chosen(self, source: str | None) -> list[str]:
        if source is not None:
            return [self._agent(source).source]
        if not (sources := self._sources()):
            raise SetupError(
                "no source has an agent to ask. Set `agent` under [sources.NAME] in receiver.toml"
            )
        return sources

    def _agent(self, source: str) -> Agent:
        if source not in self._agents:
            self._agents[source] = Agent(
                source, self._settings, self._ledger, self._intake, self._transport
            )
        return self._agents[source]

    def _role(self, source: str) -> FollowingRole:
        """Each source has its own follower and limits, so that a slow agent holds up no other."""
        if source not in self._roles:
            agent = self._agent(source)
            self._roles[source] = FollowingRole(
                self._ledger.roles, source, lambda: Follower(agent, self._streams).run()
            )
        return self._roles[source]

    def _key(self, kind: str, source: str, key: str) -> SendKey:
        require_text("key", key)
        return self._ledger.sends.key(digest(source, kind, key))


async def _create_key(agent: Agent, key: SendKey, message: Json, identity: str, **row: Any) -> Send:
    # What this agent's version cannot carry is refused now, before it uses up the key.
    messages.check_spelling(message, (await agent.profile()).route.version)
    return await key.create(identity, **row)


def _check_content(send: Send, identity: str, key: str) -> None:
    if send.content != identity:
        raise KeyConflict(
            f"the key {key!r} was used before with different content. Repeat that call exactly, "
            "or give this one a key of its own"
        )
