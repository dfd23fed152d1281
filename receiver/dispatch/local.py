"""The executor that calls handlers in this process. A worker process uses it too."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from receiver.dispatch.calling import Call
from receiver.dispatch.executor import AttemptResult, Capacity
from receiver.dispatch.outcomes import result_of, timeout_error
from receiver.dispatch.registry import Handler
from receiver.dispatch.run import Replier, Run, log_fields, take_writes
from receiver.errors import LedgerDamaged, LedgerUnavailable
from receiver.ledger.runs.model import Attempt
from receiver.ledger.tasks.loading import Tasks
from receiver.ledger.tasks.notice import NOTICES
from receiver.logs import log
from receiver.protocol.jsontext import parse
from receiver.util import tracing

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
        self._stuck: list[Attempt] = []
        self._handlers = handlers
        self._policies = {name: handler.policy for name, handler in handlers.items()}
        self._tasks = tasks
        self._resources = resources
        self._replier = replier
        self._concurrency = concurrency

    @property
    def stuck(self) -> int:
        return len(self._stuck)

    @property
    def capacity(self) -> Capacity:
        # Stuck attempts give up their slots, or enough of them would stop all others.
        isolated = sum(attempt.isolated for attempt in self._stuck)
        return Capacity(
            policies=self._policies,
            slots=self._concurrency + self.stuck - isolated,
            isolated_slots=1 + isolated,
        )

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
            failure = await self._supervise(
                attempt, Call(handler, arguments, run), handler.policy.timeout
            )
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
        self, attempt: Attempt, call: Call, timeout: float
    ) -> BaseException | None:
        """Enforce the timeout, and return the handler's exception once it has ended."""
        try:
            if await call.wait(timeout):
                return call.error
            call.cancel()
            if not await call.wait(_TIME_TO_STOP):
                await self._wait_for_stuck(attempt, call)
        except asyncio.CancelledError:
            call.cancel()
            await call.wait()
            raise
        if isinstance(error := call.error, asyncio.CancelledError):
            cancelled, error = error, timeout_error(timeout)
            error.__cause__ = cancelled  # whose traceback shows where the handler was waiting
        return error

    async def _wait_for_stuck(self, attempt: Attempt, call: Call) -> None:
        log.warning("run.stuck", **log_fields(attempt))
        self._stuck.append(attempt)
        try:
            self.on_stuck(attempt)
            self.on_change()
            await call.wait()
        finally:
            self._stuck.remove(attempt)
            self.on_change()
