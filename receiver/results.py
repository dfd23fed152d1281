"""Waiting for a task, and reading its updates.

A waiter reads the ledger, then sleeps until a commit announces its task. It has no timer of its
own besides its timeout, so idle waiters cost nothing.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from types import EllipsisType
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.agents.agents import Agents
from receiver.agents.enqueued import find_send
from receiver.agents.sent import Sent, as_sent, failure_of, sent_from
from receiver.client.messages import message_id
from receiver.dedupe.keys import identify
from receiver.errors import AgentError, InvalidPayload, LedgerDamaged, LedgerUnavailable, SetupError
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.model import SendState, send_key
from receiver.ledger.tasks.reading import Progress, TaskFilter
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.document import TaskDocument, task_document
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import QUESTIONS, Message, State, Status, Task, Update
from receiver.settings import DEFAULT_SOURCE, Settings
from receiver.util.background import cancel_and_wait, sleep_until

T = TypeVar("T")

_OUTAGE_PAUSE = 1.0
_TASKS_AT_ONCE = 200  # that `get_tasks` loads in one transaction


class Watched(Struct, frozen=True, kw_only=True):
    """A task, a send that has no task yet, or the message with which an agent has answered one."""

    source: str
    key: str  # of the row whose changes are announced
    task_id: str | None = None
    message: Message | None = None  # only without a task
    send: str | None = None  # the caller's key

    @classmethod
    def of(cls, task: Sent | str, source: str | None) -> Self:
        sent = as_sent(task, source)
        source = sent.source
        if sent.task_id is not None:
            return cls(source=source, key=task_key(source, sent.task_id), task_id=sent.task_id)
        if sent.message is None:
            return cls(source=source, key=send_key(source, str(sent.key)), send=sent.key)
        event = MessageEvent(task_id=None, context_id=sent.context_id, message=sent.message)
        key = identify(source, event).task
        return cls(source=source, key=key, message=sent.message, send=sent.key)

    @property
    def result_id(self) -> str:
        """The id under which handlers get a message that is the result of the send."""
        return message_id(send_key(self.source, self.send or ""))


class Step(Struct, frozen=True, kw_only=True):
    """What a waiter finds each time that it looks."""

    progress: Progress
    awaits_reply: bool  # the task asks a question that has no reply yet
    task: Task | None = None

    def document(self) -> TaskDocument:
        assert self.task
        progress, document = self.progress, task_document(self.task)
        if not self.awaits_reply:
            document = replace(document, question=None, question_text=None, question_data=None)
        return replace(document, ended=progress.ended, handled=not progress.has_open_runs)


class Results:
    """What `Receiver`, `/api` and `receiver watch` use to read and wait for tasks."""

    def __init__(self, settings: Settings, ledger: Ledger, agents: Callable[[], Agents]) -> None:
        self.settings = settings
        self.follows = True  # false where something else in this process follows every task
        self._ledger = ledger
        self._agents = agents
        self._sleepers: set[asyncio.Event] = set()
        self._closed = False

    def close(self) -> None:
        """End every wait with `LedgerUnavailable`."""
        self._closed = True
        for changed in self._sleepers:
            changed.set()

    async def get_task(self, sent: Sent | str, *, source: str | None = None) -> Task | None:
        """The task as the ledger knows it, or None."""
        if isinstance(sent, Sent):
            with suppress(AgentError):  # a send that has failed has no task
                return (await self.current(await self.resolve(sent, source))).task
            return None
        source, task_id = DEFAULT_SOURCE if source is None else source, sent
        self.settings.source(source)  # a misspelt source is an error, not an unknown task
        task = await self._ledger.tasks.load(source, task_id)
        if task is None and (hint := await self.other_source_hint(source, task_id)):
            log.warning("task.other_source", source=source, task=task_id, hint=hint)
        return task

    async def get_tasks(
        self,
        *,
        ref: str | EllipsisType | None = ...,
        topic: str | EllipsisType | None = ...,
        state: str | Iterable[str] | None = None,
        source: str | None = None,
        batch: str | None = None,
        limit: int | None = None,
        after: Task | str | None = None,
    ) -> list[Task]:
        """See `Receiver.get_tasks`."""
        for name, label in (("ref", ref), ("topic", topic)):
            if not isinstance(label, str | EllipsisType | None):
                raise InvalidPayload(f"{name} must be text, not {type(label).__name__}")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InvalidPayload(f"limit must be a whole number of at least 1, not {limit!r:.80}")
        if source is not None:
            self.settings.source(source)
        wanted = TaskFilter(ref=ref, topic=topic, states=_states(state), source=source)
        if batch is not None:
            if (row := await self._ledger.batches.find(batch)) is None:
                return []
            wanted = replace(wanted, batch=row.number)
        last = 0 if after is None else await self._number(after, source)
        tasks: list[Task] = []
        stalled: set[str] = set()
        while size := min(_TASKS_AT_ONCE, limit - len(tasks)) if limit else _TASKS_AT_ONCE:
            numbers = await self._ledger.results.matching(wanted, after=last, limit=size)
            loaded = await self._load(numbers, stalled)
            tasks += [task for task in loaded if task.state in wanted.states]
            if len(numbers) < size:
                break
            last = numbers[-1]
        return tasks

    async def _number(self, task: Task | str, source: str | None) -> int:
        if isinstance(task, Task):
            source, task = task.source, task.id
        elif not isinstance(task, str):
            raise InvalidPayload(f"after must be a task or its id, not {type(task).__name__}")
        number = await self._ledger.results.number(task_key(source or DEFAULT_SOURCE, task))
        if number is None:
            hint = await self.other_source_hint(source or DEFAULT_SOURCE, task)
            raise InvalidPayload(f"after: {hint or f'the ledger has no task {task!r}'}")
        return number

    async def _load(self, numbers: list[int], stalled: set[str]) -> list[Task]:
        """If a task's ending has overtaken its artifacts, wait for them, as its handlers do.

        Once such a wait has timed out, the agent is probably down. Its source is then added to
        `stalled`, and its other tasks are returned without waiting.
        """
        limit = max(self.settings.reconcile_hold, self.settings.ending_grace) + 1
        tasks, now = [], self._ledger.clock.now()
        for row, task in await self._ledger.tasks.load_many(numbers):
            if task.ended and (row.held_until or 0) > now:
                # Not `wait`, which refuses a source that these settings lack.
                watched = Watched.of(task.id, task.source)
                wait = 0 if task.source in stalled else limit
                try:
                    task = (await self.outcome(watched, timeout=wait, handled=False)).task or task
                except TimeoutError:
                    stalled.add(task.source)
            tasks.append(task)
        return tasks

    async def wait(
        self,
        task: Sent | str,
        /,
        *,
        source: str | None = None,
        timeout: float | None = None,
        handled: bool = False,
    ) -> Task:
        """See `Receiver.wait`."""
        watched = await self._resolve_to_wait(task, source)
        step = await self.outcome(watched, timeout=timeout, handled=handled)
        _require_followed(step)
        assert step.task
        return step.task

    async def updates(
        self, task: Sent | str, /, *, source: str | None = None, after: str | None = None
    ) -> AsyncGenerator[Update, None]:
        """See `Receiver.updates`."""
        watched = await self._locate(await self._resolve_to_wait(task, source))
        seq = 0 if after is None else await self._ledger.results.position(watched.key, after)
        if seq is None and not (await self._ledger.results.progress(watched.key)).pruned:
            raise InvalidPayload(f"after={after!r} is not an update of task {watched.task_id!r}")
        async with aclosing(self.steps(watched, updates_after=seq or 0)) as steps:
            async for step in steps:
                for update in step.progress.updates:
                    yield update
                if not step.progress.has_more_updates:
                    _require_followed(step)
                    if step.progress.ended:
                        return

    async def resolve(self, task: Sent | str, source: str | None) -> Watched:
        """Raises `SetupError` if `source` was left out and only another source has the task."""
        watched = Watched.of(task, source)
        self.settings.source(watched.source)
        if isinstance(task, str) and source is None:
            with suppress(LedgerUnavailable):  # a timeout gives the same hint
                if hint := await self.other_source_hint(watched.source, task):
                    raise SetupError(hint)
        return watched

    async def _resolve_to_wait(self, task: Sent | str, source: str | None) -> Watched:
        """A wait for a send that was rolled back, or in its own transaction, would never end."""
        watched = await self.resolve(task, source)
        if watched.send is not None and watched.message is None:
            with suppress(LedgerUnavailable):
                await find_send(self.settings, self._ledger, watched.source, watched.send)
        return watched

    async def other_source_hint(self, source: str, task_id: str) -> str | None:
        """What to tell a caller whose source lacks the task, if another source has it."""
        if len(self.settings.sources) == 1:
            return None
        found = await self._ledger.results.sources_with(task_id, self.settings.sources)
        if not found or source in found:
            return None
        choices = " or ".join(f"source={name!r}" for name in found)
        return f"the source {source!r} has no task {task_id!r}, but another has: pass {choices}"

    async def outcome(self, watched: Watched, *, timeout: float | None, handled: bool) -> Step:
        """The step that `wait` waits for, with its task. That task may be gone."""

        def is_outcome(step: Step) -> bool:
            if handled and step.progress.has_open_runs and not step.progress.problem:
                return False
            return step.progress.ended or step.awaits_reply or bool(step.progress.problem)

        async with aclosing(self.steps(watched, timeout=timeout, load_if=is_outcome)) as steps:
            while (step := await anext(steps)).task is None:
                pass
        return step

    async def current(self, watched: Watched) -> Step:
        """The task as it is now. The step has no task if the ledger does not know it."""
        return await self._look(
            await self._locate(watched), None, lambda step: step.progress.exists
        )

    async def steps(
        self,
        watched: Watched,
        *,
        updates_after: int | None = None,
        timeout: float | None = None,
        load_if: Callable[[Step], bool] = lambda step: False,
    ) -> AsyncGenerator[Step, None]:
        """Look now, and again after each change. It outlasts an outage of the ledger.

        Assembling a task is costly, so a step has its `task` only where `load_if` asks for it.
        """
        if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
            raise InvalidPayload(f"timeout must be a number of seconds, not {timeout!r}")
        give_up_at = math.inf if timeout is None else time.monotonic() + timeout
        changed = asyncio.Event()
        source = self.settings.sources.get(watched.source)
        needs_following = self.follows and source is not None and source.agent is not None
        async with AsyncExitStack() as stack:
            subscribe = partial(self._subscribe, stack, changed)
            subscribe(watched)
            self._sleepers.add(changed)
            stack.callback(self._sleepers.discard, changed)
            while not self._closed:
                changed.clear()
                try:
                    if (located := await self._locate(watched)).key != watched.key:
                        subscribe(watched := located)
                        updates_after = None if updates_after is None else 0
                    step = await self._look(watched, updates_after, load_if)
                except LedgerDamaged:
                    raise  # waiting will not mend it
                except LedgerUnavailable as error:
                    if time.monotonic() >= give_up_at:
                        raise TimeoutError(f"the ledger cannot be read: {error}") from error
                    await sleep_until(changed, min(_OUTAGE_PAUSE, give_up_at - time.monotonic()))
                    continue
                yield step
                updates_after = step.progress.last_seq or updates_after
                if step.progress.has_more_updates:
                    continue
                if (remaining := give_up_at - time.monotonic()) <= 0:
                    reason = await self._why_waiting(watched, step)
                    raise TimeoutError(f"gave up waiting after {timeout:g} s: {reason}")
                if needs_following:
                    await stack.enter_async_context(self._agents().following([watched.source]))
                    needs_following = False
                await sleep_until(changed, min(remaining, step.progress.held_for or math.inf))
        raise LedgerUnavailable("the receiver has stopped")

    def _subscribe(self, stack: AsyncExitStack, changed: asyncio.Event, watched: Watched) -> None:
        result = [task_key(watched.source, watched.result_id)] if watched.message else []
        for key in (watched.key, *result):
            stack.enter_context(self._ledger.changes.subscribe(key, changed.set))

    async def _locate(self, watched: Watched) -> Watched:
        """Go on from a send to its answer, and from a task to the one that continues it."""
        source = watched.source
        if watched.task_id is None and watched.message is None:
            send = await self._ledger.sends.get(watched.key)
            if send and send.has_failed:
                raise failure_of(send)
            if send is None or send.state != SendState.SENT:
                return watched
            sent = sent_from(send, source, watched.send)
            is_erased = sent.task_id is None and sent.message is None
            watched = Watched.of(watched.result_id if is_erased else sent, source)
        if watched.task_id is None:
            return watched
        return Watched.of(await self._ledger.following.latest_id(source, watched.task_id), source)

    async def _look(
        self, watched: Watched, updates_after: int | None, load_if: Callable[[Step], bool]
    ) -> Step:
        ledger, key = self._ledger, watched.key
        while True:
            progress = await ledger.results.progress(key, updates_after=updates_after)
            if watched.message:
                return await self._look_at_message(watched, progress, load_if)
            asks = progress.state in QUESTIONS
            replies = await ledger.sends.replies(key, progress.status_seq) if asks else []
            awaits_reply = asks and not any(each.state == SendState.SENT for each in replies)
            step = Step(progress=progress, awaits_reply=awaits_reply)
            if not load_if(step):
                return step
            task = await ledger.tasks.load_by_key(key)
            # A caller must never get one question's id with the text of the next.
            if not asks or (await ledger.results.progress(key)).status_seq == progress.status_seq:
                return replace(step, task=task)

    async def _look_at_message(
        self, watched: Watched, progress: Progress, load_if: Callable[[Step], bool]
    ) -> Step:
        """A completed task without an id, so that callers read every answer in the same way."""
        assert watched.message
        key = task_key(watched.source, watched.result_id)
        is_open = progress.has_open_runs or (await self._ledger.results.progress(key)).has_open_runs
        progress = replace(progress, state=State.COMPLETED, has_open_runs=is_open)
        step = Step(progress=progress, awaits_reply=False)
        if not load_if(step):
            return step
        status = Status(state=State.COMPLETED, message=watched.message)
        result = await self._ledger.tasks.load_by_key(key)
        task = Task(
            id="",
            source=watched.source,
            context_id=watched.message.context_id,
            status=status,
            ref=result.ref if result else None,
            topic=result.topic if result else None,
            account=result.account if result else None,
        )
        return replace(step, task=task)

    async def _why_waiting(self, watched: Watched, step: Step) -> str:
        progress, task_id = step.progress, watched.task_id
        if task_id is None and watched.message is None:
            send = await self._ledger.sends.get(watched.key)
            state = f"is {send.state}" if send else "is not in the ledger"
            return f"the send {watched.send!r} {state}" + (
                f": {send.error}" if send and send.error else ""
            )
        if task_id is None:
            return "the handlers of the agent's message have not finished"
        if not progress.exists:
            hint = await self.other_source_hint(watched.source, task_id)
            return hint or f"the ledger has no task {task_id!r}; `track` adopts one"
        reason = f"task {task_id!r} is {progress.state}"
        if progress.held_for:
            return f"{reason}, but its artifacts may still be on their way"
        if progress.ended or step.awaits_reply:
            return f"{reason}, but its handlers have not finished; is `receiver serve` running?"
        return reason


def _states(state: str | Iterable[str] | None) -> set[str]:
    known = set(map(str, State))
    if state is None:
        return known
    states = [state] if isinstance(state, str) else list(state)
    if wrong := [each for each in states if each not in known]:
        raise InvalidPayload(f"{wrong[0]!r} is not a state; the states are {', '.join(State)}")
    return set(map(str, states))


def _require_followed(step: Step) -> None:
    if problem := step.progress.problem:
        raise AgentError(f"the task is {step.progress.state}, and will not go on: {problem}")


async def in_own_task(items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Yield what `items` yields, running it in a task of its own.

    When a program ends, asyncio closes all unfinished generators at once, which fails noisily for
    generators that hold one another open. It cancels tasks before that, and they unwind in order.
    """
    queue: asyncio.Queue[tuple[T] | None] = asyncio.Queue()  # None: there are no more

    async def produce() -> None:
        async with aclosing(items):
            async for item in items:
                queue.put_nowait((item,))
                await queue.join()

    producer = asyncio.create_task(produce(), name="receiver.updates")
    producer.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while taken := await queue.get():
            yield taken[0]
            queue.task_done()
        producer.result()
    finally:
        await cancel_and_wait(producer)
