"""One source's scheduler, which makes every call that is due: sends, searches, polls, deadlines.

One process at a time runs it. Each step starts what is due in the background, and returns when it
has more to do. An announcement or the end of a call brings a step forward.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from receiver.agents.enqueued import take_enqueued
from receiver.agents.follow import Follower
from receiver.agents.send import Sender
from receiver.agents.stream import Streams
from receiver.errors import LedgerUnavailable
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.enqueued import ENQUEUED_TOPIC
from receiver.ledger.sends.model import Send, SendState, sends_topic
from receiver.ledger.tasks.following import DEADLINES_TOPIC, follow_topic, settled_topic
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.settings import Settings
from receiver.util.background import Jobs, report_failure, sleep_until

# Starts what is due, and returns the time of the ledger's clock at which more will be.
Step = Callable[[], Awaitable[float]]

_LONGEST_SLEEP = 1.0  # how soon a dead process, or a change of the clock, is noticed
_CLOCK_SET_BACK = 2.0  # seconds by which the clock must fall behind to count as set back
_PAGE = 100  # accounts, or unsure sends, in one step
_RECHECK_FAILING = 15.0  # seconds between probes of an agent whose last call has failed
_RETRY_DEADLINE = 60.0  # seconds, after it could not be fired


class Scheduler:
    """A source without an agent has no `sender`, and only its deadlines are due."""

    def __init__(
        self,
        source: str,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        sender: Sender | None,
        streams: Streams,
    ) -> None:
        self._source = source
        self._settings = settings
        self._ledger = ledger
        self._intake = intake
        self._clock = ledger.clock
        self._jobs = Jobs()
        self._wake = asyncio.Event()
        self._woken: set[Step] = set()
        self._firing: set[str] = set()  # ids of the tasks whose deadlines are being fired
        self._unfired: dict[str, float] = {}  # when those that have failed are tried again
        self._searching: set[str] = set()  # keys of the unsure sends that are being looked for
        self._next_account = ""
        self._first_open_items: dict[int, int] = {}  # by batch
        self._last_unsure_at = 0.0
        self._probe_at = time.monotonic() + _RECHECK_FAILING
        self._steps: list[Step] = [self._take_enqueued, self._fire_deadlines]
        self._follower: Follower | None = None
        if sender:
            self._agent, self._sender = sender.agent, sender
            self._follower = Follower(self._agent, streams, self._start_poll)
            self._steps += [self._review_sends, self._start_sends, self._finish_batches]

    async def run(self) -> None:
        """Work until cancelled."""
        steps, changes = list(self._steps), self._ledger.changes
        topics: list[tuple[str, Step]] = [
            (DEADLINES_TOPIC, self._fire_deadlines),
            (ENQUEUED_TOPIC, self._take_enqueued),
        ]
        with ExitStack() as stack:
            if follower := self._follower:
                steps += [follower.start_due, self._probe_if_failing]
                topics += [
                    (follow_topic(self._source), follower.start_due),
                    (sends_topic(self._source), self._start_sends),
                ]
                if self._sender.limits.max_tasks:
                    topics.append((settled_topic(self._source), self._start_sends))
                on_room = partial(self._wake_for, self._start_sends)
                self._sender.on_room.add(on_room)
                stack.callback(self._sender.on_room.discard, on_room)
                stack.enter_context(follower.listening())
            for topic, step in topics:
                stack.enter_context(changes.subscribe(topic, partial(self._wake_for, step)))
            try:
                await self._loop(steps)
            finally:
                await self._jobs.stop()

    async def drain(self) -> float:
        """Finish all that is due but polls. Returns the time at which more will be."""
        while True:
            next_at, running = math.inf, self._running()
            for step in self._steps:
                next_at = min(next_at, await step())
                running |= self._running()  # a job that ends before the last step may leave work
            if running:
                await asyncio.wait(running)
            elif next_at > self._clock.now():
                return next_at

    def _running(self) -> set[asyncio.Task[Any]]:
        return self._jobs.running | (self._sender.jobs.running if self._follower else set())

    async def _loop(self, steps: Sequence[Step]) -> None:
        due_at = dict.fromkeys(steps, 0.0)  # by the monotonic clock
        offset = math.inf  # of the ledger's clock from that one
        while True:
            self._wake.clear()
            before, offset = offset, self._clock.now() - time.monotonic()
            if before - offset > _CLOCK_SET_BACK and self._follower:  # and at the start
                await self._agent.patiently(self._follower.catch_up)
                await self._ledger.sends.follow_clock_back(self._source)
            for step in steps:
                if step in self._woken or due_at[step] <= time.monotonic():
                    self._woken.discard(step)
                    wait = _LONGEST_SLEEP
                    try:
                        wait = min(wait, await step() - self._clock.now())
                    except Exception as error:  # one step's trouble must not stop the others
                        report_failure(error)
                    due_at[step] = time.monotonic() + wait
            await sleep_until(self._wake, min(due_at.values()) - time.monotonic())

    def _wake_for(self, step: Step) -> None:
        self._woken.add(step)
        self._wake.set()

    def _start(self, step: Step, work: Coroutine[Any, Any, object]) -> None:
        def finished(task: asyncio.Task[object]) -> None:
            if not task.cancelled() and not task.exception():  # a failure is not repeated at once
                self._wake_for(step)

        self._jobs.start(work).add_done_callback(finished)

    def _start_poll(self, work: Coroutine[Any, Any, object]) -> None:
        assert self._follower
        self._start(self._follower.start_due, work)

    # Sends

    async def _take_enqueued(self) -> float:
        """Take what callers have stored in their own transactions."""
        return 0 if await take_enqueued(self._settings, self._ledger, self._source) else math.inf

    async def _start_sends(self) -> float:
        """Try the queued sends, as far as the limits allow. Accounts take turns."""
        sender, sends, now = self._sender, self._ledger.sends, self._clock.now()
        room = await sends.room(self._source, sender.limits)
        free, next_at = room.sends - room.callers, math.inf  # callers who wait go first
        if free < 1:
            return now + max(room.wait, 0.001)
        accounts = await sends.accounts(self._source, self._next_account, _PAGE)
        for account in accounts:
            calls = sender.calls(account)
            if calls.backoff.until:
                next_at = min(next_at, calls.backoff.until)
            elif (wanted := int(min(sender.room(account), free))) > 0:
                # A try that has not begun yet is still queued, and has its place already.
                beginning = sum(not each.has_begun for each in sender.tries.values())
                queued = await sends.next_queued(self._source, account, wanted + beginning)
                due = [send for send in queued if self._is_due(send)][: int(min(free, len(queued)))]
                next_at = min([next_at, *(each.due_at for each in queued if each.due_at > now)])
                free -= len(due)
                # Read together, so that the calls are made in the order of the queue.
                new = [send for send in due if send.key not in sender.tries]
                requests = await sends.requests([send.key for send in new])
                for send in new:
                    if send.key not in sender.tries and sender.has_room_for(send):
                        sender.start(send, requests.get(send.key))
                if free < 1 or sender.is_full:
                    following = accounts[accounts.index(account) + 1 :]
                    self._next_account = following[0] if following else ""
                    return min(next_at, now + room.wait)
        is_whole_round = not self._next_account and len(accounts) < _PAGE
        self._next_account = accounts[-1] if len(accounts) == _PAGE else ""
        return next_at if is_whole_round else now + 0.05

    def _is_due(self, send: Send) -> bool:
        """One whose deadline has passed is about to be refused."""
        return send.due_at <= self._clock.now() < (send.deadline_at or math.inf)

    async def _review_sends(self) -> float:
        """Recover the sends of dead processes, expire queued ones, and look for unsure ones."""
        sends = self._ledger.sends
        await sends.recover(self._source)
        next_at = await sends.expire_due(self._source)
        groups = defaultdict[object, list[Send]](list)
        for send in await sends.next_unsure(self._source, _PAGE + len(self._searching)):
            if (unsure_at := send.unsure_at or 0) > self._last_unsure_at:
                self._last_unsure_at, self._sender.in_doubt = unsure_at, True
            if send.due_at > self._clock.now():
                next_at = min(next_at, send.due_at)
            elif send.key not in self._searching and len(self._searching) < _PAGE:
                self._searching.add(send.key)
                groups[send.reply_to and send.key, send.account, send.context_id].append(send)
        for group in groups.values():
            self._start(self._review_sends, self._search(group))
        return next_at

    async def _search(self, group: Sequence[Send]) -> None:
        try:
            await self._sender.search.look_for(group)
            await asyncio.gather(*map(self._after_search, group))
        finally:
            self._searching -= {send.key for send in group}

    async def _after_search(self, searched: Send) -> None:
        """Repeat or report a send that has been unsure for `send_wait`."""
        sender, sends = self._sender, self._ledger.sends
        send = await sends.get(searched.key)
        if send is None or send.state != SendState.UNSURE:
            return
        next_at, now = sender.search.next_at(send), self._clock.now()
        if now >= (send.unsure_at or 0) + self._settings.send_wait:
            calls = sender.calls(send.account, of_replies=send.is_reply)
            if not await sender.may_repeat(send):
                await sends.report(send.key, to_handlers=True)
            elif calls.backoff.until or not sender.has_room_for(send) or send.key in sender.tries:
                next_at = max(calls.backoff.until, now + 0.5)
            else:
                sender.start(send)
        await sends.plan_search(send.key, next_at)

    async def _finish_batches(self) -> float:
        batches = self._ledger.batches
        self._first_open_items = await batches.finish_settled(self._source, self._first_open_items)
        return math.inf

    async def _probe_if_failing(self) -> float:
        if time.monotonic() > self._probe_at:
            self._probe_at = time.monotonic() + _RECHECK_FAILING
            self._jobs.start(self._agent.recheck())
        return math.inf

    # Deadlines

    async def _fire_deadlines(self) -> float:
        limit, now = self._settings.reconcile_concurrency, self._clock.now()
        self._unfired = {task_id: at for task_id, at in self._unfired.items() if at > now}
        # Copied first: a deadline that fires during the read may still be listed.
        started, listed = {*self._firing, *self._unfired}, limit + len(self._unfired)
        for deadline in await self._ledger.following.deadlines(self._source, listed):
            if deadline.due_at > self._clock.now():
                return deadline.due_at
            if deadline.task_id not in started and len(self._firing) < limit:
                self._firing.add(deadline.task_id)
                self._start(self._fire_deadlines, self._fire(deadline.task_id))
        return math.inf

    async def _fire(self, task_id: str) -> None:
        try:
            if self._follower:
                await self._follower.ask_before_deadline(task_id)
            await self._intake.record_spooled(task_key(self._source, task_id))  # its ending, maybe
            if await self._ledger.following.mark_overdue(self._source, task_id):
                log.warning("task.overdue", source=self._source, task=task_id)
        except Exception as error:
            if type(error) is not LedgerUnavailable:  # it must not keep the others' place
                self._unfired[task_id] = self._clock.now() + _RETRY_DEADLINE
            raise
        finally:
            self._firing.discard(task_id)
