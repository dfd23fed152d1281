"""What sends and replies share: each reaches the agent once for its key.

Agents take a repeated message for a new one. So only the caller who has claimed the key may try.
Another try follows only if the last one was refused, or if its answer was lost and nothing has
shown within `send_wait` that the agent has the message.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from receiver.agents.agent import Agent
from receiver.agents.outage import retry_during_outage
from receiver.agents.sent import Sent
from receiver.dedupe.keys import identify
from receiver.errors import AgentError, InvalidPayload, LedgerUnavailable
from receiver.ledger.sends.keys import Send, SendKey
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.digest import task_key
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import Json

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0  # between looks at a key that another caller is using


class Outgoing(ABC):
    def __init__(self, agent: Agent, key: SendKey, message: Json) -> None:
        self._agent = agent
        self._settings = agent.settings
        self._ledger = agent.ledger
        self._source = agent.source
        self._key = key
        self._message = message

    @abstractmethod
    async def _find_earlier_try(self, send: Send) -> Sent | None:
        """Look for a sign that an earlier try has reached the agent."""

    @abstractmethod
    async def _try(self, send: Send) -> Sent | None:
        """Call the agent and record its answer. None: the message is no longer wanted."""

    async def _claim(self, send: Send) -> bool:
        """Take the right to make the next try. False: another caller has it."""
        return await self._key.claim(send.tries, self._claim_seconds)

    def _wait_before_resending(self, silent_for: float) -> float:
        """Seconds to wait, after a try without an answer, for a sign that it has arrived."""
        return self._settings.send_wait

    async def deliver(self) -> Sent | None:
        """Return the stored answer, wait for another caller's try, or make one try."""
        pause, lost_try = _FIRST_PAUSE, None
        while True:
            send = await self._key.read()
            if send.answer is not None:
                return self._read_answer(send.answer)
            # Read the clock first, so that the last search comes after the wait has run out.
            busy = send.busy_until - self._ledger.clock.now()
            try:
                if sent := await self._find_earlier_try(send):
                    return await self._settle(sent)
            except AgentError:
                if lost_try is None:
                    raise
            if busy <= 0 and lost_try is not None:
                raise lost_try
            if busy <= 0 and await self._claim(send):
                try:
                    return await self._try_claimed(send)
                except AgentError as error:
                    if not error.lost:
                        raise
                    pause, lost_try = _FIRST_PAUSE, error
            else:
                await asyncio.sleep(min(pause, busy) if busy > 0 else pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    @property
    def _claim_seconds(self) -> float:
        """Should this process die, its claim lapses as it would after a lost answer."""
        return self._settings.agent_timeout + self._settings.send_wait

    async def _try_claimed(self, send: Send) -> Sent | None:
        key, tries, began = self._key, send.tries + 1, time.monotonic()
        try:
            async with self._renewing_claim(tries):
                sent = await self._try(send)
        except AgentError as error:
            event = "send.unanswered" if error.lost else "send.failed"
            log.warning(event, source=self._source, tries=tries, error=str(error))
            if error.lost:
                await key.keep_busy(tries, self._wait_before_resending(time.monotonic() - began))
            else:
                await self._store(lambda: key.refuse(tries))
            raise
        except InvalidPayload:
            await key.keep_busy(tries, 0)
            raise
        except asyncio.CancelledError:
            with suppress(LedgerUnavailable):
                await key.keep_busy(tries, self._wait_before_resending(time.monotonic() - began))
            raise
        if sent is None:
            await key.keep_busy(tries, 0)
            return None
        log.info("send.answered", source=self._source, task=sent.task_id, tries=tries)
        return await self._settle(sent, ends_try=tries)

    @asynccontextmanager
    async def _renewing_claim(self, tries: int) -> AsyncIterator[None]:
        """Some agents answer only when their work is done, so a claim lasts as long as its call."""
        done = asyncio.Event()

        async def renew() -> None:
            while not done.is_set():
                try:
                    await asyncio.wait_for(done.wait(), self._settings.agent_timeout / 4)
                except TimeoutError:
                    with suppress(LedgerUnavailable):
                        await self._key.keep_busy(tries, self._claim_seconds)

        renewing = asyncio.create_task(renew(), name="receiver.send_claim")
        try:
            yield
        finally:
            done.set()
            await renewing  # not cancelled, so that no renewal commits after what follows

    async def _settle(self, sent: Sent, *, ends_try: int = 0) -> Sent:
        message = sent.message.to_dict() if sent.message else None
        answer = jsontext.dumps([sent.task_id, sent.context_id, message])
        task = None if sent.task_id is None else task_key(self._source, sent.task_id)
        if task is None and sent.message:  # it has a row of its own, through which it is erased
            event = MessageEvent(task_id=None, context_id=sent.context_id, message=sent.message)
            task = identify(self._source, event).task
        stored = await self._store(lambda: self._key.settle(answer, task, ends_try=ends_try))
        return self._read_answer(stored)

    async def _store(self, write: Callable[[], Awaitable[T]]) -> T:
        """An answer that is not stored is as good as lost, so wait for the ledger."""
        return await retry_during_outage(write, self._settings.agent_timeout)

    def _read_answer(self, stored: str) -> Sent:
        task_id, context_id, message = jsontext.parse(stored)
        if message is not None:
            event = decode_value({"message": message})
            assert isinstance(event, MessageEvent)
            message = event.message
        return Sent(task_id=task_id, context_id=context_id, message=message, source=self._source)
