"""Sends and replies, each made once for its key.

Agents take a repeated message for a new one. So one caller at a time tries, and only when the try
before has surely failed, or has shown no trace for `send_wait`.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from receiver.agents.agent import Agent
from receiver.agents.requests import message_id
from receiver.agents.sent import AgentError, AgentSilent, Sent
from receiver.errors import LedgerUnavailable
from receiver.ledger import tokens
from receiver.ledger.sends import SendKey
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.digest import task_key
from receiver.protocol.events import MessageEvent, Snapshot
from receiver.protocol.model import QUESTIONS, Json, present

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_OUTAGE_PAUSE = 0.25
_THINKING = 8  # agent timeouts: by default 4 minutes, which ends within a handler's own timeout


class Outgoing(ABC):
    def __init__(self, agent: Agent, key: SendKey, message: Json) -> None:
        self._agent = agent
        self._settings = agent.settings
        self._ledger = agent.ledger
        self._intake = agent.intake
        self._source = agent.source
        self._key = key
        self._message = message

    @abstractmethod
    async def _trace(self) -> Sent | None:
        """Look for a sign that an earlier try has reached the agent."""

    @abstractmethod
    async def _try(self) -> Sent | None:
        """Call the agent and record its answer. None: the message is no longer wanted."""

    def _doubt(self, error: BaseException) -> float:
        """The seconds in which a try that was cut short by `error` may yet show a trace."""
        return self._settings.send_wait

    async def deliver(self) -> Sent | None:
        settings = self._settings
        pause, own_failure = _FIRST_PAUSE, None
        while True:
            send = await self._key.read()
            if send.answer is not None:
                return _read_answer(send.answer, self._source)
            # Decided before looking, so that a trace is sought after the wait has run out.
            busy = send.busy_until - self._ledger.clock.now()
            try:
                if sent := await self._trace():
                    return await self._settle(sent)
            except AgentError:
                if own_failure is None:
                    raise
            if busy > 0:
                await asyncio.sleep(min(pause, busy))
                pause = min(2 * pause, _LONGEST_PAUSE)
            elif own_failure is not None:
                raise own_failure
            # Should this process die, the claim lapses as it would after a lost answer.
            elif await self._key.claim(send.tries, settings.agent_timeout + settings.send_wait):
                try:
                    return await self._try_claimed(send.tries + 1)
                except AgentError as error:
                    if not error.lost:
                        raise
                    pause, own_failure = _FIRST_PAUSE, error

    async def _try_claimed(self, tries: int) -> Sent | None:
        try:
            sent = await self._try()
        except AgentError as error:
            event = "send.unanswered" if error.lost else "send.failed"
            log.warning(event, source=self._source, tries=tries, error=str(error))
            await self._key.release(tries, after=self._doubt(error) if error.lost else 0)
            raise
        except asyncio.CancelledError as error:
            with suppress(LedgerUnavailable):
                await self._key.release(tries, after=self._doubt(error))
            raise
        if sent is None:
            await self._key.release(tries, after=0)
            return None
        log.info("send.answered", source=self._source, task=sent.task_id, tries=tries)
        return await self._settle(sent)

    async def _settle(self, sent: Sent) -> Sent:
        message = sent.message.to_dict() if sent.message else None
        answer = jsontext.dumps([sent.task_id, sent.context_id, message])
        task = None if sent.task_id is None else task_key(self._source, sent.task_id)
        return _read_answer(await self._keep(lambda: self._key.settle(answer, task)), self._source)

    async def _keep(self, store: Callable[[], Awaitable[T]]) -> T:
        """Sit out an outage of the ledger. It refuses pushes too, so they leave no trace."""
        give_up = time.monotonic() + self._settings.agent_timeout
        while True:
            try:
                return await store()
            except LedgerUnavailable:
                if time.monotonic() > give_up:
                    raise
            await asyncio.sleep(_OUTAGE_PAUSE)


class Opening(Outgoing):
    """A message that starts a task. Its trace is a push with the token of one of its tries."""

    def __init__(self, agent: Agent, key: SendKey, message: Json, *, ref: str | None) -> None:
        super().__init__(agent, key, message)
        self._ref = ref

    async def _trace(self) -> Sent | None:
        pushed = await self._key.pushed()
        return Sent(*pushed) if pushed else None

    async def _try(self) -> Sent:
        source = self._source
        token = await self._ledger.tokens.issue(source, ref=self._ref, send=self._key.key)
        config = {
            "id": self._message["messageId"],
            "url": self._settings.push_url(source),
            "token": token,
        }
        answer = await self._agent.client.send_message(self._message, config)
        hashed = tokens.token_hash(token)
        await self._keep(lambda: self._intake.feed(answer, source=source, as_of=0, token=hashed))
        return _sent(answer)


class Reply(Outgoing):
    """An answer to one question. Its trace is its message id in the task's history."""

    def __init__(
        self, agent: Agent, key: SendKey, message: Json, *, task_id: str, by_run: bool
    ) -> None:
        super().__init__(agent, key, message)
        self._task_id = task_id
        self._by_run = by_run
        self._gone = False
        self._history: set[str] = set()  # the ids of the messages that the agent has

    def _doubt(self, error: BaseException) -> float:
        # Until its executor's first event, the Python SDK 1.4 neither answers nor shows a reply.
        silent = isinstance(error, AgentSilent)
        return super()._doubt(error) + silent * _THINKING * self._settings.agent_timeout

    async def _trace(self) -> Sent | None:
        # Asked before the first try too: the push that ended the question may never have come.
        found = await self._agent.refresh(self._task_id)
        self._gone = found is None
        self._history = {said.id for said in found[0].history} if found else set()
        return _sent(found[0]) if found and self._message["messageId"] in self._history else None

    async def _try(self) -> Sent | None:
        ledger, source, task_id = self._ledger, self._source, self._task_id
        as_of = await ledger.tasks.update_count(source, task_id)
        current = await ledger.tasks.current_status_seq(source, task_id)
        task = await ledger.tasks.load(source, task_id)
        if task is None or current is None:
            raise AgentError(f"neither the ledger nor the agent of {source!r} knows {task_id!r}")
        asked = await self._key.pin(current) == current and task.state in QUESTIONS
        if asked and self._by_run:
            # An agent can take a while to withdraw a question that another handler has answered.
            replies = await ledger.sends.tried_replies(task_key(source, task_id), current)
            asked = not any(settled or message_id(key) in self._history for key, settled in replies)
        if self._gone or not asked:
            log.info("reply.not_sent", source=source, task=task_id)
            return None
        message = self._message | present(contextId=task.context_id)
        answer = await self._agent.client.send_message(message)
        await self._intake.feed(answer, source=source, as_of=as_of)
        await self._agent.expect_news(task_id)
        return Sent(task_id, task.context_id, _sent(answer).message)


def _sent(answer: Snapshot | MessageEvent) -> Sent:
    message = answer.message if isinstance(answer, MessageEvent) else None
    return Sent(answer.task_id, answer.context_id, message)


def _read_answer(stored: str, source: str) -> Sent:
    task_id, context_id, message = jsontext.parse(stored)
    if message is None:
        return Sent(task_id, context_id, source=source)
    event = decode_value({"message": message})
    assert isinstance(event, MessageEvent)
    return Sent(task_id, context_id, event.message, source)
