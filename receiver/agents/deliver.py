"""Seeing a send through for a caller of `send` or `reply`, who waits for the agent's answer."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress

from receiver.agents.send import RunningTry, Sender
from receiver.agents.sent import failure_of
from receiver.errors import AgentError, LedgerUnavailable, ReceiverError
from receiver.ledger.sends.model import NO_LIMITS, Limits, NewSend, Send, SendState
from receiver.ledger.tasks.following import settled_topic
from receiver.util.background import sleep_until

_PROMPT_TURN = 0.5  # seconds. A send whose turn comes so soon is made whatever its deadline.


class AwaitedSend:
    """`following` runs the scheduler, while the caller waits for other tasks to end."""

    def __init__(
        self, sender: Sender, following: Callable[[], AbstractAsyncContextManager[object]]
    ) -> None:
        self._sender = sender
        self._following = following
        self._agent = sender.agent
        self._db = sender.agent.ledger.db
        self._sends = sender.agent.ledger.sends
        self._error: ReceiverError | None = None  # of the latest try that has failed
        self._has_repeated = False

    async def run(self, new: NewSend) -> Send:
        """Store a send, and return it `sent` or `discarded`. Or else raise."""
        sender, send = self._sender, None
        sender.callers[new.key] += 1
        try:
            send = await self._store(new)
            while send.state not in (SendState.SENT, SendState.DISCARDED):
                if send.state == SendState.REFUSED:
                    if self._error:
                        raise self._error
                    send = await self._store(new)  # another's try was refused
                elif send.state == SendState.SENDING or send.key in sender.tries:
                    send = await sender.wait_for_change(send, 1.0)
                elif send.state == SendState.QUEUED:
                    send = await self._try_in_turn(send)
                else:
                    send = await self._settle_unsure(send)
            return send
        finally:
            sender.callers[new.key] -= 1
            if not sender.callers[new.key]:
                del sender.callers[new.key]
            if send is None or send.state not in (SendState.SENT, SendState.REFUSED):
                sender.jobs.start(self._leave(new.key))

    async def _store(self, new: NewSend) -> Send:
        return await self._sends.enqueue(new, owner=await self._db.register_owner())

    async def _leave(self, key: str) -> None:
        """Hand a send whose caller has left to the scheduler."""
        if attempt := self._sender.tries.get(key):
            await asyncio.wait([attempt.task])
        if key not in self._sender.callers:
            await self._sender.leave(key)

    async def _try_in_turn(self, send: Send) -> Send:
        """Wait in line, and make a try. Returns the send as it is then."""
        sender = self._sender
        limits = NO_LIMITS if send.is_reply else sender.limits
        line = sender.calls(send.account, of_replies=send.is_reply).callers
        async with AsyncExitStack() as turn:
            try:
                if line.locked() or limits != NO_LIMITS or not sender.has_room_for(send):
                    async with self._while_still_queued(send):
                        await turn.enter_async_context(line)
                        await self._wait_for_room(send, limits, turn)
            except TimeoutError:
                if (send := await self._sends.get(send.key) or send).has_failed:
                    raise failure_of(send) from None
                return send
            attempt = self._start(send)
            if limits != NO_LIMITS:  # the next caller must count this one
                await attempt.is_decided.wait()
        return await self._finish(attempt)

    @asynccontextmanager
    async def _while_still_queued(self, send: Send) -> AsyncIterator[None]:
        """End the block with `TimeoutError` once the send has expired, or somebody changes it."""

        async def watch() -> None:
            await asyncio.sleep(_PROMPT_TURN)
            changed, expires_at = asyncio.Event(), send.deadline_at or math.inf
            with self._db.changes.subscribe(send.key, changed.set), suppress(LedgerUnavailable):
                while await self._sends.get(send.key) == send:
                    if (left := expires_at - self._agent.clock.now()) <= 0:
                        await self._sends.expire(send.key, to_handlers=False)
                        break
                    await sleep_until(changed, left)
                    changed.clear()
            block.reschedule(0)

        async with asyncio.timeout(None) as block:
            watching = asyncio.create_task(watch(), name="receiver.background")
            try:
                yield
            finally:
                watching.cancel()

    async def _wait_for_room(self, send: Send, limits: Limits, turn: AsyncExitStack) -> None:
        """Until this process may make another call, and the source's limits allow it."""
        sender, changed, is_following = self._sender, asyncio.Event(), False
        sender.on_room.add(changed.set)
        turn.callback(sender.on_room.discard, changed.set)
        turn.enter_context(self._db.changes.subscribe(settled_topic(send.source), changed.set))
        while True:
            changed.clear()
            room = await self._sends.room(send.source, limits)
            if room.sends >= 1 and sender.has_room_for(send):
                return
            if limits.max_tasks and not is_following:
                is_following = True
                await turn.enter_async_context(self._following())
            await sleep_until(changed, min(room.wait, 1.0))

    def _start(self, send: Send) -> RunningTry:
        if self._sender.is_stopping:  # the call would be cut off, and the send be unsure
            raise LedgerUnavailable("the receiver has stopped")
        return self._sender.tries.get(send.key) or self._sender.start(send)

    async def _finish(self, attempt: RunningTry) -> Send:
        """Wait for a try, and return its send. The try outlasts an outage of the ledger."""
        agent = self._agent
        while not (await asyncio.wait([attempt.task], timeout=agent.settings.agent_timeout))[0]:
            if agent.ledger_error:
                raise LedgerUnavailable(str(agent.ledger_error))
        if attempt.task.cancelled():
            raise LedgerUnavailable("the receiver has stopped")
        attempt.task.result()
        self._error = attempt.error or self._error
        self._has_repeated |= attempt.send.unsure_at is not None
        return await self._sends.get(attempt.send.key) or attempt.send

    async def _settle_unsure(self, send: Send) -> Send:
        """Search, and then repeat it once where that is harmless. Raises if it stays unsure."""
        if (send := await self._search(send)).state == SendState.UNSURE:
            if not await self._sender.may_repeat(send):
                await self._sends.report(send.key, to_handlers=False)
            elif not self._has_repeated:
                send = await self._finish(self._start(send))
        if send.state == SendState.UNSURE:
            raise failure_of(send, self._error if isinstance(self._error, AgentError) else None)
        return send

    async def _search(self, send: Send) -> Send:
        """For `send_wait`. A push that names the task ends the wait too."""
        give_up_at, pause = time.monotonic() + self._agent.settings.send_wait, 0.25
        while send.state == SendState.UNSURE:
            is_last = time.monotonic() >= give_up_at
            await self._sender.search.look_for([send])
            wait = min(pause, give_up_at - time.monotonic())
            send, pause = await self._sender.wait_for_change(send, wait), 2 * pause
            if is_last:
                break
        return send
