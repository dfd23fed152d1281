"""A source's tries: how many run at once, what precedes each, and what its failure proves.

Agents take a repeated message for a new one. So a send is tried only by the process that has made
it `sending`, and an unsure one is repeated only where that is known to be harmless. The scheduler
starts the tries of queued sends, and a caller of `send` or `reply` starts its own (deliver.py).
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial

from receiver.agents.agent import Agent, concerns_all
from receiver.agents.exchange import Exchange
from receiver.agents.pace import Backoff
from receiver.agents.search import Search
from receiver.client.errors import is_from_agent, is_temporary
from receiver.errors import AgentError, InvalidPayload, LedgerUnavailable, ReceiverError
from receiver.ledger.sends.model import DAY, Limits, Request, Send, SendState, state_after_failure
from receiver.logs import log
from receiver.settings import values
from receiver.util import tracing
from receiver.util.background import Jobs, sleep_until

_FIRST_CALLS, _MOST_CALLS = 16, 64  # at once: for each account at first, and for a source
_LONGEST_DELAY = 60.0  # seconds between a queued send's tries
_OWNER_CHECK = 0.5  # seconds


class Calls:
    """How many calls one account may make at once: more after a success, half after a pause.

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


class RunningTry:
    def __init__(self, send: Send, request: Request | None, calls: Calls) -> None:
        self.send = send  # as it was before
        self.request = request  # None: it has not been read yet
        self.calls = calls
        self.id = ""  # until it is planned
        self.is_decided = asyncio.Event()  # it has begun, or will not
        self.has_begun = False
        self.error: ReceiverError | None = None
        self.task: asyncio.Task[None]


class Sender:
    def __init__(self, agent: Agent) -> None:
        source = agent.settings.source(agent.source)
        self.agent = agent
        self.search = Search(agent)
        self.limits = Limits(
            source.max_tasks, values.rate(source.send_rate) if source.send_rate else None
        )
        self.jobs = Jobs()
        self.tries: dict[str, RunningTry] = {}  # those of this process, by key
        self.callers = Counter[str]()  # how many wait for each key
        self.on_room: set[Callable[[], object]] = set()  # called when a try has ended
        self.in_doubt = False  # a try was unsure, and the agent has answered no read since
        self.is_stopping = False
        self._db = agent.ledger.db
        self._sends = agent.ledger.sends
        self._resends = source.if_unsure == "resend"
        self._most_calls = max(_MOST_CALLS, source.max_tasks or 0)
        self._calls = defaultdict[tuple[str, bool], Calls](partial(Calls, agent, self._most_calls))
        self._probing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def aclose(self) -> None:
        """Give the calls under way `shutdown_grace`. One that is cut off becomes unsure."""
        self.is_stopping = True
        async with aclosing(self.agent.client):
            await self.jobs.stop(self.agent.settings.shutdown_grace)

    # Calls at once. Replies are counted apart, since they must not wait behind sends that block.

    def calls(self, account: str, *, of_replies: bool = False) -> Calls:
        return self._calls[account if self.agent.has_accounts else "", of_replies]

    def room(self, account: str, *, of_replies: bool = False) -> int:
        calls = self.calls(account, of_replies=of_replies)
        free = int(calls.bound) - calls.under_way
        left = self._most_calls - len(self.tries)
        if not calls.under_way and left > -self._most_calls:
            left = max(left, 1)  # so that a few accounts whose calls hang do not stop the others
        return free if of_replies else min(free, left)

    def has_room_for(self, send: Send) -> bool:
        return self.room(send.account, of_replies=send.is_reply) > 0

    @property
    def is_full(self) -> bool:
        return len(self.tries) >= self._most_calls

    # One try

    def start(self, send: Send, request: Request | None = None) -> RunningTry:
        """Make a try in a task of its own, so that cancelling a caller does not cancel its call."""
        calls = self.calls(send.account, of_replies=send.is_reply)
        attempt = self.tries[send.key] = RunningTry(send, request, calls)
        calls.under_way += 1

        def finished(_: object) -> None:
            calls.under_way -= 1
            del self.tries[send.key]
            attempt.is_decided.set()
            for callback in self.on_room:
                callback()

        attempt.task = self.jobs.start(self._try(attempt))
        attempt.task.add_done_callback(finished)
        return attempt

    async def _try(self, attempt: RunningTry) -> None:
        send, exchange = attempt.send, None
        try:
            with tracing.continuing(send.traceparent):
                if exchange := await self._prepare(attempt):
                    await self._call(attempt, exchange)
        except asyncio.CancelledError:
            if attempt.id:
                state = SendState.UNSURE if attempt.has_begun else SendState(send.state)
                error = "its process was stopped during the call"
                with suppress(LedgerUnavailable):  # then it is found like a call of a dead process
                    await self._sends.fail(send, attempt.id, state, error)
            raise
        except Exception as error:
            await self._fail(attempt, error, was_accepted=bool(exchange and exchange.was_accepted))
        if exchange and exchange.holds_stream:
            await self.leave(send.key)

    async def _prepare(self, attempt: RunningTry) -> Exchange | None:
        """None: the message is not to be sent now."""
        send, asking, identity = attempt.send, None, None
        request = attempt.request or await self._sends.request(send.key)
        if request is None:
            raise InvalidPayload("its content is no longer in the ledger")
        if send.key not in self.callers:
            await self._wait_for_agent(send.account)
        if send.state == SendState.UNSURE:
            if not await self._is_harmless_to_repeat(send):
                raise AgentError(
                    "its credentials or the agent's card have changed since its first try"
                )
            identity = None if self._resends else send.repeat_as
        if send.is_reply and not (asking := await self.search.task_to_answer(send, request)):
            return None
        return Exchange(self.agent, send, request, asking, identity)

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

    async def _call(self, attempt: RunningTry, exchange: Exchange) -> None:
        send = attempt.send
        planned, owner = await exchange.plan(), await self._db.register_owner()
        attempt.id = planned.id
        attempt.has_begun = await self._sends.begin(send, planned, owner, self.limits)
        attempt.is_decided.set()
        if not attempt.has_begun:
            if send.is_reply:  # another reply to its question is on its way
                await self.wait_for_change(send, 0.25)
            return
        keeping = asyncio.create_task(
            self._reclaim_after_reconnect(attempt, owner), name="receiver.background"
        )
        try:
            task_id = await exchange.run()
        finally:
            keeping.cancel()
        attempt.calls.succeeded()
        log.info("send.answered", source=send.source, task=task_id, tries=send.tries + 1)
        await self.agent.note_health(None)

    async def _reclaim_after_reconnect(self, attempt: RunningTry, owner: int) -> None:
        """A process that loses its database connection is taken for dead, but its call goes on."""
        while True:
            await asyncio.sleep(_OWNER_CHECK)
            if self._db.owner != owner:
                with suppress(LedgerUnavailable):
                    owner = await self._sends.reclaim(attempt.send, attempt.id)

    async def _fail(self, attempt: RunningTry, error: Exception, *, was_accepted: bool) -> None:
        agent, send = self.agent, attempt.send
        if not isinstance(error, ReceiverError):
            log.error("background.failed", cause=error, source=send.source)
            error = ReceiverError(f"the receiver has failed with {type(error).__name__}")
        temporary, retry_after = not isinstance(error, InvalidPayload), 0.0
        may_have_started = was_accepted or (attempt.has_begun and temporary)
        if isinstance(error, AgentError):
            if attempt.has_begun:
                profile = agent.client.known
                # From an agent that recognises repeats, 409 means "I have it, but no task yet".
                is_known = error.status == 409 and bool(profile and profile.keeps_keys_for)
                may_have_started = was_accepted or error.lost or is_known
                temporary = is_temporary(error)
            error.lost = may_have_started
            retry_after = agent.retry_after(error)
            if temporary or concerns_all(error):
                attempt.calls.pause(retry_after)
            if retry_after:
                agent.reads(send.account).pause(retry_after)
            await agent.note_failure(error, send.account or None)
        self.in_doubt |= may_have_started
        attempt.error = error
        event = "send.unanswered" if may_have_started else "send.failed"
        log.warning(event, source=send.source, tries=send.tries + 1, error=str(error))

        async def store() -> None:
            has_caller = send.key in self.callers
            state = state_after_failure(
                send,
                may_have_started=may_have_started,
                is_temporary=temporary,
                has_caller=has_caller,
            )
            wait = min(0.5 * 2 ** min(send.tries, 10), _LONGEST_DELAY)
            if state is SendState.UNSURE:
                wait = self.search.next_at(send) - agent.clock.now() if send.unsure_at else 0
            delay = max(wait, retry_after)
            await self._sends.fail(
                send, attempt.id, state, str(error), delay=delay, has_caller=has_caller
            )

        await agent.patiently(store)

    async def leave(self, key: str) -> None:
        await self.agent.patiently(partial(self._sends.leave, key, self.agent.source))

    async def wait_for_change(self, send: Send, seconds: float) -> Send:
        changed = asyncio.Event()
        with self._db.changes.subscribe(send.key, changed.set):
            await self._sends.recover(self.agent.source)
            if (now := await self._sends.get(send.key) or send) != send:
                return now
            await sleep_until(changed, seconds)
        return await self._sends.get(send.key) or send

    # Repeating an unsure send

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
