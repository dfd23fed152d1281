"""One call for all who want the same thing at the same time."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from receiver.util.background import cancel_and_wait

T = TypeVar("T")


class SharedCalls(Generic[T]):
    """Callers with one key share a result or an error. Cancelling one leaves the call running."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}

    async def run(self, key: Hashable, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._running:
            self._running[key] = asyncio.create_task(call(), name="receiver.shared_call")
            self._running[key].add_done_callback(partial(self._forget, key))
        return await asyncio.shield(self._running[key])

    def _forget(self, key: Hashable, task: asyncio.Task[T]) -> None:
        del self._running[key]
        if not task.cancelled():
            task.exception()  # or asyncio logs it when every caller has left

    async def aclose(self) -> None:
        await cancel_and_wait(*self._running.values())
