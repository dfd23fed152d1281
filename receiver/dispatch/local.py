"""The executor that calls handlers in this process. A worker process uses it too."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from receiver.dispatch import threads
from receiver.dispatch.executor import AttemptResult, result_of, timeout_error
from receiver.dispatch.registry import Handler
from receiver.dispatch.run import Run, Sending, log_fields, take_writes
from receiver.errors import LedgerDamaged, LedgerUnavailable
from receiver.ledger.runs.model import Attempt, Policy
from receiver.ledger.tasks.loading import Tasks
from receiver.ledger.tasks.notice import NOTICES
from receiver.logs import log
from receiver.protocol.jsontext import parse
from receiver.util import tracing
from receiver.util.awaited import require_awaited

_OUTAGE_PAUSE = 0.25
_TIME_TO_STOP = 1.0  # seconds that a handler has after its timeout, before it counts as stuck


class LocalExecutor:
    """A handler runs in the asyncio task that calls `execute`. A plain one also gets a thread."""

    def __init__(
        self,
        app: str,
        handlers: Mapping[str, Handler],
        tasks: Tasks,
        resources: Any,
        sending: Sending,
        *,
        concurrency: int,
    ) -> None:
        self.app = app
        self.policies: Mapping[str, Policy] = {name: h.policy for name, h in handlers.items()}
        self.in_process = True
        self.on_change: Callable[[], None] = lambda: None
        self.on_stuck: Callable[[Attempt], None] = lambda attempt: None
        self._stuck: set[Attempt] = set()
        self._handlers = handlers
        self._tasks = tasks
        self._resources = resources
        self._sending = sending
        self._concurrency = concurrency
        self._loop = asyncio.get_running_loop()
        threads.watch(self._loop)

    @property
    def stuck(self) -> int:
        return len(self._stuck)

    # Stuck attempts give up their slots, or enough of them would stop all others.

    @property
    def slots(self) -> int:
        return self._concurrency + sum(not attempt.isolated for attempt in self._stuck)

    @property
    def isolated_slots(self) -> int:
        return 1 + sum(attempt.isolated for attempt in self._stuck)

    async def execute(self, attempt: Attempt) -> AttemptResult:
        handler = self._handlers[attempt.run.handler]
        run = Run(attempt, self._sending) if "run" in handler.parameters else None
        try:
            arguments = await self._arguments(handler, attempt, run)
        except Exception as error:
            return result_of(error)
        started = time.perf_counter()
        with tracing.span(
            f"handle {handler.name}", "CONSUMER", attempt.traceparent, **log_fields(attempt)
        ):
            failure = await self._supervise(attempt, handler, arguments)
            seconds = time.perf_counter() - started
            writes = take_writes(run) if run else ()
            if failure is None:
                return AttemptResult(ending="succeeded", seconds=seconds, writes=writes)
            result = result_of(failure, seconds)
            if result.ending != "postponed":
                tracing.mark_failed(type(failure).__name__)
            return result

    async def _arguments(
        self, handler: Handler, attempt: Attempt, run: Run | None
    ) -> dict[str, Any]:
        """What the handler asks for. This waits for as long as the ledger is unavailable."""
        wanted, stored = handler.parameters, attempt.update
        offered = {"run": run, "resources": self._resources}
        notice = NOTICES.get(attempt.kind)
        if stored and notice and notice.parameter and notice.payload:
            offered[notice.parameter] = notice.payload(**parse(stored.payload))
        while True:
            try:
                if stored and not notice:
                    offered["update"] = await self._tasks.read_update(stored)
                if "task" in wanted:
                    offered["task"] = await self._tasks.load_by_key(attempt.task_key)
                break
            except LedgerDamaged:
                raise
            except LedgerUnavailable:
                await asyncio.sleep(_OUTAGE_PAUSE)
        return {name: offered.get(name) for name in wanted}

    async def _supervise(
        self, attempt: Attempt, handler: Handler, arguments: dict[str, Any]
    ) -> BaseException | None:
        """Enforce the timeout, and return the handler's exception once its threads have ended."""
        task, timeouts = asyncio.current_task(), 0
        assert task is not None

        timer: asyncio.TimerHandle

        def time_out() -> None:
            nonlocal timer, timeouts
            timeouts = 1
            task.cancel()
            timer = self._loop.call_later(_TIME_TO_STOP, self._mark_stuck, attempt)

        timer = self._loop.call_later(handler.policy.timeout, time_out)
        try:
            started = threads.collect()
            error = await self._call(handler, arguments)
            while running := [each for each in started if not each.done()]:
                try:
                    await asyncio.wait(running)
                except asyncio.CancelledError:
                    if task.cancelling() > timeouts + 1:
                        raise
        finally:
            timer.cancel()
            if attempt in self._stuck:
                self._stuck.remove(attempt)
                self.on_change()
        if error is not None and issubclass(type(error), asyncio.CancelledError):
            if task.cancelling() > timeouts:
                raise error
            if timeouts:
                cancelled, error = error, timeout_error(handler.policy.timeout)
                error.__cause__ = cancelled  # whose traceback shows where the handler was waiting
        return error

    async def _call(self, handler: Handler, arguments: dict[str, Any]) -> BaseException | None:
        """Returns the handler's exception. Raised, a `SystemExit` would stop the event loop."""
        try:
            with require_awaited():
                if handler.is_async:
                    await handler.function(**arguments)
                else:
                    call = partial(handler.function, **arguments)
                    returned, error = await threads.call(handler.name, call)
                    if error is not None:
                        raise error
                    if inspect.isawaitable(returned):  # an async function behind a plain decorator
                        await returned
        except BaseException as error:
            return error
        return None

    def _mark_stuck(self, attempt: Attempt) -> None:
        log.warning("run.stuck", **log_fields(attempt))
        self._stuck.add(attempt)
        self.on_stuck(attempt)
        self.on_change()
