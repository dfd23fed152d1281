"""The attempts under way in this process, from their start to their committed outcome."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from receiver.db.database import Parameters
from receiver.dispatch.calling import Call
from receiver.dispatch.outcomes import choose_outcome
from receiver.dispatch.registry import Handler
from receiver.dispatch.run import Replier, Run, log_fields, require_replies_sent, take_writes
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.model import Attempt, Outcome, RunId, RunState
from receiver.logs import log
from receiver.protocol.model import Task

_PAUSE = 0.25  # between tries while the ledger is unavailable


class Finished(Struct, frozen=True):
    """An attempt whose outcome is committed."""

    run: RunId
    handler: str
    source: str
    task_id: str | None
    update_id: str
    attempt: int
    state: RunState
    error: BaseException | None
    seconds: float
    due_at: float


class _Work:
    __slots__ = ("abandoned", "attempt", "call", "error", "handler", "seconds", "task", "writes")

    task: asyncio.Task[None]

    def __init__(self, attempt: Attempt, handler: Handler) -> None:
        self.attempt = attempt
        self.handler = handler
        self.call = Call(handler)
        self.error: BaseException | None = asyncio.CancelledError()  # until it has run
        self.writes: tuple[tuple[str, Parameters], ...] = ()
        self.seconds = 0.0
        self.abandoned = False


class Attempts:
    """Callbacks carry an attempt on after its handler, which may have cancelled its own task."""

    def __init__(
        self,
        ledger: Ledger,
        handlers: Mapping[str, Handler],
        resources: Any,
        replier: Replier,
        *,
        slot_is_wanted: Callable[[], bool],
        on_settled: Callable[[Attempt, Finished | None], None],
    ) -> None:
        self._ledger = ledger
        self._handlers = handlers
        self._resources = resources
        self._replier = replier
        self._slot_is_wanted = slot_is_wanted
        self._on_settled = on_settled
        self._loop = asyncio.get_running_loop()
        self.unsettled: set[_Work] = set()
        self.running = 0  # handlers that have not ended

    def start(self, attempt: Attempt, abandoned: Mapping[int, asyncio.Future[Any]]) -> None:
        work = _Work(attempt, self._handlers[attempt.run.handler])
        work.task = self._loop.create_task(self._run(work, abandoned.get(attempt.run.task)))
        work.task.add_done_callback(partial(self._task_ended, work))
        self.unsettled.add(work)
        self.running += 1

    def abandon(self) -> dict[int, asyncio.Future[Any]]:
        """Cancel all, and store no outcome: recovery will count them as interrupted.

        Returns what may still be running, by task.
        """
        left: dict[int, asyncio.Future[Any]] = {}
        for work in self.unsettled:
            work.abandoned = True
            work.task.cancel()
            stuck = work.call.thread if work.call.is_stuck else None
            left[work.attempt.run.task] = stuck or work.task
        return left

    async def _run(self, work: _Work, earlier: asyncio.Future[Any] | None) -> None:
        attempt, wanted = work.attempt, work.handler.parameters
        run = Run(attempt, self._replier) if "run" in wanted else None
        offered = {"update": attempt.update, "run": run, "resources": self._resources}
        started = time.perf_counter()
        try:
            if earlier is not None:
                await asyncio.wait([earlier])
            if "task" in wanted:
                offered["task"] = await self._load_task(attempt)
            await work.call.run({name: offered[name] for name in wanted})
            if run is not None:
                require_replies_sent(run)
            work.error = None
        except BaseException as error:  # sys.exit() too is only a failed attempt
            work.error = error
        work.seconds = time.perf_counter() - started
        if run is not None:
            work.writes = take_writes(run)

    async def _load_task(self, attempt: Attempt) -> Task | None:
        while True:
            try:
                return await self._ledger.tasks.load_by_key(attempt.task_key)
            except LedgerUnavailable:
                await asyncio.sleep(_PAUSE)

    def _task_ended(self, work: _Work, _: object) -> None:
        if work.call.thread and work.call.is_stuck:
            log.warning("run.stuck", **log_fields(work.attempt))
            work.call.thread.add_done_callback(partial(self._task_ended, work))
        else:
            self.running -= 1
            self._store(work)

    def _store(self, work: _Work, outcome: Outcome | None = None) -> None:
        if work.abandoned:
            self._settle(work, None)
            return
        attempt = work.attempt
        if outcome is None:
            now = self._ledger.clock.now()
            outcome = choose_outcome(work.handler, attempt, work.error, work.writes, now)
        urgent = attempt.followed or attempt.resumed or self._slot_is_wanted()
        stored = self._ledger.writer.finish(outcome, urgent=urgent)
        stored.add_done_callback(partial(self._stored, work, outcome))

    def _stored(self, work: _Work, outcome: Outcome, stored: asyncio.Future[bool]) -> None:
        error = stored.exception()
        if error is None:
            self._settle(work, outcome if stored.result() else None)
        elif outcome.writes and not isinstance(error, LedgerUnavailable):
            work.error = error
            self._store(work)
        else:
            # The handler has done its work, so the outcome waits for as long as it takes.
            if not isinstance(error, LedgerUnavailable):
                log.error("run.not_stored", cause=error, **log_fields(work.attempt))
            self._loop.call_later(_PAUSE, self._store, work, outcome)

    def _settle(self, work: _Work, outcome: Outcome | None) -> None:
        self.unsettled.discard(work)
        attempt = work.attempt
        fields = log_fields(attempt)
        if outcome is None:
            log.warning("run.abandoned", **fields)
            self._on_settled(attempt, None)
            return
        event = f"run.{outcome.state}"
        if outcome.error is None:
            log.info(event, **fields)
        elif outcome.state is RunState.RETRYING:
            log.warning(event, error=outcome.error, **fields)
        else:
            log.error(event, error=outcome.error, **fields)
        finished = Finished(
            attempt.run,
            attempt.run.handler,
            attempt.source,
            attempt.task_id,
            attempt.update_id,
            attempt.number,
            outcome.state,
            work.error,
            work.seconds,
            outcome.due_at,
        )
        self._on_settled(attempt, finished)
