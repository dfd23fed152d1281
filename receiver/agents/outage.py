"""Waiting for the ledger to come back."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from receiver.errors import LedgerUnavailable

T = TypeVar("T")

_PAUSE = 0.25


async def retry_during_outage(work: Callable[[], Awaitable[T]], seconds: float = math.inf) -> T:
    """Repeat `work` while it raises `LedgerUnavailable`, for up to `seconds`."""
    give_up_at = time.monotonic() + seconds
    while True:
        try:
            return await work()
        except LedgerUnavailable:
            if time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(_PAUSE)
