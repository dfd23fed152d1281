"""Talking to the agents of all sources: send, reply, cancel and reconcile."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx

from receiver.agents import requests
from receiver.agents.agent import Agent
from receiver.agents.outgoing import Opening, Reply
from receiver.agents.reconciler import Reconciler
from receiver.agents.sent import Reconciled, Sent
from receiver.background import in_background
from receiver.errors import InvalidPayload, KeyConflict, SetupError
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends import Send, SendKey
from receiver.ledger.tokens import token_hash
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

    async def aclose(self) -> None:
        for agent in self._agents.values():
            await agent.client.aclose()

    async def send(
        self,
        parts: Content,
        *,
        key: str,
        source: str = DEFAULT_SOURCE,
        ref: str | None = None,
        topic: str | None = None,
        deadline: float | None = None,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Sent:
        """Start a task, once for `key`."""
        agent = self._agent(source)
        stored = self._key("send", source, key)
        if ref is not None and not isinstance(ref, str):
            raise InvalidPayload(f"ref must be text, not {type(ref).__name__}")
        message = _message(agent, stored, parts, contextId=context_id, metadata=metadata)
        content = digest(message, ref)
        _check_content(await stored.open(content), content, key)
        sent = await Opening(agent, stored, message, ref=ref).deliver()
        assert sent is not None
        return sent

    async def reply(
        self,
        task_id: str,
        parts: Content,
        *,
        key: str,
        source: str = DEFAULT_SOURCE,
        question: int | str | None = None,
    ) -> Sent | None:
        """Answer a question, once for `key`. None: not sent, as the question is not current.

        A run names its `question` by the seq of its update. Other callers answer the one that the
        task is asking when the key is first used.
        """
        agent, ledger = self._agent(source), self._ledger
        _require_text("task_id", task_id)
        stored = self._key("reply", source, key)
        message = _message(agent, stored, parts, taskId=task_id)
        if isinstance(question, str):
            question = await ledger.sends.question_seq(task_key(source, task_id), question)
        by_run = question is not None
        # A handler may word its answer differently on each attempt, and it is the same reply.
        content = digest(task_id if by_run else message)
        current = await ledger.tasks.current_status_seq(source, task_id)
        if not by_run and (task := await ledger.tasks.load(source, task_id)):
            question = current if task.state in QUESTIONS else None
        send = await stored.open(content, task_key=task_key(source, task_id), question=question)
        _check_content(send, content, key)
        if send.tries == 0 and send.answer is None and by_run and question != current:
            log.info("reply.not_sent", source=source, task=task_id)
            return None
        return await Reply(agent, stored, message, task_id=task_id, by_run=by_run).deliver()

    async def cancel(self, task_id: str, *, source: str = DEFAULT_SOURCE) -> None:
        """Ask the agent to stop. A task that has ended, or that it does not know, is no error."""
        _require_text("task_id", task_id)
        await self._agent(source).cancel(task_id)

    async def refresh(self, source: str, task_id: str) -> bool:
        """Ask for a task once and record the answer. False: the agent does not know it."""
        return await self._agent(source).refresh(task_id) is not None

    async def track(
        self,
        task_id: str,
        *,
        source: str = DEFAULT_SOURCE,
        ref: str | None = None,
        topic: str | None = None,
        deadline: float | None = None,
    ) -> Sent:
        """Adopt a task that was started elsewhere."""
        snapshot = await self._agent(source).client.get_task(task_id)
        token = token_hash(await self._ledger.tokens.issue(source, ref=ref))
        await self._intake.feed(snapshot, source=source, as_of=0, token=token)
        return Sent(task_id, snapshot.context_id, source=source)

    @asynccontextmanager
    async def following(self, sources: Iterable[str] | None = None) -> AsyncIterator[None]:
        """Follow the unfinished tasks of these sources, unless another process does."""
        async with in_background(self._ledger.roles, "following", [self.reconcile_forever]):
            yield

    async def reconcile_now(self, source: str | None = None) -> Reconciled:
        """Ask for every unfinished task of one source, or of all that have an agent."""
        sources = self._sources() if source is None else [source]
        if not sources:
            raise SetupError(
                "no source has an agent to ask. Set `agent` under [sources.NAME] in receiver.toml"
            )
        result = Reconciled()
        for agent in [self._agent(name) for name in sources]:
            await Reconciler(agent).once(result)
        return result

    async def reconcile_forever(self) -> None:
        """Each source has its own loop and limit, so that a slow agent holds up no other."""
        async with asyncio.TaskGroup() as group:
            for source in self._sources():
                try:
                    group.create_task(Reconciler(self._agent(source)).forever())
                except SetupError as error:
                    log.error("reconcile.off", source=source, error=str(error))

    def _sources(self) -> list[str]:
        return [name for name, source in self._settings.sources.items() if source.agent]

    def _agent(self, source: str) -> Agent:
        if source not in self._agents:
            self._agents[source] = Agent(
                source, self._settings, self._ledger, self._intake, self._transport
            )
        return self._agents[source]

    def _key(self, kind: str, source: str, key: str) -> SendKey:
        _require_text("key", key)
        return self._ledger.sends.key(digest(source, kind, key))


def _message(agent: Agent, key: SendKey, parts: Content, **fields: object) -> Json:
    message = requests.user_message(key.key, parts, **fields)
    # What this agent's version cannot carry is refused now, before it uses up the key.
    requests.send_message(agent.client.protocol, message)
    return message


def _check_content(send: Send, content: str, key: str) -> None:
    if send.content != content:
        raise KeyConflict(
            f"the key {key!r} was used before with different content. Repeat that call exactly, "
            "or give this one a key of its own"
        )


def _require_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise InvalidPayload(f"{name} must be text that is not empty, not {value!r}")
