"""The attempts under way in this process, from their start to their committed outcome."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct

from receiver.dispatch.executor import AttemptResult, Executor
from receiver.dispatch.outcomes import outcome_of, result_of, unsubscribed
from receiver.dispatch.run import log_fields
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.model import Attempt, Outcome, Policy, RunId, RunState
from receiver.logs import log

_OUTAGE_PAUSE = 0.25


class Finished(Struct, frozen=True, kw_only=True):
    """An attempt whose outcome is committed."""

    run: RunId
    handler: str
    source: str
    task_id: str | None
    attempt: int
    state: RunState
    seconds: float
    error_text: str | None
    error: BaseException | None  # only from a handler in this process


AttemptObserver = Callable[[Finished], None]


class Attempts:
    def __init__(
        self, ledger: Ledger, executor: Executor, observers: Sequence[AttemptObserver]
    ) -> None:
        self.slots_are_wanted = False  # set by the dispatcher while due runs wait for a slot
        self._ledger = ledger
        self._executor = executor
        self._observers = observers
        self._executing: dict[asyncio.Task[None], Attempt] = {}
        self._storing: dict[asyncio.Task[None], Attempt] = {}
        # Cancelled attempts whose handlers have not stopped yet, by task number.
        self._abandoned: dict[int, set[asyncio.Task[None]]] = {}

    @property
    def count(self) -> int:
        return len(self._executing) + len(self._storing)

    @property
    def runs(self) -> set[RunId]:
        return {attempt.run for attempt in (*self._executing.values(), *self._storing.values())}

    def start(self, attempt: Attempt, policy: Policy) -> asyncio.Task[None]:
        """The task ends when the outcome is stored."""
        task = asyncio.create_task(self._run(attempt, policy), name="receiver.attempt")
        self._executing[task] = attempt
        return task

    async def wait(self, timeout: float) -> None:
        """Wait until the attempts that are now under way have their outcomes stored."""
        if tasks := [*self._executing, *self._storing]:
            await asyncio.wait(tasks, timeout=timeout)

    async def wait_for_outcomes(self, timeout: float | None = None) -> None:
        """Wait for the attempts whose handlers have ended."""
        if self._storing:
            await asyncio.wait(self._storing, timeout=timeout)

    def abandon(self) -> None:
        """Stop the handlers, and store no outcome. A recovery will count them as interrupted."""
        for task, attempt in self._executing.items():
            log.warning("run.abandoned", **log_fields(attempt))
            task.cancel()
            self._abandoned.setdefault(attempt.run.task, set()).add(task)
        self._executing.clear()
        for number, tasks in list(self._abandoned.items()):
            if all(task.done() for task in tasks):
                del self._abandoned[number]

    async def close(self) -> None:
        """Abandon everything, and wait a moment for the handlers to stop."""
        self.abandon()
        left = {task for tasks in self._abandoned.values() for task in tasks}
        if left:
            _, left = await asyncio.wait(left, timeout=1)
        left.update(self._storing)
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _run(self, attempt: Attempt, policy: Policy) -> None:
        """One attempt. Unless it is cancelled, it ends with an outcome in the ledger."""
        task = asyncio.current_task()
        assert task is not None
        try:
            result = await self._execute(attempt, policy)
        finally:
            is_abandoned = self._executing.pop(task, None) is None
        if is_abandoned:
            return
        self._storing[task] = attempt
        try:
            outcome, result = await self._store(attempt, result)
        finally:
            del self._storing[task]
        if outcome is None:
            log.warning("run.abandoned", **log_fields(attempt))
        elif result.ending != "not started":
            self._report(outcome, result)

    async def _execute(self, attempt: Attempt, policy: Policy) -> AttemptResult:
        if not attempt.subscribed:
            return AttemptResult(ending="failed")
        if earlier := self._abandoned.get(attempt.run.task):
            await asyncio.wait(earlier)  # a task's attempts never overlap
        if self._executor.capacity.policies.get(policy.name) != policy:
            return AttemptResult(ending="not started")  # it was claimed for code since replaced
        try:
            return await self._executor.execute(attempt)
        except Exception as error:
            log.error("run.not_executed", cause=error, **log_fields(attempt))
            return result_of(error)

    async def _store(
        self, attempt: Attempt, result: AttemptResult
    ) -> tuple[Outcome | None, AttemptResult]:
        """Commit the outcome, however long that takes. None: a recovery has taken over the run."""
        urgent = attempt.has_waiting_runs or attempt.isolated or self.slots_are_wanted
        is_logged = False
        while True:
            now = self._ledger.clock.now()
            try:
                outcome = (
                    outcome_of(attempt, result, now)
                    if attempt.subscribed
                    else unsubscribed(attempt, now)
                )
                is_stored = await self._ledger.runs.finish(outcome, urgent=urgent)
                return (outcome if is_stored else None), result
            except LedgerUnavailable:
                await asyncio.sleep(_OUTAGE_PAUSE)
            except Exception as error:
                if not result.writes:  # else a user's statement has failed, and so the attempt
                    if not is_logged:
                        log.error("run.not_stored", cause=error, **log_fields(attempt))
                    is_logged = True
                    await asyncio.sleep(_OUTAGE_PAUSE)
                # A success is kept, so that its handler does not run again. Any other result is
                # replaced, since its own values may be what cannot be stored.
                if result.writes or result.ending != "succeeded":
                    result = result_of(error, result.seconds)

    def _report(self, outcome: Outcome, result: AttemptResult) -> None:
        attempt = outcome.attempt
        event, fields = f"run.{outcome.state}", log_fields(attempt)
        if outcome.error is None:
            log.info(event, **fields)
        elif outcome.state is RunState.RETRYING:
            log.warning(event, error=outcome.error, **fields)
        else:
            log.error(event, error=outcome.error, **fields)
        finished = Finished(
            run=attempt.run,
            handler=attempt.run.handler,
            source=attempt.source,
            task_id=attempt.task_id,
            attempt=attempt.number,
            state=outcome.state,
            seconds=result.seconds,
            error_text=outcome.error or result.error,
            error=result.exception,
        )
        for observer in self._observers:
            observer(finished)
