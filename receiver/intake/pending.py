"""Pushes between their arrival and their answer. Each ends in the ledger or in the spool."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from receiver.errors import LedgerUnavailable
from receiver.intake.backlog import Backlog
from receiver.intake.push import Push
from receiver.intake.spool import Spool, settle
from receiver.intake.spool_file import SpoolFull
from receiver.ledger.deliveries.entries import Receipt
from receiver.logs import log

# Senders give up after 5 s. A push that is not committed by this time is spooled and answered.
COMMIT_TIMEOUT = 3.5
_STALL = 0.5  # a timer that is this late shows a blocked event loop

Submit = Callable[[], asyncio.Future[Receipt]]


class NotCommitted(LedgerUnavailable):
    """The ledger did not take a push. `not_spooled` says why the spool did not either, if so."""

    def __init__(self, cause: str, not_spooled: str | None) -> None:
        super().__init__(cause)
        self.not_spooled = not_spooled


class _Pending(Struct, frozen=True):
    push: Push
    task_key: str
    answer: asyncio.Future[Receipt]
    deadline: float


class PendingPushes:
    def __init__(self, spool: Spool, backlog: Backlog) -> None:
        self._spool = spool
        self._backlog = backlog
        self._loop = asyncio.get_running_loop()
        self._pending: dict[str, _Pending] = {}  # by id, oldest first
        self._timer: asyncio.TimerHandle | None = None  # one serves them all

    def add(self, push: Push, task_key: str, submit: Submit) -> asyncio.Future[Receipt]:
        """Commit a push through `submit`, or spool it. Cancelling the future stops neither."""
        answer: asyncio.Future[Receipt] = self._loop.create_future()
        self._pending[push.id] = _Pending(
            push, task_key, answer, self._loop.time() + COMMIT_TIMEOUT
        )
        if self._timer is None:
            self._timer = self._loop.call_later(COMMIT_TIMEOUT, self._spool_overdue)
        if push.unchecked_tokens or not self._backlog.is_clear(task_key):
            self._backlog.in_line(
                task_key, partial(self._commit_after_spooled, push, task_key, submit)
            )
            return answer
        try:
            submit().add_done_callback(partial(self._on_commit, push.id))
        except LedgerUnavailable as error:
            self._finish(push.id, error)
        return answer

    async def close(self) -> None:
        """Wait until each push is committed or spooled."""
        while self._pending:
            await asyncio.sleep(0.01)
        if self._timer:
            self._timer.cancel()

    async def _commit_after_spooled(self, push: Push, task_key: str, submit: Submit) -> None:
        try:
            if push.id in self._pending:
                await self._backlog.record_task(task_key)
            # If it ran out of time meanwhile, it is in the spool and is recorded from there.
            if push.id in self._pending:
                self._finish(push.id, await submit())
        except Exception as error:
            self._finish(push.id, error)

    def _on_commit(self, push_id: str, commit: asyncio.Future[Receipt]) -> None:
        if not commit.cancelled():
            self._finish(push_id, commit.exception() or commit.result())

    def _finish(self, push_id: str, result: Receipt | BaseException) -> None:
        if (pending := self._pending.pop(push_id, None)) is None:
            return
        if isinstance(result, LedgerUnavailable):
            spooling = self._spool.add(pending.push, pending.task_key)
            spooling.add_done_callback(partial(self._on_spooled, pending, str(result)))
        else:
            settle(pending.answer, result)

    def _on_spooled(self, pending: _Pending, cause: str, spooling: asyncio.Future[None]) -> None:
        source, not_spooled = pending.push.source, None
        if error := spooling.exception():
            # The sender is not told our paths.
            not_spooled = (
                str(error) if isinstance(error, SpoolFull) else "the spool cannot be written"
            )
            if not pending.push.needs_token:  # strangers must not be able to fill the log
                log.error("delivery.not_spooled", source=source, error=str(error))
        else:
            log.warning("delivery.spooled", source=source, reason=cause)
            self._backlog.watch()
        settle(pending.answer, NotCommitted(cause, not_spooled))

    def _spool_overdue(self, after_stall: bool = False) -> None:
        self._timer = None
        now = self._loop.time()
        oldest = next(iter(self._pending.values()), None)
        if oldest and now - oldest.deadline > _STALL and not after_stall:
            # The loop was blocked, as by a handler, so the ledger has not had its chance yet.
            self._timer = self._loop.call_later(_STALL, self._spool_overdue, True)
            return
        for pending in list(self._pending.values()):
            if pending.deadline > now:
                self._timer = self._loop.call_later(pending.deadline - now, self._spool_overdue)
                return
            self._finish(
                pending.push.id, LedgerUnavailable(f"no commit within {COMMIT_TIMEOUT:g} s")
            )
