"""One open ledger for all the calls that a loop makes at once outside `Receiver.running`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedContext(Generic[T]):
    """A context manager that is entered for its first user and left after its last.

    A task of its own enters and leaves it, so that a user's cancellation cannot interrupt either.
    With `keep`, its maker counts as a user until it calls `release`.
    """

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[T]], *, keep: bool) -> None:
        loop = asyncio.get_running_loop()
        self._value: asyncio.Future[T] = loop.create_future()
        self._unused = asyncio.Event()
        self._users = int(keep)
        self._holder = loop.create_task(self._hold(make), name="receiver.shared")

    @property
    def is_closing(self) -> bool:
        return self._unused.is_set() or self._holder.done()

    @property
    def value(self) -> T | None:
        """None until it has been entered, and once it has been left."""
        return self._value.result() if self._value.done() and not self._holder.done() else None

    @asynccontextmanager
    async def use(self) -> AsyncIterator[T]:
        self._users += 1
        try:
            opening: list[asyncio.Future[Any]] = [self._value, self._holder]
            await asyncio.wait(opening, return_when=asyncio.FIRST_COMPLETED)
            if not self._value.done():
                self._holder.result()  # raises what opening has raised
            yield self._value.result()
        finally:
            if self._leave():
                await asyncio.wait([self._holder])

    async def release(self) -> None:
        """Stop keeping it, and wait until its other users have left and it is closed."""
        self._leave()
        await asyncio.wait([self._holder])

    def _leave(self) -> bool:
        self._users -= 1
        if not self._users:
            self._unused.set()
        return not self._users

    async def _hold(self, make: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        async with make() as value:
            self._value.set_result(value)
            await self._unused.wait()
