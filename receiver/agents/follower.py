"""Following the unfinished tasks of one source.

A task's "turn" is the time at which its agent is next asked about it, and the ledger stores it.
When the turn comes, a stream is opened if the task should have one and has none. Otherwise the task
is polled.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from receiver.agents import pace
from receiver.agents.agent import Agent
from receiver.agents.catch_up import WORTH_LISTING, CatchUp
from receiver.agents.outage import retry_during_outage
from receiver.agents.polling import Poller
from receiver.agents.streams import Streams
from receiver.agents.subscription import Subscription
from receiver.client.errors import AgentUnreachable, Refusal
from receiver.client.model import can_subscribe
from receiver.errors import AgentError, LedgerUnavailable
from receiver.intake.intake import Receipt
from receiver.ledger.tasks.following import FOLLOW, FollowedTask, Turn
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.model import TERMINAL, StatusUpdate

_LONGEST_SLEEP = 1.0  # how soon a change of the clock is noticed
_CLOCK_SET_BACK = 2.0  # seconds by which the clock must fall behind to count as set back
_PAUSE_AFTER_FAILURE = 1.0  # of all calls to a source, so that an agent that is down costs little
_STREAM_CHECK = 1.5  # seconds until a new stream's task is polled, in case it has missed the ending
_TOO_NEW_TO_BE_GONE = 2.0  # seconds. An agent may answer a send before it has stored the task.


class Follower:
    def __init__(self, agent: Agent, streams: Streams) -> None:
        self._agent = agent
        self._source = agent.source
        self._settings = agent.settings
        self._clock = agent.ledger.clock
        self._schedule = agent.ledger.following
        self._poller = Poller(agent)
        self._streams = streams
        self._wake = asyncio.Event()
        self._jobs = asyncio.TaskGroup()
        self._polling: set[str] = set()  # ids of the tasks with a call under way
        self._poll_next: set[str] = set()  # ids of the tasks whose stream has just broken
        self._pushes_arrive = False
        self._catching_up_since = 0.0  # earlier turns are left to the catch-up while it runs

    async def run(self) -> None:
        """Follow until cancelled."""
        observers = self._agent.intake.observers
        try:
            async with self._jobs:
                observers.append(self._on_delivery)
                try:
                    with self._agent.ledger.changes.subscribe(FOLLOW, self._wake.set):
                        await self._loop()
                finally:
                    observers.remove(self._on_delivery)
        finally:
            self._streams.remove_all(self._source)  # those that were cancelled before they began

    async def _loop(self) -> None:
        await retry_during_outage(self._start)
        latest_first, clock_offset = True, self._clock_offset()
        while True:
            self._wake.clear()
            if (set_back := clock_offset - self._clock_offset()) > _CLOCK_SET_BACK:
                self._poller.paused_until -= set_back
                await retry_during_outage(self._catch_up)  # every turn is now that much later
            clock_offset = self._clock_offset()
            try:
                sleep = await self._start_due_turns(latest_first)
            except LedgerUnavailable:
                sleep = _LONGEST_SLEEP
            # Alternating serves new tasks and endings promptly, and starves no older turn.
            latest_first = not latest_first
            with suppress(TimeoutError):
                async with asyncio.timeout(min(sleep, _LONGEST_SLEEP)):
                    await self._wake.wait()

    def _clock_offset(self) -> float:
        return self._clock.now() - time.monotonic()

    async def _start(self) -> None:
        await self._schedule.records.note_pushes(self._source, arrive=self._pushes_arrive)
        await self._catch_up()

    async def _catch_up(self) -> None:
        tasks = await self._schedule.unfinished(self._source)
        to_stream = list(islice(filter(self._wants_stream, tasks), self._settings.max_streams))
        catch_up = CatchUp(self._agent, tasks, to_stream, self._turn_after_poll)
        if len(tasks) < WORTH_LISTING:
            await catch_up.run()
            return

        async def run_in_background() -> None:
            try:
                await catch_up.run()
            finally:
                self._catching_up_since = 0.0

        self._catching_up_since = self._clock.now() - _LONGEST_SLEEP
        self._spawn(run_in_background())

    async def _start_due_turns(self, latest_first: bool) -> float:
        """Start a stream or a poll for each due task. Returns the seconds until more may be due."""
        now = self._clock.now()
        room = self._settings.reconcile_concurrency - len(self._polling)
        if now < self._poller.paused_until:
            return self._poller.paused_until - now
        if room <= 0:
            return _LONGEST_SLEEP  # the end of a call wakes the loop
        due = await self._schedule.take_due(
            self._source,
            room,
            self._next_turn,
            latest_first=latest_first,
            since=self._catching_up_since,
            skip=self._polling,
        )
        for task in due:
            if self._wants_stream(task):
                subscription = self._streams.add(self._agent, task)
                self._spawn(self._stream(task, subscription))
            else:
                self._polling.add(task.task_id)
                self._spawn(self._poll(task))
        if len(due) == room:
            return 0
        next_at = await self._schedule.next_turn_at(self._source, after=now)
        return _LONGEST_SLEEP if next_at is None else next_at - self._clock.now()

    def _wants_stream(self, task: FollowedTask) -> bool:
        profile = self._agent.client.known
        return (
            task.follow == "stream"
            and task.is_working
            and task.gone_at is None
            and task.task_id not in self._poll_next
            and self._streams.has_room_for(self._source, task.task_id)
            and (profile is None or can_subscribe(profile, self._settings, self._source))
        )

    def _next_turn(self, task: FollowedTask) -> Turn:
        """The turn to follow the one that is beginning."""
        quiet = pace.quiet_so_far(task)
        if task.has_ended:  # its runs are waiting for the answer
            return Turn(wait=pace.QUICKEST_POLL, quiet_for=0)
        if self._wants_stream(task):
            check = Turn(wait=_STREAM_CHECK, quiet_for=quiet + _STREAM_CHECK)
            return check if quiet < _STREAM_CHECK * 5 else self._turn_after_poll(task, quiet)
        return self._turn_after_poll(task, quiet)

    def _turn_after_poll(self, task: FollowedTask, quiet: float) -> Turn:
        if self._gets_pushes_or_stream(task):
            return pace.slow_turn(quiet, self._settings)
        profile = self._agent.client.known
        in_place_of_stream = (
            task.follow == "poll"
            and self._settings.source(self._source).updates == "auto"
            and bool(profile and profile.offers_streams)
        )
        return pace.quick_turn(task, quiet, self._settings, in_place_of_stream=in_place_of_stream)

    def _gets_pushes_or_stream(self, task: FollowedTask) -> bool:
        if stream := self._streams.get(self._source, task.task_id):
            return stream.events > 0
        return task.follow is None or (task.follow == "push" and self._pushes_arrive)

    async def _poll(self, task: FollowedTask) -> None:
        source, task_id = self._source, task.task_id
        try:
            if not await self._is_being_sent(task):
                await self._poll_and_plan(task)
        except (AgentError, LedgerUnavailable) as error:
            log.warning("reconcile.failed", source=source, task=task_id, error=str(error))
            if _concerns_every_task(error):
                self._poller.pause(_PAUSE_AFTER_FAILURE)  # also after "Retry-After: 0"
            if isinstance(error, AgentError) and error.retry_after is not None:
                await self._schedule.postpone(source, task_id, self._poller.paused_until)
        finally:
            self._polling.discard(task_id)
            self._poll_next.discard(task_id)

    async def _is_being_sent(self, task: FollowedTask) -> bool:
        """Whether a caller still holds the stream of its send, which brings all updates."""
        if not (await self._agent.profile()).route.streams_sends:
            return False
        send = await self._agent.ledger.sends.that_started(task_key(self._source, task.task_id))
        return send is not None and send.busy_until > self._clock.now()

    async def _poll_and_plan(self, task: FollowedTask) -> None:
        found = await self._poller.poll(task)
        if found is None:
            is_new = pace.quiet_so_far(task) < _TOO_NEW_TO_BE_GONE and task.gone_at is None
            if not task.has_ended and (self._gets_pushes_or_stream(task) or not is_new):
                await self._agent.mark_gone(task.task_id)
            return
        stream = self._streams.get(self._source, task.task_id)
        has_ended = found.snapshot.status.state in TERMINAL
        if stream and (found.new_updates or has_ended):
            stream.expect_event()
        if found.new_updates and not task.has_ended:
            if task.follow == "push" and self._pushes_arrive and task.reconciles == 0:
                self._note_pushes(arrive=False)  # this update should have been pushed
            if not has_ended and not self._gets_pushes_or_stream(task):
                await self._schedule.expect_updates(
                    self._source, task.task_id, within=pace.QUICKEST_POLL
                )

    async def _stream(self, task: FollowedTask, subscription: Subscription) -> None:
        began, has_ended = time.monotonic(), False
        try:
            has_ended = await subscription.run()
        except (AgentError, LedgerUnavailable) as error:
            # Subscribing to a task that has just ended is refused. The poll that follows tells.
            is_routine = isinstance(error, Refusal) and error.code is not None
            report = log.info if is_routine and not subscription.events else log.warning
            report("stream.failed", source=self._source, task=task.task_id, error=str(error))
            if isinstance(error, AgentError):
                self._poller.note_retry_after(error)
            if isinstance(error, Refusal) and error.rules_out_streams:
                await self._agent.client.learn(offers_streams=False)
        finally:
            self._streams.remove(self._source, task.task_id)
        if has_ended:
            return
        # A poll follows. A stream that has worked is then opened again at once. One that keeps
        # failing is tried at every second turn, and so less and less often.
        has_lasted = subscription.events > 0 and time.monotonic() - began > _STREAM_CHECK
        has_worked = has_lasted or subscription.new_updates > 0
        turn = Turn(wait=0, quiet_for=0 if has_worked else pace.quiet_so_far(task))
        self._poll_next.add(task.task_id)
        schedule = partial(self._schedule.schedule, self._source, {task.task_id: turn})
        if not await retry_during_outage(schedule):
            self._poll_next.discard(task.task_id)

    def _on_delivery(self, source: str, receipt: Receipt) -> None:
        """Called for each push that this process receives."""
        if source != self._source or receipt.reason is not None or receipt.task_id is None:
            return
        if not self._pushes_arrive:
            self._note_pushes(arrive=True)
        if stream := self._streams.get(source, receipt.task_id):
            stream.stop()  # or each chunk would count twice
            self._spawn(self._schedule.rely_on_pushes(source, receipt.task_id))
        if any(isinstance(each, StatusUpdate) and each.state in TERMINAL for each in receipt.new):
            self._wake.set()  # its runs may be waiting for the agent's answer

    def _note_pushes(self, *, arrive: bool) -> None:
        self._pushes_arrive = arrive
        self._spawn(self._schedule.records.note_pushes(self._source, arrive=arrive))

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        async def guarded() -> None:
            try:
                await work
            except LedgerUnavailable:
                pass  # the task's next turn is set already
            except Exception as error:  # one task's trouble must not end the following of others
                log.error("reconcile.failed", cause=error, source=self._source)
            self._wake.set()

        job = self._jobs.create_task(guarded())
        job.add_done_callback(lambda _: work.close())  # in case it is cancelled before it begins


def _concerns_every_task(error: Exception) -> bool:
    if isinstance(error, Refusal):
        return error.retry_after is not None or (error.code is None and error.status != 500)
    return isinstance(error, AgentUnreachable | LedgerUnavailable)
