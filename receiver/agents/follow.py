"""Following the unfinished tasks of one source, for its scheduler.

When a task's turn comes, a stream is opened if the task should have one and has none. Otherwise the
task is polled: by itself, or together with others by ListTasks where many are open
(listing.py).
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from receiver.agents import pace
from receiver.agents.agent import Agent, Fetched, concerns_all
from receiver.agents.listing import Listing
from receiver.agents.stream import Streams, Subscription
from receiver.client.errors import AnswerTooLarge, Refusal
from receiver.client.model import can_subscribe
from receiver.errors import AgentError, LedgerUnavailable
from receiver.intake.intake import Receipt
from receiver.ledger.tasks.following import QUICKEST_POLL, FollowedTask, Turn
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.events import Snapshot
from receiver.protocol.model import QUESTIONS, TERMINAL, MessageUpdate
from receiver.util.background import report_failure

_STREAM_CHECK = 1.5  # seconds until a new stream's task is polled, in case it has missed the ending
_TOO_NEW_TO_BE_GONE = 2.0  # seconds. An agent may answer a send before it has stored the task.
_NEVER_KEPT = 10.0  # seconds. An agent that loses its first task so soon keeps none.
_STEP = 500  # tasks in one transaction


class Follower:
    def __init__(
        self,
        agent: Agent,
        streams: Streams,
        start: Callable[[Coroutine[Any, Any, object]], None],
    ) -> None:
        """`start` runs a call in the background, and has `start_due` called when it ends."""
        self._agent = agent
        self._source = agent.source
        self._settings = agent.settings
        self._clock = agent.clock
        self._following = agent.ledger.following
        self._streams = streams
        self._start = start
        self._to_poll: dict[str, FollowedTask] = {}  # by id, as are the next two
        self._polling: dict[str, float] = {}  # when each call began
        self._poll_next: set[str] = set()  # their streams have just broken
        self._listing = Listing(agent, start, self._record_listed, self._to_poll.update)
        self._pushes_arrive = False
        self._latest_first = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._agent.intake.observers.append(self._on_push)
        try:
            yield
        finally:
            self._agent.intake.observers.remove(self._on_push)
            self._streams.remove_all(self._source)  # those that were cancelled before they began

    async def catch_up(self) -> None:
        """Make every unfinished task due, since anything may have happened to it meanwhile."""
        tasks, now = await self._following.unfinished(self._source), self._clock.now()
        for start in range(0, len(tasks), _STEP):
            turns = {
                task.task_id: Turn(
                    wait=0, quiet_for=max(now - task.heard_at, pace.quiet_so_far(task))
                )
                for task in tasks[start : start + _STEP]
            }
            await self._following.schedule(self._source, turns)

    async def start_due(self) -> float:
        """Start a stream or a poll for each due task. Returns when more may be due."""
        agent, now = self._agent, self._clock.now()
        if not agent.has_accounts and (paused_until := agent.reads(None).until):
            return paused_until
        next_at = await self._following.next_turn_at(self._source, after=0) or math.inf
        has_more = next_at <= now and await self._take_due()
        if next_at <= now:
            next_at = await self._following.next_turn_at(self._source, after=now) or math.inf
        wait = min(0.0 if has_more else self._listing.start(), self._start_polls())
        return min(self._clock.now() + wait, next_at)

    async def _take_due(self) -> bool:
        """Give some due tasks their turn. True: more may be due."""
        agent = self._agent
        self._pushes_arrive = await self._following.pushes_arrive(self._source)
        lists = await self._listing.is_worthwhile()
        limit = _STEP if lists else self._free_calls() - len(self._to_poll)
        # Alternating serves new tasks and endings promptly, and starves no older turn.
        self._latest_first = not self._latest_first
        due = await self._following.take_due(
            self._source, max(0, limit), self._next_turn, latest_first=self._latest_first
        )
        for task in due:
            if task.task_id in self._polling or agent.reads(task.account).until:
                continue
            if self._wants_stream(task):
                self._start(self._stream(task, self._streams.add(agent, task)))
            elif not lists or task.has_ended or task.error:
                self._to_poll[task.task_id] = task
            else:
                self._listing.add(task)
        return len(due) == limit > 0

    # Turns

    def _next_turn(self, task: FollowedTask) -> Turn:
        """The turn to follow the one that is beginning."""
        quiet, settings = pace.quiet_so_far(task), self._settings
        profile = self._agent.client.known
        if task.has_ended:  # its runs are waiting for the answer
            return pace.turn_after_ending(self._clock.now() - task.heard_at)
        if self._wants_stream(task) and quiet < 5 * _STREAM_CHECK:
            return pace.turn_after(_STREAM_CHECK, quiet)
        if self._gets_pushes_or_stream(task):
            turn = pace.slow_turn(task, quiet, settings)
        else:
            is_auto = task.follow == "poll" and settings.source(self._source).updates == "auto"
            could_stream = is_auto and bool(profile and profile.offers_streams)
            turn = pace.quick_turn(task, quiet, settings, in_place_of_stream=could_stream)
        # There is no use in a turn during a pause, or before the next list.
        paused = self._agent.reads(task.account).until - self._clock.now()
        return pace.turn_after(
            max(turn.wait, paused, self._listing.next_at - time.monotonic()), quiet
        )

    def _gets_pushes_or_stream(self, task: FollowedTask) -> bool:
        if stream := self._streams.get(self._source, task.task_id):
            return stream.events > 0
        return task.follow is None or (task.follow == "push" and self._pushes_arrive)

    # Polling

    def _free_calls(self) -> int:
        """A call that hangs gives up its place, and goes on."""
        since = time.monotonic() - self._agent.patience
        return self._settings.reconcile_concurrency - sum(
            at > since for at in self._polling.values()
        )

    def _start_polls(self) -> float:
        """Returns the seconds until a call that is under way gives up its place."""
        while self._to_poll and self._free_calls() > 0:
            task_id, task = self._to_poll.popitem()
            if task_id not in self._polling and not self._agent.reads(task.account).until:
                self._polling[task_id] = time.monotonic()
                self._start(self._poll(task))
        waits = (at + self._agent.patience - time.monotonic() for at in self._polling.values())
        return min((wait for wait in waits if wait > 0), default=math.inf)

    async def _poll(self, task: FollowedTask) -> None:
        source, task_id = self._source, task.task_id
        try:
            if await self._is_being_sent(task):
                return
            if found := await self._agent.fetch(task):
                await self._after_fetch(task, found)
            elif not task.has_ended:
                await self._not_found(task)
            if task.has_ended and not (found and found.snapshot.status.state in TERMINAL):
                await self._expect_no_result(task)
        except AgentError as error:
            log.warning("reconcile.failed", source=source, task=task_id, error=str(error))
            if isinstance(error, AnswerTooLarge):
                await self._expect_no_result(task)
            elif not concerns_all(error):
                turn = pace.turn_after_failure(pace.quiet_so_far(task), self._settings)
                if turn.wait > self._next_turn(task).wait:
                    await self._following.schedule(source, {task_id: turn})
        finally:
            del self._polling[task_id]
            self._poll_next.discard(task_id)

    async def _expect_no_result(self, task: FollowedTask) -> None:
        """The agent has answered, but not with the task's ending, so runs wait only briefly."""
        settings, key = self._settings, task_key(self._source, task.task_id)
        until = task.heard_at + max(settings.reconcile_hold, settings.ending_grace)
        await self._agent.ledger.commits.shorten_hold(key, until)

    async def _is_being_sent(self, task: FollowedTask) -> bool:
        """Whether the stream of its send is still open, and brings all updates."""
        profile = await self._agent.client.profile(task.account)
        key = task_key(self._source, task.task_id)
        return profile.route.streams_sends and await self._agent.ledger.sends.is_streaming(key)

    async def _after_fetch(self, task: FollowedTask, found: Fetched) -> None:
        stream = self._streams.get(self._source, task.task_id)
        has_ended = found.snapshot.status.state in TERMINAL
        if stream and (found.new_updates or has_ended):
            stream.expect_event()
        if not found.new_updates:
            return
        log.info(
            "reconcile.found", source=self._source, task=task.task_id, updates=found.new_updates
        )
        if (
            task.follow == "push"
            and self._pushes_arrive
            and not (task.reconciles or task.has_ended)
        ):
            self._pushes_arrive = False  # this update should have been pushed
            await self._following.note_pushes(self._source, arrive=False)
        if not has_ended and not self._gets_pushes_or_stream(task):
            await self._following.expect_updates(self._source, task.task_id)

    async def _not_found(self, task: FollowedTask) -> None:
        """A task is gone only if no channel knows it: no fetch, no stream and no push."""
        agent, key = self._agent, task_key(self._source, task.task_id)
        quiet = pace.quiet_so_far(task)
        if task.state is None and await agent.ledger.sends.that_started(key):
            # The send was answered with a message that names a task, which does not exist.
            updates = (await agent.ledger.results.progress(key, updates_after=0)).updates
            messages = [each.message for each in updates if isinstance(each, MessageUpdate)]
            if messages:
                if quiet >= 2 * QUICKEST_POLL or self._gets_pushes_or_stream(task):
                    await agent.record_result(task.task_id, messages[-1], task.labels)
                return
        stream = self._streams.get(self._source, task.task_id)
        if (stream and stream.events) or await agent.ledger.sends.is_streaming(key):
            return
        if task.state in QUESTIONS and agent.may_know(task):
            return
        profile = await agent.client.profile(task.account)
        may_push = task.follow == "push" and not profile.fetches
        is_pushed = (may_push or self._gets_pushes_or_stream(task)) and not profile.has_fetched
        patience = self._settings.reconcile_after if is_pushed else _TOO_NEW_TO_BE_GONE
        quiet = max(quiet, self._clock.now() - task.heard_at)
        if task.gone_at is None and quiet < patience:
            return
        if task.follow == "poll" and not profile.has_fetched and quiet < _NEVER_KEPT:
            await agent.client.learn(fetches=False)  # so the next sends wait for their results
        await agent.mark_gone(task.task_id)

    async def ask_before_deadline(self, task_id: str) -> None:
        """The task may have ended unnoticed. An agent that cannot say has missed the deadline."""
        agent = self._agent
        task = await self._following.task(self._source, task_id)
        if task is None or task.gone_at or task.error or agent.reads(task.account).until:
            return
        try:
            async with asyncio.timeout(agent.patience):
                await agent.fetch(task)
        except TimeoutError:
            agent.reads(task.account).pause()  # so that the next deadlines do not wait as well
        except AgentError as error:
            log.warning("reconcile.failed", source=self._source, task=task_id, error=str(error))
        except LedgerUnavailable:
            raise  # the answer may have been the task's ending
        except Exception as error:
            report_failure(error)

    async def _record_listed(self, listed: Snapshot, task: FollowedTask) -> None:
        self._poll_next.discard(task.task_id)
        if not _is_unchanged(listed, task):
            await self._after_fetch(task, await self._agent.record(listed, task))

    # Streams

    def _wants_stream(self, task: FollowedTask) -> bool:
        profile = self._agent.client.known
        return (
            task.follow == "stream"
            and task.is_working
            and task.gone_at is None
            and task.error is None
            and task.task_id not in self._poll_next
            and self._streams.has_room_for(self._source, task.task_id)
            and (profile is None or can_subscribe(profile, self._settings, self._source))
        )

    async def _stream(self, task: FollowedTask, subscription: Subscription) -> None:
        agent, began, is_over = self._agent, time.monotonic(), False
        try:
            is_over = await subscription.run()
        except (AgentError, LedgerUnavailable) as error:
            # Subscribing to a task that has just ended is refused. The poll that follows tells.
            is_routine = isinstance(error, Refusal) and error.code is not None
            report = log.info if is_routine and not subscription.events else log.warning
            report("stream.failed", source=self._source, task=task.task_id, error=str(error))
            if isinstance(error, AgentError) and error.retry_after is not None:
                agent.reads(task.account).pause(agent.retry_after(error))
            if isinstance(error, Refusal) and error.rules_out_streams:
                await agent.client.learn(offers_streams=False)
        finally:
            self._streams.remove(self._source, task.task_id)
        if is_over:
            return
        # A poll follows. A stream that has worked is then opened again at once. One that keeps
        # failing is tried at every second turn, and so less and less often.
        has_lasted = subscription.events > 0 and time.monotonic() - began > _STREAM_CHECK
        has_worked = has_lasted or subscription.new_updates > 0
        turns = {task.task_id: Turn(wait=0, quiet_for=0 if has_worked else pace.quiet_so_far(task))}
        self._poll_next.add(task.task_id)
        if not await agent.patiently(lambda: self._following.schedule(self._source, turns)):
            self._poll_next.discard(task.task_id)

    def _on_push(self, source: str, receipt: Receipt) -> None:
        if source != self._source or receipt.reason is not None or receipt.task_id is None:
            return
        if stream := self._streams.get(source, receipt.task_id):
            stream.stop()  # or each chunk would count twice
            self._start(self._following.rely_on_pushes(source, receipt.task_id))


def _is_unchanged(snapshot: Snapshot, task: FollowedTask) -> bool:
    """A cheap test that the snapshot adds nothing. False if only recording it would tell."""
    known, status = task.dedupe_state, snapshot.status
    return (
        known.current is not None
        and status.timestamp is not None
        and (status.state, status.timestamp) == (known.current.state, known.current.timestamp)
        and len(snapshot.history) == known.history_length
        and not (status.message or snapshot.artifacts or snapshot.metadata)
        and task.gone_at is None
    )
