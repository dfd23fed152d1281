"""Work that goes on in the background, and work that one process does for all."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from receiver.errors import LedgerUnavailable
from receiver.logs import log

T = TypeVar("T")

_ROLE_CHECK = 0.5  # seconds between attempts to take a role, and between checks that it is held
_AFTER_ERROR = 5.0


class Roles(Protocol):
    """Jobs that one process does for the whole ledger. A role is freed when its holder dies."""

    async def hold(self, name: str) -> bool:
        """Take the role if it is free. Returns whether this process holds it now."""

    async def release(self, name: str) -> None: ...


class Jobs:
    """Tasks that run side by side. One that fails is logged, and ends no other."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name="receiver.background")
        self.running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def stop(self, grace: float = 0) -> None:
        """Wait up to `grace` seconds for the tasks, and cancel those that are left."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while grace and self.running:
                        await asyncio.wait(self.running)
        finally:
            while self.running:
                await cancel_and_wait(*self.running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            report_failure(error)


async def cancel_and_wait(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks, and go on only once they have ended, since what they use is closed next.

    That also holds if the caller is cancelled meanwhile, as all are when `asyncio.run` ends.
    """
    cancelled = None
    for task in tasks:
        task.cancel()
    while tasks:
        try:
            await asyncio.wait(tasks)
            break
        except asyncio.CancelledError as error:
            cancelled = error
            tasks = tuple(task for task in tasks if not task.done())
    if cancelled:
        raise cancelled


def report_failure(error: BaseException) -> None:
    if type(error) is LedgerUnavailable:
        log.warning("background.waiting", error=str(error))
    else:
        log.error("background.failed", cause=error)


async def sleep_until(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, or for at most so long."""
    with suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await event.wait()


async def with_role(roles: Roles, name: str, work: Callable[[], Awaitable[object]]) -> None:
    """Run `work` whenever no other process holds the role, until this is cancelled."""

    async def keep_working() -> None:
        while True:
            try:
                await work()
            except Exception as error:
                report_failure(error)
            await asyncio.sleep(_AFTER_ERROR)

    working = Jobs()
    try:
        while True:
            is_held = False
            with suppress(LedgerUnavailable):
                is_held = await roles.hold(name)
            if not is_held:
                await working.stop()
            elif not working.running:
                working.start(keep_working())
            await asyncio.sleep(_ROLE_CHECK)
    finally:
        try:
            await working.stop()
        finally:
            with suppress(LedgerUnavailable):
                await roles.release(name)
