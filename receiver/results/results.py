"""Waiting for a task, and reading its updates.

A waiter reads the ledger, then sleeps until a commit announces its task. It has no timer of its
own besides its timeout, so idle waiters cost nothing.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from receiver.agents.sent import Sent
from receiver.errors import InvalidPayload, LedgerDamaged, LedgerUnavailable, SetupError
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.reading import Progress
from receiver.logs import log
from receiver.protocol.model import QUESTIONS, TERMINAL, State, Task, Update
from receiver.results.watched import Watched
from receiver.settings import DEFAULT_SOURCE, Settings

if TYPE_CHECKING:
    from receiver.agents.agents import Agents

_OUTAGE_PAUSE = 1.0


class Step(Struct, frozen=True, kw_only=True):
    """What a waiter finds each time that it looks."""

    progress: Progress
    awaits_reply: bool  # the task asks a question that has no reply yet
    task: Task | None = None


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
        ref: str | None = None,
        topic: str | None = None,
        state: str | Iterable[str] | None = None,
        source: str | None = None,
    ) -> list[Task]:
        """The tasks that match every filter given, oldest first. `state` may be several.

        If a task's ending has overtaken its artifacts, this waits for them, as its handlers do.
        """
        for name, label in (("ref", ref), ("topic", topic)):
            if not isinstance(label, str | None):
                raise InvalidPayload(f"{name} must be text, not {type(label).__name__}")
        if source is not None:
            self.settings.source(source)
        states = _states(state)
        ledger, tasks = self._ledger, []
        matches = await ledger.results.matching(ref=ref, topic=topic, states=states, source=source)
        for match in matches:
            task = await ledger.tasks.load_by_key(match.key)
            if task and task.state in TERMINAL and not match.ended:
                # Not `wait`, which refuses a source that these settings lack.
                watched = Watched.of(task.id, task.source)
                task = (await self.outcome(watched, timeout=None, handled=False)).task
            if task and task.state in states:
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
