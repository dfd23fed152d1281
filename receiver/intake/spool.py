"""The spool as the event loop uses it. Calls that queue up share one transaction and one sync."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from receiver.intake import spool_file
from receiver.intake.push import Push
from receiver.intake.spool_file import Spooled, SpoolFull, SpoolTransaction, Totals

T = TypeVar("T")
_Operation = Callable[[SpoolTransaction], Any]


class SpoolStatus(Struct, frozen=True):
    """How many pushes wait in the spool, their size in bytes, and `max_spool_bytes`."""

    entries: int
    bytes: int
    limit: int


class Spool:
    """Pushes that wait for the ledger. Calls take effect in order, and may raise `SpoolError`."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path.absolute()
        self.limit = limit
        # The ledger's name and its former names, if another ledger might use this file.
        self.owners: tuple[str, ...] = ()
        self._loop = asyncio.get_running_loop()
        self._queued: list[tuple[_Operation, asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._adding: Counter[str] = Counter()  # by task, until they are on disk
        self._totals = Totals()  # after this process's last transaction
        self._file_has_entries: bool | None = None

    def has_entries(self) -> bool:
        """Whether a push of any process waits here. Cheap enough to ask for each delivery."""
        if self._file_has_entries is None:
            # One look serves this turn of the loop, whose requests had all arrived before it.
            self._file_has_entries = spool_file.has_entries(os.fspath(self.path))
            self._loop.call_soon(self._look_again)
        return self._file_has_entries or bool(self._adding)

    def status(self) -> SpoolStatus:
        totals = self._totals if spool_file.has_entries(os.fspath(self.path)) else Totals()
        return SpoolStatus(entries=totals.entries, bytes=totals.bytes, limit=self.limit)

    def add(self, push: Push, task_key: str) -> asyncio.Future[None]:
        """Queue a push. The future resolves once it is on disk."""

        def added(_: object) -> None:
            self._look_again()
            self._adding -= Counter([task_key])

        self._adding[task_key] += 1
        future = self._queue(lambda spool: spool.add(push, task_key, self.limit))
        future.add_done_callback(added)
        return future

    async def remove(self, ids: list[str]) -> None:
        await self._queue(lambda spool: spool.remove(ids))

    async def pushes(self, task_key: str) -> list[Push]:
        """The task's oldest pushes. If there are none, none is on its way from this process."""
        while True:
            rows = await self._queue(lambda spool: spool.read("spool_of_task", task_key=task_key))
            if rows or task_key not in self._adding:
                return [row.push for row in rows]

    async def read(self, after: int) -> list[Spooled]:
        """The next pushes of any task, after the one with that number."""
        return await self._queue(lambda spool: spool.read("spool_next", after=after))

    async def close(self) -> None:
        """Wait until what is queued is on disk."""
        if self._committing:
            await asyncio.wait([self._committing])

    def _look_again(self) -> None:
        self._file_has_entries = None

    def _queue(self, operation: Callable[[SpoolTransaction], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._queued.append((operation, future))
        if self._committing is None:
            self._committing = self._loop.create_task(self._commit_queued(), name="receiver.spool")
        return future

    async def _commit_queued(self) -> None:
        # A thread of our own, since a host or its handlers may have filled the loop's pool.
        thread = ThreadPoolExecutor(1, "receiver.spool")
        try:
            while self._queued:
                batch, self._queued = self._queued, []
                operations = [operation for operation, _ in batch]
                try:
                    results = await self._loop.run_in_executor(thread, self._commit, operations)
                except Exception as error:
                    results = [error] * len(batch)
                for (_, future), result in zip(batch, results, strict=True):
                    settle(future, result)
        finally:
            self._committing = None
            thread.shutdown(wait=False)

    def _commit(self, operations: list[_Operation]) -> list[object]:
        results = []
        with spool_file.transaction(self.path, self.owners) as spool:
            for operation in operations:
                try:
                    results.append(operation(spool))
                except SpoolFull as full:
                    results.append(full)
        self._totals = spool.totals
        return results


def settle(future: asyncio.Future[T], result: T | BaseException) -> None:
    """Give a future its result or exception, unless whoever waited for it was cancelled."""
    if future.done():
        return
    if isinstance(result, BaseException):
        future.set_exception(result)
    else:
        future.set_result(result)
