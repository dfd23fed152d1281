"""Following the unfinished tasks of one source, for its scheduler.

When a task's turn comes, a stream is opened if the task should have one and has none. Otherwise the
task is polled: by itself, or together with others by ListTasks where many are open.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from receiver.agents import pace
from receiver.agents.agent import Agent, Fetched, concerns_all
from receiver.agents.stream import Streams, Subscription
from receiver.client.errors import AnswerTooLarge, Refusal
from receiver.client.model import PAGE_SIZE, can_subscribe
from receiver.errors import AgentError, LedgerUnavailable
from receiver.intake.intake import Receipt
from receiver.ledger.tasks.following import QUICKEST_POLL, FollowedTask, Turn
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL, MessageUpdate
from receiver.util.background import report_failure

_STREAM_CHECK = 1.5  # seconds until a new stream's task is polled, in case it has missed the ending
_TOO_NEW_TO_BE_GONE = 2.0  # seconds. An agent may answer a send before it has stored the task.
_STEP = 500  # tasks in one transaction
_WORTH_LISTING = 50  # with fewer open tasks, a call for each is cheap enough
_CALLS_A_SECOND, _LONGEST_REST = 3, 7.0  # the pace of polls where tasks are listed
_AFTER_USELESS_LIST = 60.0  # seconds for which tasks are then polled singly
_MAX_REASONS = 5


class Reconciled(Struct, kw_only=True):
    """What came of asking agents for their unfinished tasks."""

    tasks: int = 0  # unfinished tasks found
    updates: int = 0  # new updates in the answers
    gone: int = 0  # tasks that their agent no longer knows
    failed: int = 0  # tasks without an answer
    errors: list[str] = []  # the first few distinct reasons for those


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
        self._to_poll: dict[str, FollowedTask] = {}  # by id, as are the next four
        self._to_list: dict[str, FollowedTask] = {}
        self._listing: dict[str, FollowedTask] = {}
        self._polling: dict[str, float] = {}  # when each call began
        self._poll_next: set[str] = set()  # their streams have just broken
        self._list_at = self._lists_again_at = 0.0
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
        wait = min(0.0 if has_more else self._start_listing(), self._start_polls())
        return min(self._clock.now() + wait, next_at)

    async def _take_due(self) -> bool:
        """Give some due tasks their turn. True: more may be due."""
        agent = self._agent
        self._pushes_arrive = await self._following.pushes_arrive(self._source)
        lists = await self._lists()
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
            elif task.task_id not in self._listing:
                self._to_list[task.task_id] = task
        return len(due) == limit > 0

    # Turns

    def _next_turn(self, task: FollowedTask) -> Turn:
        """The turn to follow the one that is beginning."""
        quiet, settings = pace.quiet_so_far(task), self._settings
        profile = self._agent.client.known
        if task.has_ended:  # its runs are waiting for the answer
            return Turn(wait=QUICKEST_POLL, quiet_for=0)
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
        return pace.turn_after(max(turn.wait, paused, self._list_at - time.monotonic()), quiet)

    def _gets_pushes_or_stream(self, task: FollowedTask) -> bool:
        if stream := self._streams.get(self._source, task.task_id):
            return stream.events > 0
        return task.follow is None or (task.follow == "push" and self._pushes_arrive)

    # Polling one task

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
        except AgentError as error:
            log.warning("reconcile.failed", source=source, task=task_id, error=str(error))
            if not (concerns_all(error) or isinstance(error, AnswerTooLarge)):
                turn = pace.turn_after_failure(pace.quiet_so_far(task), self._settings)
                if turn.wait > self._next_turn(task).wait:
                    await self._following.schedule(source, {task_id: turn})
        finally:
            del self._polling[task_id]
            self._poll_next.discard(task_id)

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
        agent, key, quiet = (
            self._agent,
            task_key(self._source, task.task_id),
            pace.quiet_so_far(task),
        )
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
        profile = agent.client.known
        may_push = task.follow == "push" and not (profile and profile.fetches)
        is_pushed = (may_push or self._gets_pushes_or_stream(task)) and not agent.has_fetched
        patience = self._settings.reconcile_after if is_pushed else _TOO_NEW_TO_BE_GONE
        if task.gone_at is not None or max(quiet, self._clock.now() - task.heard_at) >= patience:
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

    # Polling many tasks

    async def _lists(self) -> bool:
        profile = self._agent.client.known
        if (profile and not profile.lists) or time.monotonic() < self._lists_again_at:
            return False
        return await self._following.count(self._source, _WORTH_LISTING) >= _WORTH_LISTING

    def _start_listing(self) -> float:
        """Returns the seconds until the tasks that wait for a list may have it."""
        wait = self._list_at - time.monotonic()
        if self._to_list and not self._listing and wait <= 0:
            self._listing, self._to_list = self._to_list, {}
            self._start(self._list_all())
        return wait if self._to_list and wait > 0 else math.inf

    async def _list_all(self) -> None:
        """Poll the waiting tasks in whichever way takes fewer calls, and then rest."""
        accounts = defaultdict[str | None, dict[str, FollowedTask]](dict)
        for task_id, task in self._listing.items():
            accounts[task.account][task_id] = task
        try:
            pages = 1 + (await self._following.count(self._source, 10**6) - 1) // PAGE_SIZE
            many = [each for each in accounts.items() if len(each[1]) > pages]
            calls = sum([await self._list(account, tasks, pages) for account, tasks in many])
            for unseen in accounts.values():
                self._to_poll |= unseen
            calls += min(sum(map(len, accounts.values())), pages)
            self._list_at = time.monotonic() + min(calls / _CALLS_A_SECOND, _LONGEST_REST)
        finally:
            self._listing = {}

    async def _list(self, account: str | None, unseen: dict[str, FollowedTask], pages: int) -> int:
        """Record the listed tasks and take them out of `unseen`. Returns the number of calls."""
        agent, calls, token, has_helped = self._agent, 0, None, False
        try:
            # The agent may have far more tasks than ours, so the search is limited.
            while unseen and calls < 3 * pages and (await agent.client.profile(account)).lists:
                calls += 1
                async with asyncio.timeout(agent.patience):
                    page = await agent.client.list_tasks(
                        account=account, page_token=token, with_artifacts=True
                    )
                ours = {each.task_id: each for each in page.tasks if each.task_id in unseen}
                # An agent may leave artifacts out of a list, so an ending without any is polled.
                whole = [e for e in ours.values() if e.artifacts or e.status.state not in TERMINAL]
                has_helped |= bool(whole)
                await asyncio.gather(*(self._record(e, unseen.pop(e.task_id)) for e in whole))
                self._to_poll |= {each: unseen.pop(each) for each in ours if each in unseen}
                if (token := page.next_token) is None:
                    break
        except (AgentError, TimeoutError) as error:
            reason = str(error) or "it took longer than reconcile_hold"
            log.info("reconcile.not_listed", source=self._source, error=reason)
            if isinstance(error, AgentError) and concerns_all(error):
                agent.reads(account).pause(agent.retry_after(error))
                await agent.note_failure(error, account)
                return calls
            has_helped = False
        if has_helped:
            await agent.note_health(None)
        else:
            self._lists_again_at = time.monotonic() + _AFTER_USELESS_LIST
        return calls

    async def _record(self, listed: Snapshot, task: FollowedTask) -> None:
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


async def reconcile(agent: Agent, result: Reconciled) -> None:
    """Ask for every unfinished task now, and add to `result`."""
    tasks = await agent.ledger.following.unfinished(agent.source)
    result.tasks += len(tasks)
    waiting, following = iter(tasks), agent.ledger.following

    async def fetch(task: FollowedTask) -> Fetched | None:
        """It waits for one Retry-After, if that is no longer than an answer may take."""
        for is_last in (False, True):
            pause = agent.reads(task.account).retry_at - agent.clock.now()
            if pause > agent.settings.agent_timeout:
                break
            await asyncio.sleep(pause)
            try:
                return await agent.fetch(await following.task(agent.source, task.task_id) or task)
            except AgentError as error:
                if is_last or error.retry_after is None:
                    raise
        raise AgentError(
            f"the agent of source {agent.source!r} asks to be called later (Retry-After)"
        )

    async def work() -> None:
        for task in waiting:
            try:
                if found := await fetch(task):
                    result.updates += found.new_updates
                else:
                    await agent.mark_gone(task.task_id)
                    result.gone += 1
            except (AgentError, LedgerUnavailable) as error:
                result.failed += 1
                if str(error) not in result.errors and len(result.errors) < _MAX_REASONS:
                    result.errors.append(str(error))

    await asyncio.gather(*(work() for _ in range(agent.settings.reconcile_concurrency)))
