"""Keeping a source's last error in the ledger, for `receiver status`, the dashboard and metrics."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from receiver.client import errors
from receiver.errors import AgentError, LedgerUnavailable
from receiver.ledger.tasks.following_agents import AgentRecords

_INTERVAL = 5.0  # calls that keep failing, or keep succeeding, touch the ledger this seldom
# These concern one task or one message, and show that the agent itself is well.
_NOT_THE_SOURCES_FAULT = (
    errors.TASK_NOT_FOUND,
    errors.TASK_NOT_CANCELABLE,
    errors.CONTENT_NOT_SUPPORTED,
)


class Health:
    def __init__(self, source: str, records: AgentRecords) -> None:
        self._source = source
        self._records = records
        self._is_failing: bool | None = None
        self._next_note_at = 0.0

    @asynccontextmanager
    async def watching(self, *, ignore: tuple[int, ...] = ()) -> AsyncIterator[None]:
        """Note whether the call in the block fails. Errors with a code in `ignore` do not count."""
        try:
            yield
        except AgentError as error:
            is_ignored = error.code in (*_NOT_THE_SOURCES_FAULT, *ignore)
            await self.note(None if is_ignored else str(error))
            raise
        await self.note(None)

    async def note(self, error: str | None) -> None:
        is_failing = error is not None
        if is_failing == self._is_failing and time.monotonic() < self._next_note_at:
            return
        self._is_failing, self._next_note_at = is_failing, time.monotonic() + _INTERVAL
        with suppress(LedgerUnavailable):
            if error is None:
                await self._records.note_success(self._source)
            else:
                await self._records.note_failure(self._source, error)
