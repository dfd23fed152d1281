"""Recording what waits in the spool, before anything newer of the same task."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from receiver.errors import LedgerUnavailable
from receiver.intake.push import Push
from receiver.intake.spool import Spool
from receiver.intake.spool_file import SpoolError
from receiver.ledger.deliveries.entries import Entry
from receiver.ledger.upkeep.health import Health
from receiver.logs import log
from receiver.util.background import cancel_and_wait

T = TypeVar("T")

_POLL_INTERVAL = 0.5
_LONGEST_PAUSE = 8.0  # between tries at pushes that keep failing, as on a damaged page
_SECONDS_BETWEEN_ERROR_LOGS = 60.0


class AwaitingSend(LedgerUnavailable):
    """A push must wait in the spool until a send's answer shows whether its task is ours."""


class Backlog:
    """Moves spooled pushes to the ledger through `record`, one at a time for each task.

    A push is removed from the spool after its commit. After a crash in between, or when two
    processes take the same push, it is recorded twice, and the ledger knows it by its id.
    """

    def __init__(
        self,
        spool: Spool,
        health: Health,
        record: Callable[[Push, Entry | None], Awaitable[object]],
    ) -> None:
        self._spool = spool
        self._health = health
        self._record = record
        self._last_in_line: dict[str, asyncio.Task[Any]] = {}  # by task key
        self._watching: asyncio.Task[None] | None = None
        self._closed = False
        self._next_error_log = 0.0

    def is_clear(self, task_key: str) -> bool:
        """Whether a delivery of this task may go straight to the ledger."""
        return not (self._spool.has_entries() or task_key in self._last_in_line)

    def in_line(self, task_key: str, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Run `work` after the work that was put in line for this task before."""
        previous = self._last_in_line.get(task_key)

        async def run() -> T:
            if previous:
                await asyncio.wait([previous])
            return await work()

        def leave(task: asyncio.Task[T]) -> None:
            if self._last_in_line.get(task_key) is task:
                del self._last_in_line[task_key]

        task = self._last_in_line[task_key] = asyncio.create_task(run(), name="receiver.backlog")
        task.add_done_callback(leave)
        return task

    async def record_task(self, task_key: str, newer: Entry | None = None) -> None:
        """Record all of a task's spooled pushes, or raise `LedgerUnavailable`. Use `in_line`.

        `newer` is a delivery of the task, from a sender that is known, which waits behind them.
        """
        try:
            while self._spool.has_entries() and (pushes := await self._spool.pushes(task_key)):
                await self._record_in_order(pushes, newer)
        except SpoolError as error:
            # Newer updates go on, since a broken spool must not close the webhook as well.
            self._log_error(error)
        except LedgerUnavailable:
            raise
        except Exception as error:
            self._log_error(error)
            raise LedgerUnavailable("an earlier push of this task is still in the spool") from error

    def watch(self) -> None:
        """From now on, record in the background whatever any process leaves in the spool."""
        if self._watching is None and not self._closed:
            path = self._spool.path
            is_read_only = path.exists() and not os.access(path, os.W_OK)
            if is_read_only or not os.access(path.parent, os.W_OK):
                log.warning(
                    "spool.unwritable",
                    path=str(path),
                    reason="pushes will be lost while the ledger is down. Set `spool` to a file "
                    "that can be written, in a folder that exists",
                )
            self._watching = asyncio.create_task(self._watch(), name="receiver.backlog")

    async def close(self) -> None:
        """Finish the work that is in line. What is still spooled waits for the next start."""
        self._closed = True
        if self._watching:
            await cancel_and_wait(self._watching)
        if self._last_in_line:
            await asyncio.wait(self._last_in_line.values())

    async def _record_in_order(self, pushes: list[Push], newer: Entry | None) -> None:
        recorded = []
        try:
            for push in pushes:
                if self._closed:
                    raise LedgerUnavailable("the ledger is closed")
                await self._record(push, newer)
                recorded.append(push.id)
        finally:
            if recorded:
                await self._spool.remove(recorded)

    async def _watch(self) -> None:
        pause = _POLL_INTERVAL
        while True:
            try:
                stuck = self._spool.has_entries() and await self._record_all()
            except Exception as error:
                self._log_error(error)
                stuck = True
            pause = min(2 * pause, _LONGEST_PAUSE) if stuck else _POLL_INTERVAL
            await asyncio.sleep(pause)

    async def _record_all(self) -> bool:
        """Go through the spool once. Returns whether a task failed although the ledger is up."""
        stuck, after = False, 0
        while rows := await self._spool.read(after):
            if await self._health.probe() is not None:
                return False
            after, task_keys = rows[-1].number, dict.fromkeys(row.task_key for row in rows)
            lines = [self.in_line(key, partial(self.record_task, key)) for key in task_keys]
            errors = await asyncio.shield(asyncio.gather(*lines, return_exceptions=True))
            stuck = stuck or any(errors)
        if not self._spool.status().entries:
            log.info("spool.emptied")
        return stuck

    def _log_error(self, error: Exception) -> None:
        if time.monotonic() >= self._next_error_log:
            self._next_error_log = time.monotonic() + _SECONDS_BETWEEN_ERROR_LOGS
            cause = None if isinstance(error, SpoolError) else error
            log.error("spool.failed", error=str(error), cause=cause)
