"""Group commit: one task commits whatever has queued, so that many items share one sync."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from receiver.errors import LedgerDamaged, LedgerUnavailable

Request = TypeVar("Request")
Answer = TypeVar("Answer")

_MAX_ITEMS = 256
_MAX_BYTES = 16 * 2**20
# Items that are not urgent wait this long, so that they share an fsync with the next delivery.
_DELAY = 0.002


class _Queued(Struct):
    item: object
    future: asyncio.Future[Any]
    size: int = 0


class Writer(Generic[Request, Answer]):
    """`commit` writes items and an optional attached request in one transaction.

    It returns the items' results and the request's answer. Of the items that have users' SQL,
    it may write only the first few. The others then go back into the queue.
    """

    def __init__(
        self,
        commit: Callable[
            [Sequence[Any], Request | None], Awaitable[tuple[Sequence[object], Answer | None]]
        ],
    ) -> None:
        self.last_error: str | None = None  # why the last batch found the ledger unavailable
        self._commit = commit
        self._ordinary: deque[_Queued] = deque()
        self._singles: deque[_Queued] = deque()  # from a batch that has failed
        self._user_sql: deque[_Queued] = deque()
        self._user_sql_singles: deque[_Queued] = deque()
        self._attached: tuple[Request, asyncio.Future[Answer | None]] | None = None
        self._attached_is_urgent = False
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._work(), name="receiver.writer")

    def submit(self, item: object, *, size: int = 0, urgent: bool = True) -> asyncio.Future[Any]:
        """Queue an item. Items are written in the order of these calls."""
        future = self._new_future()
        self._ordinary.append(_Queued(item, future, size))
        if urgent:
            self._wake.set()
        elif self._timer is None:
            self._timer = self._loop.call_later(_DELAY, self._wake.set)
        return future

    def submit_user_sql(self, item: object) -> asyncio.Future[Any]:
        """Queue an item that runs a user's SQL. It shares no transaction with ordinary items."""
        future = self._new_future()
        self._user_sql.append(_Queued(item, future))
        self._wake.set()
        return future

    def attach(self, request: Request, *, now: bool) -> asyncio.Future[Answer | None]:
        """Add a request to the next commit. With `now`, commit even if nothing is queued."""
        future = self._new_future()
        self._attached, self._attached_is_urgent = (request, future), now
        if now:
            self._wake.set()
        return future

    def detach(self) -> None:
        """Answer the attached request with None, unless a commit has taken it."""
        if self._attached:
            (_, future), self._attached = self._attached, None
            _resolve(future, None)

    async def close(self) -> None:
        """Commit what is queued, and accept no more."""
        self._closing = True
        self.detach()
        self._wake.set()
        await self._task

    def _new_future(self) -> asyncio.Future[Any]:
        if self._closing:
            raise LedgerUnavailable("the ledger is closed")
        return self._loop.create_future()

    async def _work(self) -> None:
        while not self._closing or self._ordinary or self._user_sql or self._user_sql_singles:
            await self._wake.wait()
            self._wake.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None

            if self._ordinary or (self._attached and self._attached_is_urgent):
                # Redone at once and in order, since the order of deliveries decides what is new.
                self._singles += await self._write_shared(_take(self._ordinary))
                while self._singles:
                    await self._write_alone(self._singles.popleft())
            if self._user_sql:
                self._user_sql_singles += await self._write_shared(
                    _take(self._user_sql), has_user_sql=True
                )
            if self._user_sql_singles:  # one in each round, so that deliveries are not kept waiting
                await self._write_alone(self._user_sql_singles.popleft(), has_user_sql=True)

            has_urgent = self._ordinary and not self._timer
            if self._closing or has_urgent or self._user_sql or self._user_sql_singles:
                self._wake.set()

    async def _write_shared(
        self, batch: list[_Queued], *, has_user_sql: bool = False
    ) -> list[_Queued]:
        """Commit a batch with the attached request. Returns the items to redo one by one."""
        (request, answered), self._attached = self._attached or (None, None), None
        try:
            results, answer = await self._commit([each.item for each in batch], request)
        except Exception as error:
            is_outage = _is_outage(error)
            if answered:
                _resolve(answered, error if is_outage or not batch else None)
            is_alone = len(batch) == 1 and request is None
            if not (is_alone or (is_outage and not has_user_sql)):
                return batch  # any one of them, or the request, may be the cause
            self._fail(batch, error, has_user_sql=has_user_sql)
            return []
        if answered:
            _resolve(answered, answer)
            await asyncio.sleep(0)  # its maker can now attach the next one, in time for our commit
        self._user_sql.extendleft(reversed(batch[len(results) :]))
        self._settle(batch, results)
        return []

    async def _write_alone(self, queued: _Queued, *, has_user_sql: bool = False) -> None:
        try:
            results, _ = await self._commit([queued.item], None)
        except Exception as error:
            self._fail([queued], error, has_user_sql=has_user_sql)
        else:
            self._settle([queued], results)

    def _settle(self, batch: list[_Queued], results: Sequence[object]) -> None:
        if batch:
            self.last_error = None
        for queued, result in zip(batch, results, strict=False):
            _resolve(queued.future, result)

    def _fail(self, batch: list[_Queued], error: Exception, *, has_user_sql: bool) -> None:
        if isinstance(error, LedgerUnavailable):
            self.last_error = str(error)
        if _is_outage(error) and not has_user_sql:
            # The items behind fail too. Otherwise a chunk could be recorded while the chunk
            # before it is in the spool.
            batch = [*batch, *self._singles, *self._ordinary]
            self._singles.clear()
            self._ordinary.clear()
        for queued in batch:
            _resolve(queued.future, error)


def _is_outage(error: Exception) -> bool:
    """Whether other work would have failed as well."""
    return isinstance(error, LedgerUnavailable) and not isinstance(error, LedgerDamaged)


def _resolve(future: asyncio.Future[Any], result: object) -> None:
    if future.done():  # its caller was cancelled
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


def _take(queue: deque[_Queued]) -> list[_Queued]:
    batch: list[_Queued] = []
    size = 0
    while queue and len(batch) < _MAX_ITEMS and size < _MAX_BYTES:
        batch.append(queue.popleft())
        size += batch[-1].size
    return batch
