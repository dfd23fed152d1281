"""The attempts under way in this process, from their start to their committed outcome."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from receiver.dispatch.executor import AttemptResult, Executor, outcome_of, result_of
from receiver.dispatch.run import log_fields
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.model import Attempt, Outcome, Policy, RunId, RunState
from receiver.logs import log

_OUTAGE_PAUSE = 0.25
_TIME_TO_STOP = 1.0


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
    """Each attempt has one asyncio task, which ends with its handler.

    Callbacks then store the outcome, since a handler may have given its task to code that cancels
    it later.
    """

    def __init__(
        self, ledger: Ledger, executor: Executor, observers: Sequence[AttemptObserver]
    ) -> None:
        self.unreported: set[Attempt] = set()  # whose outcomes the observers have not seen yet
        self.slots_are_wanted = False  # set by the dispatcher while due runs wait for a slot
        self._ledger = ledger
        self._executor = executor
        self._observers = observers
        self._executing: dict[Attempt, asyncio.Task[None]] = {}
        self._abandoned: set[Attempt] = set()  # those of them that have been cancelled
        self._unstorable: set[Attempt] = set()  # whose trouble has been logged
        self._one_ended = asyncio.Event()
        self._closed = False
        self._context = contextvars.copy_context()  # with what the app's `lifespan` has set

    def start(self, attempt: Attempt, policy: Policy) -> None:
        if self._closed:  # a commit has outlasted the stop
            return
        self.unreported.add(attempt)
        self._executing[attempt] = asyncio.create_task(
            self._run(attempt, policy), name="receiver.attempt", context=self._context.copy()
        )

    async def wait(self, timeout: float, *, for_handlers: bool = True) -> None:
        """Wait until no attempt is left or, without `for_handlers`, no outcome waits."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while len(self.unreported) > (0 if for_handlers else len(self._executing)):
                    self._one_ended.clear()
                    await self._one_ended.wait()

    def abandon(self, attempts: Iterable[Attempt]) -> None:
        """Stop these attempts' handlers, if they are still running."""
        for attempt in (self._executing.keys() & attempts) - self._abandoned:
            log.warning("run.abandoned", **log_fields(attempt))
            self._abandoned.add(attempt)
            # Later, since a task that is cancelled before its first step runs no code.
            asyncio.get_running_loop().call_soon(self._executing[attempt].cancel)

    async def close(self) -> None:
        """Stop the handlers, and store no more outcomes. A recovery counts them as interrupted."""
        self._closed = True
        self.abandon(self.unreported)
        if self._executing:
            _, left = await asyncio.wait(self._executing.values(), timeout=_TIME_TO_STOP)
            for task in left:
                task.cancel()
            if left:
                await asyncio.wait(left, timeout=_TIME_TO_STOP)

    async def _run(self, attempt: Attempt, policy: Policy) -> None:
        try:
            if self._abandoned:  # a task's attempts never overlap
                stopping = self._abandoned - {attempt}
                if earlier := [each for each in stopping if each.run.task == attempt.run.task]:
                    await asyncio.wait([self._executing[each] for each in earlier])
            if attempt.hold:
                result = AttemptResult(ending="held", error=attempt.hold)
            elif self._executor.policies.get(policy.name) != policy:
                result = AttemptResult(ending="not started")  # its code has been replaced since
            else:
                result = await self._executor.execute(attempt)
        except asyncio.CancelledError:
            result = AttemptResult(ending="abandoned", error="Interrupted: it was cancelled")
        except Exception as error:
            log.error("run.not_executed", cause=error, **log_fields(attempt))
            result = result_of(error)
        del self._executing[attempt]
        self._abandoned.discard(attempt)
        self._store(attempt, result)

    def _store(self, attempt: Attempt, result: AttemptResult) -> None:
        if not self._closed:
            outcome = outcome_of(attempt, result, self._ledger.clock.now())
            urgent = attempt.has_waiting_runs or attempt.isolated or self.slots_are_wanted
            stored = self._ledger.commits.finish(outcome, urgent=urgent)
            stored.add_done_callback(partial(self._stored, outcome, result))

    def _stored(
        self, outcome: Outcome, result: AttemptResult, stored: asyncio.Future[bool]
    ) -> None:
        attempt = outcome.attempt
        if error := stored.exception():
            self._store_again(attempt, result, error)
            return
        self.unreported.remove(attempt)
        self._unstorable.discard(attempt)
        self._one_ended.set()
        if not stored.result():  # a recovery has taken over its run
            if result.ending != "abandoned":
                log.warning("run.abandoned", **log_fields(attempt))
        elif result.ending != "not started":
            self._report(outcome, result)

    def _store_again(self, attempt: Attempt, result: AttemptResult, error: BaseException) -> None:
        """An outcome is stored however long that takes."""
        pause = _OUTAGE_PAUSE
        if isinstance(error, LedgerUnavailable):
            pass
        elif result.writes:  # a user's statement has failed, and so the attempt
            result, pause = result_of(error, result.seconds), 0
        else:
            if attempt not in self._unstorable:
                self._unstorable.add(attempt)
                log.error("run.not_stored", cause=error, **log_fields(attempt))
            # A success is kept, so that its handler does not run again. Any other result is
            # replaced, since its own values may be what cannot be stored.
            if result.ending != "succeeded":
                result = result_of(error, result.seconds)
        asyncio.get_running_loop().call_later(pause, self._store, attempt, result)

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
