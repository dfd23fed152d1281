"""Pushes between their arrival and their answer. Each ends in the ledger or in the spool."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct

from receiver.errors import CommitUnknown, LedgerUnavailable
from receiver.intake.backlog import Backlog
from receiver.intake.push import Push
from receiver.intake.spool import Spool, settle
from receiver.intake.spool_file import SpoolFull
from receiver.ledger.deliveries.entries import Entry, Receipt
from receiver.logs import log

# Senders give up after 5 s. A push that is not committed by this time is spooled and answered.
COMMIT_TIMEOUT = 3.5
_STALL = 0.5  # a timer that is this late shows a blocked event loop


class NotSpooled(LedgerUnavailable):
    """Neither the ledger nor the spool has taken a push. `why` may be told to its sender."""

    def __init__(self, cause: str, why: str, *, may_be_recorded: bool) -> None:
        super().__init__(cause)
        self.why = why
        self.may_be_recorded = may_be_recorded  # the ledger's answer to the commit was lost


class _Pending(Struct):
    """A request that has yet to be answered."""

    push: Push
    entry: Entry
    answer: asyncio.Future[Receipt]
    deadline: float
    commit: asyncio.Future[Receipt] | None = None  # once the ledger has it


class PendingPushes:
    def __init__(
        self, spool: Spool, backlog: Backlog, record: Callable[[Push, Entry], Awaitable[Receipt]]
    ) -> None:
        self._spool = spool
        self._backlog = backlog
        self._record = record
        self._loop = asyncio.get_running_loop()
        self._pending: dict[str, _Pending] = {}  # by id, oldest first
        self._timer: asyncio.TimerHandle | None = None  # one serves them all

    def add(self, push: Push, entry: Entry) -> asyncio.Future[Receipt]:
        """Record a push, or spool it. Cancelling the future stops neither."""
        loop, task_key = self._loop, entry.versions.task
        pending = _Pending(push, entry, loop.create_future(), loop.time() + COMMIT_TIMEOUT)
        self._pending[push.id] = pending
        if self._timer is None:
            self._timer = loop.call_later(COMMIT_TIMEOUT, self._spool_overdue)
        if not push.needs_lookup and self._backlog.is_clear(task_key):
            self._submit(pending)
        else:
            self._backlog.in_line(task_key, partial(self._after_spooled, pending))
        return pending.answer

    async def close(self) -> None:
        """Wait until each push is committed or spooled."""
        while self._pending:
            await asyncio.sleep(0.01)
        if self._timer:
            self._timer.cancel()

    def _submit(self, pending: _Pending) -> None:
        try:
            pending.commit = asyncio.ensure_future(self._record(pending.push, pending.entry))
        except LedgerUnavailable as error:
            self._finish(pending, error)
        else:
            pending.commit.add_done_callback(partial(self._on_commit, pending))

    async def _after_spooled(self, pending: _Pending) -> None:
        push, entry = pending.push, pending.entry
        try:
            if push.id in self._pending:
                trusted = None if push.needs_lookup else entry
                await self._backlog.record_task(entry.versions.task, trusted)
            # If it ran out of time meanwhile, it is in the spool and is recorded from there.
            if push.id in self._pending:
                self._submit(pending)
        except Exception as error:
            self._finish(pending, error)
        if pending.commit:
            await asyncio.wait([pending.commit])

    def _on_commit(self, pending: _Pending, commit: asyncio.Future[Receipt]) -> None:
        if not commit.cancelled():
            self._finish(pending, commit.exception() or commit.result())

    def _finish(self, pending: _Pending, result: Receipt | BaseException) -> None:
        if self._pending.pop(pending.push.id, None) is None:
            return
        if isinstance(result, LedgerUnavailable):
            spooling = self._spool.add(pending.push, pending.entry.versions.task)
            spooling.add_done_callback(partial(self._on_spooled, pending, str(result)))
        else:
            settle(pending.answer, result)

    def _on_spooled(self, pending: _Pending, cause: str, spooling: asyncio.Future[None]) -> None:
        source = pending.push.source
        if (error := spooling.exception()) is None:
            log.warning("delivery.spooled", source=source, reason=cause)
            self._backlog.watch()
            return settle(pending.answer, Receipt("spooled"))
        if not pending.push.is_unchecked:  # strangers must not be able to fill the log
            log.error("delivery.not_spooled", source=source, error=str(error))
        # The sender is not told our paths.
        why = str(error) if isinstance(error, SpoolFull) else "the spool cannot be written"

        def answer(commit: asyncio.Future[Receipt] | None) -> None:
            result = (commit.exception() or commit.result()) if commit else None
            if result is None or isinstance(result, LedgerUnavailable):
                result = NotSpooled(cause, why, may_be_recorded=isinstance(result, CommitUnknown))
            settle(pending.answer, result)

        if pending.commit:  # a late commit may still succeed, and the answer must say so
            pending.commit.add_done_callback(answer)
        else:
            answer(None)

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
            self._finish(pending, LedgerUnavailable(f"no commit within {COMMIT_TIMEOUT:g} s"))
