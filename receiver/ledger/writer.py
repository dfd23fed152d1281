"""Group commit: one task commits whatever has queued, so that many items share one sync."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from receiver.errors import CommitUnknown, LedgerDamaged, LedgerUnavailable

_MAX_ITEMS = 256
_MAX_BYTES = 16 * 2**20
# Items that are not urgent wait until the writer has been idle for this long, so that they share
# an fsync with the next delivery.
_DELAY = 0.002

# Writes items in one transaction, and returns their results. The flag says that this is the second
# try of one item. Of the items that have users' SQL, it may write only the first few.
Commit = Callable[[Sequence[Any], bool], Awaitable[Sequence[object]]]


class _Queued(Struct):
    item: object
    future: asyncio.Future[Any]
    size: int = 0

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class Writer:
    """When a batch fails, any of its items may be the cause, so each is tried again alone.

    Its task lives only while there is work. A lasting one would be cancelled when `asyncio.run`
    ends, before the other tasks have made the commits of their clean-up.
    """

    def __init__(self, commit: Commit) -> None:
        self.last_error: str | None = None  # why the last batch found the ledger unavailable
        self._commit = commit
        self._ordinary: deque[_Queued] = deque()
        self._user_sql: deque[_Queued] = deque()
        self._user_sql_alone: deque[_Queued] = deque()
        self._is_due = False  # ordinary items are written without a delay
        self._timer: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # not that of whoever submits an item
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: object, *, size: int = 0, urgent: bool = True) -> asyncio.Future[Any]:
        """Queue an item. Items are written in the order of these calls.

        None only asks for a commit. That may write nothing, so it leaves `last_error` as it is.
        """
        future = self._new_future()
        self._ordinary.append(_Queued(item, future, size))
        if urgent:
            self._wake()
        elif self._timer is None and (self._task is None or self._task.done()):
            self._timer = self._loop.call_later(_DELAY, self._wake)
        return future

    def submit_user_sql(self, item: object) -> asyncio.Future[Any]:
        """Queue an item that runs a user's SQL. It shares no transaction with ordinary items."""
        future = self._new_future()
        self._user_sql.append(_Queued(item, future))
        self._wake()
        return future

    async def close(self) -> None:
        """Commit what is queued, and accept no more."""
        self._closing = True
        await asyncio.shield(self._wake())

    def _new_future(self) -> asyncio.Future[Any]:
        if self._closing:
            raise LedgerUnavailable("the ledger is closed")
        return self._loop.create_future()

    def _wake(self) -> asyncio.Task[None]:
        self._is_due = True
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._task is None or self._task.done():
            self._task = self._loop.create_task(
                self._work(), name="receiver.writer", context=self._context
            )
        return self._task

    async def _work(self) -> None:
        while self._is_due or self._user_sql or self._user_sql_alone:
            self._is_due = False
            if self._ordinary:
                await self._write_ordinary()
            if self._user_sql or self._user_sql_alone:
                await self._write_user_sql()
        if self._ordinary:
            self._timer = self._loop.call_later(_DELAY, self._wake)

    async def _write_ordinary(self) -> None:
        batch = _take(self._ordinary)
        self._is_due = bool(self._ordinary)  # too many for one batch
        error = await self._write(batch)
        # Alone at once and in order, since the order of deliveries decides what is new.
        while batch and not _is_outage(error):
            error = await self._write_alone(batch.popleft())
        if error and _is_outage(error):
            # The items behind fail too. Otherwise a chunk could be recorded while the chunk
            # before it is in the spool.
            for queued in (*batch, *self._ordinary):
                queued.fail(error)
            self._ordinary.clear()

    async def _write_user_sql(self) -> None:
        if batch := _take(self._user_sql):
            if await self._write(batch):
                self._user_sql_alone += batch
            else:
                self._user_sql.extendleft(reversed(batch))
        if self._user_sql_alone:  # one in each round, so that deliveries are not kept waiting
            await self._write_alone(self._user_sql_alone.popleft())

    async def _write_alone(self, queued: _Queued) -> Exception | None:
        if error := await self._write(deque([queued]), again=True):
            queued.fail(error)
        return error

    async def _write(self, batch: deque[_Queued], *, again: bool = False) -> Exception | None:
        """Take the items that were committed out of the batch, and give them their results."""
        try:
            results = await self._commit([each.item for each in batch], again)
        except asyncio.CancelledError:
            # Treated as an outage, so that no item is left waiting when this task ends.
            return CommitUnknown("the event loop was stopped during the commit")
        except Exception as error:
            if isinstance(error, LedgerUnavailable) and any(each.item for each in batch):
                self.last_error = str(error)
            return error
        for result in results:
            queued = batch.popleft()
            if queued.item is not None:
                self.last_error = None
            if not queued.future.done():  # else its caller was cancelled
                queued.future.set_result(result)
        return None


def _is_outage(error: Exception | None) -> bool:
    """Whether other work would have failed as well."""
    return isinstance(error, LedgerUnavailable) and not isinstance(error, LedgerDamaged)


def _take(queue: deque[_Queued]) -> deque[_Queued]:
    batch: deque[_Queued] = deque()
    size = 0
    while queue and len(batch) < _MAX_ITEMS and size < _MAX_BYTES:
        batch.append(queue.popleft())
        size += batch[-1].size
    return batch
