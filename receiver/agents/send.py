"""Taking a source's sends through their states: trying them, and looking for the unsure ones.

Agents take a repeated message for a new one. So a send is tried only by the process that has made
it `sending`, and an unsure one is repeated only where that is known to be harmless. The scheduler
drives the sends that are queued, and a caller of `send` or `reply` drives its own.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial

from msgspec.structs import replace

from receiver.agents.agent import Agent, concerns_all
from receiver.agents.exchange import Exchange, message_id_of
from receiver.agents.pace import Backoff
from receiver.agents.sent import failure_of
from receiver.client.errors import AnswerTooLarge, is_from_agent, is_temporary
from receiver.errors import AgentError, InvalidPayload, LedgerUnavailable, ReceiverError
from receiver.ledger.sends.model import (
    DAY,
    Limits,
    NewSend,
    Request,
    Send,
    SendState,
    state_after_failure,
)
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.following import FollowedTask, settled_topic
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import QUESTIONS, TERMINAL, State, Status
from receiver.settings import values
from receiver.util import tracing
from receiver.util.background import Jobs, sleep_until

_FIRST_CALLS, _MOST_CALLS = 16, 64  # at once: for each account at first, and for a source
_LONGEST_DELAY = 60.0  # seconds between a queued send's tries
_MOST_PAGES = 1000  # of one search
_CLOCK_SKEW = 60.0  # seconds by which a first search allows the agent's clock to be behind


class _Calls:
    """One account's calls at once, bounded as TCP bounds its segments.

    Each call that is under way at a crash or an outage becomes unsure, so the bound stays near
    what the agent has been seen to take.
    """

    def __init__(self, agent: Agent, most: int) -> None:
        self.bound: float = _FIRST_CALLS
        self.under_way = 0
        self.callers = asyncio.Lock()  # held by the caller whose turn is next
        self.backoff = Backoff(agent.clock)
        self._most = most
        self._safe: float = most  # up to here the bound grows quickly

    def succeeded(self) -> None:
        self.bound = min(
            self.bound + (1 if self.bound < self._safe else 1 / self.bound), self._most
        )
        self.backoff.reset()

    def pause(self, at_least: float) -> None:
        if self.backoff.pause(at_least):
            self.bound = max(1, self.bound / 2)
            if not self.backoff.failures:  # the later pauses of an outage say nothing of its load
                self._safe = self.bound
            self.backoff.failures += 1


class _Try:
    def __init__(self, send: Send, request: Request | None) -> None:
        self.send = send  # as it was before
        self.request = request  # None: it has not been read yet
        self.is_decided = asyncio.Event()  # it has begun, or will not
        self.has_begun = False
        self.error: ReceiverError | None = None
        self.task: asyncio.Task[None]


class Sender:
    def __init__(self, agent: Agent) -> None:
        source = agent.settings.source(agent.source)
        self.limits = Limits(
            source.max_tasks, values.rate(source.send_rate) if source.send_rate else None
        )
        self.tries: dict[str, _Try] = {}  # those of this process, by key
        self.on_room: set[Callable[[], object]] = set()  # called when a try has ended
        self.in_doubt = False  # a try was unsure, and the agent has answered no read since
        self.jobs = Jobs()
        self.agent = agent
        self._callers = Counter[str]()  # how many wait for each key
        self._settings = agent.settings
        self._ledger = agent.ledger
        self._sends = agent.ledger.sends
        self._resends = source.if_unsure == "resend"
        self._most_calls = max(_MOST_CALLS, source.max_tasks or 0)
        # By account, and apart for replies, which must not wait behind sends that block.
        self._calls: defaultdict[tuple[str, bool], _Calls] = defaultdict(
            lambda: _Calls(agent, self._most_calls)
        )
        self._probing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._searching = asyncio.Semaphore(agent.settings.reconcile_concurrency)

    # One try

    def calls(self, account: str, *, of_replies: bool = False) -> _Calls:
        return self._calls[account if self.agent.has_accounts else "", of_replies]

    def room(self, calls: _Calls) -> int:
        return min(int(calls.bound) - calls.under_way, self._most_calls - len(self.tries))

    @property
    def is_full(self) -> bool:
        return len(self.tries) >= self._most_calls

    def start(self, send: Send, request: Request | None = None) -> _Try:
        """Make a try in a task of its own, so that cancelling a caller does not cancel its call."""
        attempt = self.tries[send.key] = _Try(send, request)
        calls = self.calls(send.account, of_replies=send.reply_to is not None)
        calls.under_way += 1

        def finished(_: object) -> None:
            calls.under_way -= 1
            del self.tries[send.key]
            attempt.is_decided.set()
            for callback in self.on_room:
                callback()

        attempt.task = self.jobs.start(self._try(attempt, calls))
        attempt.task.add_done_callback(finished)
        return attempt

    async def _try(self, attempt: _Try, calls: _Calls) -> None:
        agent, send = self.agent, attempt.send
        exchange, try_id, owner = None, "", 0
        try:
            with tracing.continuing(send.traceparent):
                if (exchange := await self._prepare(attempt)) is None:
                    return
                planned, owner = await exchange.plan(), await self._ledger.db.register_owner()
                try_id = planned.id
                attempt.has_begun = await self._sends.begin(send, planned, owner, self.limits)
                attempt.is_decided.set()
                if not attempt.has_begun:
                    if send.reply_to:  # another reply to its question is on its way
                        await self.wait_for_change(send, 0.25)
                    return
                task_id = await exchange.run()
        except asyncio.CancelledError:
            if attempt.has_begun:
                error = "its process was stopped during the call"
                with suppress(LedgerUnavailable):  # then it is found like a call of a dead process
                    await self._sends.fail(send, try_id, SendState.UNSURE, error)
            raise
        except Exception as error:
            await self._fail(attempt, calls, try_id, error)
        else:
            calls.succeeded()
            log.info("send.answered", source=send.source, task=task_id, tries=send.tries + 1)
            await agent.note_health(None)
        if exchange and exchange.holds_stream:
            await agent.patiently(partial(self._sends.leave, send.key, send.source, owner))

    async def _prepare(self, attempt: _Try) -> Exchange | None:
        """None: the message is not to be sent now."""
        send, asking = attempt.send, None
        request = attempt.request or await self._sends.request(send.key)
        if request is None:
            raise InvalidPayload("its content is no longer in the ledger")
        if send.key not in self._callers:
            await self._wait_for_agent(send.account)
        if send.state == SendState.UNSURE and not await self._is_harmless_to_repeat(send):
            raise AgentError("its credentials or the agent's card have changed since its first try")
        if send.reply_to:
            if (asking := await self._check_question(send)) is None:
                return None
            others = await self._sends.replies(send.reply_to, send.question or 0)
            states = {each.state for each in others if each.key != send.key}
            # An agent can take a while to withdraw a question that has been answered.
            if request.is_only_reply and SendState.SENT in states:
                await self._drop_reply(send, "the question has another reply")
                return None
            if request.is_only_reply and SendState.UNSURE in states:
                raise AgentError("another reply to this question may have reached the agent")
        return Exchange(self.agent, send, request, asking)

    async def _wait_for_agent(self, account: str) -> None:
        """A proxy answers 502 all through a restart, and each such try would be unsure."""
        async with self._probing[account]:
            try:
                if self.in_doubt:
                    await self.agent.probe(account or None)
            except AgentError as error:
                if not is_from_agent(error):
                    raise AgentError(f"it waits for the agent to come back: {error}") from None
            self.in_doubt = False

    async def _fail(self, attempt: _Try, calls: _Calls, try_id: str, error: Exception) -> None:
        agent, send = self.agent, attempt.send
        if not isinstance(error, ReceiverError):
            log.error("background.failed", cause=error, source=send.source)
            error = ReceiverError(f"the receiver has failed with {type(error).__name__}")
        may_have_started = attempt.has_begun and not isinstance(error, InvalidPayload)
        temporary, delay = not isinstance(error, InvalidPayload), 0.0
        if isinstance(error, AgentError):
            if attempt.has_begun:
                profile = agent.client.known
                # From an agent that recognises repeats, 409 means "I have it, but no task yet".
                error.lost |= error.status == 409 and bool(profile and profile.keeps_keys_for)
                may_have_started, temporary = error.lost, is_temporary(error)
            error.lost = may_have_started
            delay = agent.retry_after(error)
            if temporary or concerns_all(error):
                calls.pause(delay)
            if delay:
                agent.reads(send.account).pause(delay)
            await agent.note_failure(error)
        self.in_doubt |= may_have_started
        attempt.error = error
        event = "send.unanswered" if may_have_started else "send.failed"
        log.warning(event, source=send.source, tries=send.tries + 1, error=str(error))

        async def store() -> None:
            has_caller = send.key in self._callers
            state = state_after_failure(
                send,
                may_have_started=may_have_started,
                is_temporary=temporary,
                has_caller=has_caller,
            )
            wait = min(0.5 * 2 ** min(send.tries, 10), _LONGEST_DELAY)
            if state is SendState.UNSURE:
                wait = self.next_search_at(send) - agent.clock.now() if send.unsure_at else 0
            caller = self._ledger.db.owner if has_caller else None
            await self._sends.fail(
                send, try_id, state, str(error), delay=max(wait, delay), caller=caller
            )

        await agent.patiently(store)

    # Replies

    async def _check_question(self, reply: Send) -> FollowedTask | None:
        """The task, if it still asks the reply's question and does not have the reply.

        Each unsure reply to that question which is in the task's history becomes sent.
        """
        agent, following, key = self.agent, self._ledger.following, str(reply.reply_to)
        task = await following.task_by_key(key)
        # Asked before the first try too: the update that ended the question may never have come.
        found = await agent.fetch(task) if task else None
        history = {message.id for message in found.snapshot.history} if found else ()
        for each in await self._sends.replies(key, reply.question or 0) or [reply]:
            if task and each.unsure_at is not None and message_id_of(each) in history:
                answer = (task.task_id, task.context_id, None)
                await self._sends.mark_sent(each, task.task_id, answer)
                if each.key == reply.key:
                    return None
        profile = agent.client.known
        if task and found is None and profile and profile.fetches:
            await agent.mark_gone(task.task_id)
        else:
            task = await following.task_by_key(key)
            if task and task.state in QUESTIONS and task.status_seq == reply.question:
                return task
        await self._drop_reply(reply, "its question is no longer open")
        return None

    async def _drop_reply(self, reply: Send, reason: str) -> None:
        if await self._sends.discard(reply, reason):
            log.info("reply.not_sent", source=reply.source, reason=reason)

    # Unsure sends

    def next_search_at(self, send: Send) -> float:
        """After half of the time that it has been unsure, and also when `send_wait` is over."""
        now, settings = self.agent.clock.now(), self._settings
        since = send.unsure_at or now
        next_at = now + min(max((now - since) / 2, 0.5), settings.reconcile_max)
        waited_at = since + settings.send_wait
        return min(next_at, waited_at) if waited_at > now else next_at

    async def may_repeat(self, send: Send) -> bool:
        """Whether an unsure send is to be repeated by itself."""
        with suppress(AgentError):  # then its next try asks again
            if not await self._is_harmless_to_repeat(send):
                return False
        return await self._sends.request(send.key) is not None

    async def _is_harmless_to_repeat(self, send: Send) -> bool:
        now, client, account = self.agent.clock.now(), self.agent.client, send.account or None
        if self._resends:
            return now < (send.unsure_at or now) + DAY
        return (
            now < (send.repeat_until or 0)
            and bool((await client.profile(account)).keeps_keys_for)
            and await client.identity(account) == send.repeat_as
        )

    async def search(self, sends: Sequence[Send]) -> None:
        """Look for the tasks of unsure sends of one account and context, or for one reply.

        Not finding a task proves nothing, so a search that fails changes nothing either.
        """
        unseen = {message_id_of(send): send for send in sends}
        for message_id, send in list(unseen.items()):
            if heard := await self._sends.task_heard_of(send.key):  # in an earlier format
                await self._sends.mark_sent(unseen.pop(message_id), heard[0], (*heard, None))
        if not unseen or self.agent.reads(sends[0].account).retry_at > self.agent.clock.now():
            return
        try:
            async with self._searching:
                if sends[0].reply_to:
                    await self._check_question(sends[0])
                else:
                    await self._search_list(unseen)
        except AgentError as error:
            log.info("send.not_found", source=self.agent.source, error=str(error))

    async def _search_list(self, unseen: dict[str, Send]) -> None:
        agent, first = self.agent, next(iter(unseen.values()))
        account, tokens = first.account or None, list[str | None]([None])
        if not (await agent.client.profile(account)).lists:
            return
        # Later searches reach further back, in case the agent's clock is far behind.
        tried_at = min(send.tried_at or 0 for send in unseen.values())
        since = tried_at - _CLOCK_SKEW - max(0.0, agent.clock.now() - tried_at)
        while unseen and len(tokens) <= _MOST_PAGES:
            try:
                page = await agent.client.list_tasks(
                    account=account,
                    page_token=tokens[-1],
                    context_id=first.context_id,
                    since=since,
                    with_artifacts=False,
                )
            except AgentError as error:
                if concerns_all(error):
                    agent.reads(account).pause(agent.retry_after(error))
                raise
            for task in page.tasks:
                for message in task.history:
                    if send := unseen.pop(message.id, None):
                        await self._adopt(send, task)
            if page.next_token in tokens:  # None is the end, and a repeat would never end
                return
            tokens.append(page.next_token)

    async def _adopt(self, send: Send, listed: Snapshot) -> None:
        """Record a listed task. A list has no artifacts, which the handlers of an ending need."""
        agent = self.agent
        known = await self._ledger.following.task(send.source, listed.task_id)
        if listed.status.state in TERMINAL:
            try:
                listed = await agent.get(listed.task_id, send.account or None, listed.context_id)
            except AnswerTooLarge:  # its first poll will report that
                listed = replace(listed, status=Status(state=State.WORKING), timestamp_text=None)
        # With a token, so that one transaction records the task and marks the send as sent.
        token = await self._ledger.tokens.issue(send.source, labels=send.labels, send=send.key)
        as_of = known.update_count if known else 0
        await agent.intake.receive(listed, source=send.source, as_of=as_of, token=token_hash(token))

    # A caller who waits

    async def deliver(
        self, new: NewSend, following: Callable[[], AbstractAsyncContextManager[object]]
    ) -> Send:
        """Store a send and see it through. Returns it `sent` or `discarded`, or else raises.

        `following` runs the scheduler while the caller waits for other tasks to end.
        """
        owner = await self._ledger.db.register_owner()
        attempt: _Try | None = None
        send: Send | None = None
        self._callers[new.key] += 1
        try:
            send = await self._sends.enqueue(new, owner=owner)
            while send.state not in (SendState.SENT, SendState.DISCARDED):
                error = attempt.error if attempt else None
                if send.state == SendState.REFUSED:
                    if error:
                        raise error
                    send = await self._sends.enqueue(new, owner=owner)  # another's try was refused
                elif send.state == SendState.SENDING or send.key in self.tries:
                    send = await self.wait_for_change(send, 1.0)
                elif send.state == SendState.QUEUED:
                    attempt = await self._start_in_turn(send, following)
                    send = await self._finish(attempt)
                else:
                    send = await self._look(send)
                    if send.state != SendState.UNSURE:
                        continue
                    if not await self.may_repeat(send):
                        await self._sends.report(send.key, to_handlers=False)
                    elif not (attempt and attempt.send.unsure_at) and send.key not in self.tries:
                        attempt = self.start(send)
                        send = await self._finish(attempt)
                        error = attempt.error or error
                    if send.state == SendState.UNSURE:
                        raise failure_of(send, error if isinstance(error, AgentError) else None)
            return send
        finally:
            self._callers[new.key] -= 1
            if not self._callers[new.key]:
                del self._callers[new.key]
            if send is None or send.state not in (SendState.SENT, SendState.REFUSED):
                self.jobs.start(self._leave(new.key, owner))

    async def _start_in_turn(
        self, send: Send, following: Callable[[], AbstractAsyncContextManager[object]]
    ) -> _Try:
        """Start a try once this process may make another call, and the source's limits allow it."""
        calls = self.calls(send.account, of_replies=send.reply_to is not None)
        limits, changed = Limits() if send.reply_to else self.limits, asyncio.Event()
        async with calls.callers, AsyncExitStack() as stack:
            is_waiting = False
            while True:
                changed.clear()
                room = await self._sends.room(send.source, limits)
                if room.sends >= 1 and self.room(calls) > 0:
                    break
                if not is_waiting:
                    is_waiting = True
                    self.on_room.add(changed.set)
                    stack.callback(self.on_room.discard, changed.set)
                    if limits.max_tasks:
                        topic = settled_topic(send.source)
                        stack.enter_context(self._ledger.changes.subscribe(topic, changed.set))
                        await stack.enter_async_context(following())
                    continue
                if send.deadline_at is not None and send.deadline_at <= self.agent.clock.now():
                    await self._sends.expire(send.key, to_handlers=False)
                    expired = await self._sends.get(send.key) or send
                    if expired.has_failed:
                        raise failure_of(expired)
                await sleep_until(changed, min(room.wait, 1.0))
            attempt = self.tries.get(send.key) or self.start(send)
            if limits != Limits():  # the next caller must count this one
                await attempt.is_decided.wait()
            return attempt

    async def _finish(self, attempt: _Try) -> Send:
        """Wait for a try, and return its send. The try outlasts an outage of the ledger."""
        while not (await asyncio.wait([attempt.task], timeout=self._settings.agent_timeout))[0]:
            if error := self.agent.ledger_error:
                raise LedgerUnavailable(str(error))
        if attempt.task.cancelled():
            raise LedgerUnavailable("the receiver has stopped")
        attempt.task.result()
        return await self._sends.get(attempt.send.key) or attempt.send

    async def wait_for_change(self, send: Send, seconds: float) -> Send:
        changed = asyncio.Event()
        with self._ledger.changes.subscribe(send.key, changed.set):
            await self._sends.recover(self.agent.source)
            if (now := await self._sends.get(send.key) or send) != send:
                return now
            await sleep_until(changed, seconds)
        return await self._sends.get(send.key) or send

    async def _look(self, send: Send) -> Send:
        """Search for `send_wait`. A push that names the task ends the wait too."""
        give_up_at, pause = time.monotonic() + self._settings.send_wait, 0.25
        while send.state == SendState.UNSURE:
            is_last = time.monotonic() >= give_up_at
            await self.search([send])
            wait = min(pause, give_up_at - time.monotonic())
            send, pause = await self.wait_for_change(send, wait), 2 * pause
            if is_last:
                break
        return send

    async def _leave(self, key: str, owner: int) -> None:
        """Hand a send whose caller has left to the scheduler."""
        if attempt := self.tries.get(key):
            await asyncio.wait([attempt.task])
        if key not in self._callers:
            await self.agent.patiently(partial(self._sends.leave, key, self.agent.source, owner))
