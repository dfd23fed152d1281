"""One process at a time follows a source's tasks. The others stand by to take over."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from receiver.db.database import Roles
from receiver.errors import LedgerUnavailable
from receiver.logs import log

_RETRY = 0.5  # seconds between attempts to take the role, and between checks that it is still held


class FollowingRole:
    """Runs `follow` while anything in this process wants that, and no other process does it."""

    def __init__(self, roles: Roles, source: str, follow: Callable[[], Awaitable[None]]) -> None:
        self._roles = roles
        self._source = source
        self._name = f"follow-{source}"
        self._follow = follow
        self._users = 0
        self._competing: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    def acquire(self) -> None:
        self._users += 1
        if self._competing is None:
            self._competing = asyncio.create_task(
                self._compete(after=self._stopping), name=f"receiver.{self._name}"
            )

    async def release(self) -> None:
        self._users -= 1
        if not self._users:
            await self.stop()

    async def stop(self) -> None:
        if competing := self._competing:
            self._competing = None
            self._stopping = asyncio.create_task(self._give_up(competing, after=self._stopping))
        if self._stopping:
            await asyncio.shield(self._stopping)

    async def _give_up(
        self, competing: asyncio.Task[None], after: asyncio.Task[None] | None
    ) -> None:
        await _cancel(competing)
        if after:
            await after
        with suppress(LedgerUnavailable):
            await self._roles.release(self._name)

    async def _compete(self, after: asyncio.Task[None] | None) -> None:
        if after:
            await asyncio.shield(after)  # or its release would take the role from this task
        following: asyncio.Task[None] | None = None
        try:
            while True:
                try:
                    is_held = await self._roles.hold(self._name)
                except LedgerUnavailable:
                    is_held = False
                if following and (following.done() or not is_held):
                    await _cancel(following)
                    following = None
                elif is_held and following is None:
                    following = asyncio.create_task(self._follow_or_report())
                await asyncio.sleep(_RETRY)
        finally:
            if following:
                await _cancel(following)

    async def _follow_or_report(self) -> None:
        try:
            await self._follow()
        except Exception as error:
            log.error("background.failed", cause=error, source=self._source)
            await asyncio.sleep(10 * _RETRY)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
