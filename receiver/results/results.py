"""Waiting for a task, and reading its updates.

A waiter reads the ledger, then sleeps until a commit announces its task. It has no timer of its
own besides its timeout, so idle waiters cost nothing.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from types import EllipsisType
from typing import TYPE_CHECKING, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.agents.sent import Sent
from receiver.dedupe.keys import identify
from receiver.errors import InvalidPayload, LedgerDamaged, LedgerUnavailable, SetupError
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.reading import Progress, TaskFilter
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.document import TaskDocument, task_document
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import QUESTIONS, Message, State, Status, Task, Update
from receiver.settings import DEFAULT_SOURCE, Settings

if TYPE_CHECKING:
    from receiver.agents.agents import Agents

T = TypeVar("T")

_OUTAGE_PAUSE = 1.0
_TASKS_AT_ONCE = 200  # that `get_tasks` loads in one transaction


class Watched(Struct, frozen=True, kw_only=True):
    """A task, or the message with which an agent answered a send instead of starting one."""

    source: str
    key: str
    task_id: str | None = None
    message: Message | None = None  # only without a task

    @classmethod
    def of(cls, task: Sent | str, source: str | None) -> Self:
        if isinstance(task, str) and task:
            task = Sent(task, None, source=DEFAULT_SOURCE if source is None else source)
        if not isinstance(task, Sent):
            raise InvalidPayload(f"expected a task id or the result of `send`, not {task!r:.80}")
        if source not in (None, task.source):
            raise SetupError(f"this was sent to the source {task.source!r}, not to {source!r}")
        source = task.source
        if task.task_id is not None:
            return cls(source=source, key=task_key(source, task.task_id), task_id=task.task_id)
        if task.message is None:
            raise InvalidPayload("this `Sent` has neither a task nor a message")
        event = MessageEvent(task_id=None, context_id=task.context_id, message=task.message)
        return cls(source=source, key=identify(source, event).task, message=task.message)

    def message_as_task(self) -> Task:
        """A completed task without an id, so that callers read every answer in the same way."""
        assert self.message
        status = Status(state=State.COMPLETED, message=self.message)
        return Task(id="", source=self.source, context_id=self.message.context_id, status=status)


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

    def __init__(self, settings: Settings, ledger: Ledger, agents: Callable[[], "Agents"]) -> None:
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

    async def get_task(self, task_id: str, *, source: str = DEFAULT_SOURCE) -> Task | None:
        """The task as the ledger knows it, or None."""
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
        last = 0 if after is None else await self._number(after, source)
        tasks: list[Task] = []
        while size := min(_TASKS_AT_ONCE, limit - len(tasks)) if limit else _TASKS_AT_ONCE:
            numbers = await self._ledger.results.matching(wanted, after=last, limit=size)
            tasks += [task for task in await self._load(numbers) if task.state in wanted.states]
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

    async def _load(self, numbers: list[int]) -> list[Task]:
        """If a task's ending has overtaken its artifacts, wait for them, as its handlers do."""
        tasks, now = [], self._ledger.clock.now()
        for row, task in await self._ledger.tasks.load_many(numbers):
            if task.ended and (row.held_until or 0) > now:
                # Not `wait`, which refuses a source that these settings lack.
                watched = Watched.of(task.id, task.source)
                task = (await self.outcome(watched, timeout=None, handled=False)).task or task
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
        watched = await self.resolve(task, source)
        step = await self.outcome(watched, timeout=timeout, handled=handled)
        assert step.task
        return step.task

    async def updates(
        self, task: Sent | str, /, *, source: str | None = None, after: str | None = None
    ) -> AsyncGenerator[Update, None]:
        """See `Receiver.updates`."""
        watched = await self.resolve(task, source)
        seq = 0 if after is None else await self._ledger.results.position(watched.key, after)
        if seq is None and not (await self._ledger.results.progress(watched.key)).pruned:
            raise InvalidPayload(f"after={after!r} is not an update of task {watched.task_id!r}")
        async with aclosing(self.steps(watched, updates_after=seq or 0)) as steps:
            async for step in steps:
                for update in step.progress.updates:
                    yield update
                if step.progress.ended and not step.progress.has_more_updates:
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
        """The step that `wait` waits for, with its task."""

        def is_outcome(step: Step) -> bool:
            if handled and step.progress.has_open_runs:
                return False
            return step.progress.ended or step.awaits_reply

        async with aclosing(self.steps(watched, timeout=timeout, load_if=is_outcome)) as steps:
            while (step := await anext(steps)).task is None:
                pass
        return step

    async def current(self, watched: Watched) -> Step:
        """The task as it is now. The step has no task if the ledger does not know it."""
        return await self._look(watched, None, lambda step: step.progress.exists)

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
            stack.enter_context(self._ledger.changes.subscribe(watched.key, changed.set))
            self._sleepers.add(changed)
            stack.callback(self._sleepers.discard, changed)
            while not self._closed:
                changed.clear()
                try:
                    step = await self._look(watched, updates_after, load_if)
                except LedgerDamaged:
                    raise  # waiting will not mend it
                except LedgerUnavailable as error:
                    if time.monotonic() >= give_up_at:
                        raise TimeoutError(f"the ledger cannot be read: {error}") from error
                    await _sleep(changed, min(_OUTAGE_PAUSE, give_up_at - time.monotonic()))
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
                await _sleep(changed, min(remaining, step.progress.held_for or math.inf))
        raise LedgerUnavailable("the receiver has stopped")

    async def _look(
        self, watched: Watched, updates_after: int | None, load_if: Callable[[Step], bool]
    ) -> Step:
        ledger, key = self._ledger, watched.key
        while True:
            progress = await ledger.results.progress(key, updates_after=updates_after)
            if watched.message:
                progress = replace(progress, state=State.COMPLETED)
            asks = progress.state in QUESTIONS
            awaits_reply = asks and not await ledger.sends.has_reply(key, progress.status_seq)
            step = Step(progress=progress, awaits_reply=awaits_reply)
            if not load_if(step):
                return step
            if watched.message:
                return replace(step, task=watched.message_as_task())
            task = await ledger.tasks.load_by_key(key)
            # A caller must never get one question's id with the text of the next.
            if not asks or (await ledger.results.progress(key)).status_seq == progress.status_seq:
                return replace(step, task=task)

    async def _why_waiting(self, watched: Watched, step: Step) -> str:
        progress, task_id = step.progress, watched.task_id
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
        if progress.gone:
            return f"{reason}, and its agent says that it does not know the task"
        return reason


def _states(state: str | Iterable[str] | None) -> set[str]:
    known = set(map(str, State))
    if state is None:
        return known
    states = [state] if isinstance(state, str) else list(state)
    if wrong := [each for each in states if each not in known]:
        raise InvalidPayload(f"{wrong[0]!r} is not a state; the states are {', '.join(State)}")
    return set(map(str, states))


async def _sleep(changed: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await changed.wait()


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
        producer.cancel()
        await asyncio.wait([producer])
