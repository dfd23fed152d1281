"""Periodic jobs that one process does for the whole ledger."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from receiver.db.database import Roles
from receiver.errors import LedgerUnavailable
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.settings import Settings

Job = Callable[[], Awaitable[object]]


@asynccontextmanager
async def in_background(roles: Roles, role: str, jobs: Sequence[Job]) -> AsyncIterator[None]:
    task = asyncio.create_task(_supervise(roles, role, jobs), name="receiver.background")
    try:
        yield
    finally:
        await _cancel([task])


async def prune_forever(ledger: Ledger, settings: Settings) -> None:
    interval = min(60.0, max(1.0, settings.keep_payloads / 10))
    while True:
        pruned = await ledger.retention.prune_unattended(settings)
        if pruned.payloads or pruned.tasks:
            log.info("ledger.pruned", payloads=pruned.payloads, tasks=pruned.tasks)
        await asyncio.sleep(interval)


async def _supervise(roles: Roles, role: str, jobs: Sequence[Job]) -> None:
    """Run the jobs while this process holds the role."""
    tasks: list[asyncio.Task[None]] = []
    try:
        while True:
            try:
                is_held = await roles.hold(role)
            except LedgerUnavailable:
                is_held = False
            if is_held and not tasks:
                tasks = [asyncio.create_task(_restart_on_error(job)) for job in jobs]
            elif tasks and not is_held:
                await _cancel(tasks)
                tasks = []
            await asyncio.sleep(1)
    finally:
        await _cancel(tasks)
        await roles.release(role)


async def _restart_on_error(job: Job) -> None:
    while True:
        try:
            await job()
        except LedgerUnavailable as error:
            log.warning("background.waiting", error=str(error))
        except Exception as error:
            log.error("background.failed", cause=error)
        await asyncio.sleep(5)


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
