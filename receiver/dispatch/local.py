"""The executor that calls handlers in this process. A worker process uses it too."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from receiver import tracing
from receiver.dispatch.executor import AttemptResult, Capacity
from receiver.dispatch.outcomes import result_of, timeout_error
from receiver.dispatch.registry import Handler
from receiver.dispatch.run import Replier, Run, log_fields, require_replies_sent, take_writes
from receiver.errors import LedgerDamaged, LedgerUnavailable
from receiver.ledger.runs.model import Attempt
from receiver.ledger.runs.notices import Failure
from receiver.ledger.tasks import Tasks
from receiver.logs import log
from receiver.protocol.jsontext import parse

_OUTAGE_PAUSE = 0.25
_TIME_TO_STOP = 1.0  # seconds that a handler has after its timeout, before it counts as stuck


class LocalExecutor:
    in_process = True

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        tasks: Tasks,
        resources: Any,
        replier: Replier,
        *,
        concurrency: int,
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.on_stuck: Callable[[Attempt], None] = lambda attempt: None
        self.stuck = 0
        self._handlers = handlers
        self._policies = {name: handler.policy for name, handler in handlers.items()}
        self._tasks = tasks
        self._resources = resources
        self._replier = replier
        self._concurrency = concurrency

    @property
    def capacity(self) -> Capacity:
        # Stuck attempts give up their slots, or enough of them would stop all others.
        slots = self._concurrency + self.stuck
        return Capacity(policies=self._policies, slots=slots, isolated_slots=1)

    async def execute(self, attempt: Attempt) -> AttemptResult:
        handler = self._handlers[attempt.run.handler]
        run = Run(attempt, self._replier) if "run" in handler.parameters else None
        try:
            arguments = await self._arguments(handler, attempt, run)
        except Exception as error:
            return result_of(error)
        started = time.perf_counter()
        with tracing.span(
            f"handle {handler.name}", "CONSUMER", attempt.traceparent, **log_fields(attempt)
        ):
            failure = await self._supervise(handler, attempt, arguments, run)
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
        if stored and attempt.kind == "failure":
            offered["failure"] = Failure(**parse(stored.payload))
        while True:
            try:
                if stored and attempt.kind != "failure":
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
        self, handler: Handler, attempt: Attempt, arguments: dict[str, Any], run: Run | None
    ) -> BaseException | None:
        """Call the handler as a child task, and return its exception once it has ended."""
        child = asyncio.create_task(_call(handler, arguments, run))
        timeout = handler.policy.timeout
        try:
            await asyncio.wait([child], timeout=timeout)
            if child.done():
                return _error_of(child)
            child.cancel()
            await asyncio.wait([child], timeout=_TIME_TO_STOP)
            if not child.done():
                await self._wait_for_stuck(attempt, child)
        except asyncio.CancelledError:
            child.cancel()
            await asyncio.wait([child])
            raise
        if isinstance(error := _error_of(child), asyncio.CancelledError):
            cancelled, error = error, timeout_error(timeout)
            error.__cause__ = cancelled  # whose traceback shows where the handler was waiting
        return error

    async def _wait_for_stuck(self, attempt: Attempt, child: asyncio.Task[Any]) -> None:
        log.warning("run.stuck", **log_fields(attempt))
        self.stuck += 1
        try:
            self.on_stuck(attempt)
            self.on_change()
            await asyncio.wait([child])
        finally:
            self.stuck -= 1
            self.on_change()


def _error_of(child: asyncio.Task[BaseException | None]) -> BaseException | None:
    return asyncio.CancelledError() if child.cancelled() else child.result()


async def _call(
    handler: Handler, arguments: dict[str, Any], run: Run | None
) -> BaseException | None:
    """Returns the handler's exception. Raised, a `SystemExit` would stop the event loop."""
    try:
        if handler.is_async:
            await handler.function(**arguments)
        else:
            returned = await _in_thread(handler.name, lambda: handler.function(**arguments))
            if isinstance(returned, _Raised):
                return returned.error
            if inspect.isawaitable(returned):  # an async function behind a plain decorator
                await returned
        if run is not None:
            require_replies_sent(run)
    except BaseException as error:
        return error
    return None


class _Raised:
    """A thread's exception as a value, since a coroutine cannot pass on `StopIteration`."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


async def _in_thread(name: str, function: Callable[[], Any]) -> Any:
    """Call `function` in a daemon thread, which unlike a pool's lets the process exit.

    A thread cannot be stopped. So a cancellation takes effect only when it has returned.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()
    context = contextvars.copy_context()

    def work() -> None:
        try:
            returned = context.run(function)
        except BaseException as error:
            returned = _Raised(error)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(future.set_result, returned)

    thread = threading.Thread(target=work, name=f"receiver.handler.{name}", daemon=True)
    thread.start()
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise
    thread.join()
    return future.result()
