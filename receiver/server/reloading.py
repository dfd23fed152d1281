"""Switching a running sidecar to new code and settings, on SIGHUP or when a file changes."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from receiver.admin.context import Reload
from receiver.errors import ReceiverError, SetupError
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.server.checks import check_settings, prepare_credentials
from receiver.server.http.ports import Ports
from receiver.server.workers.supervisor import Supervisor
from receiver.server.workers.worker_handle import WorkerHandle
from receiver.settings import Settings
from receiver.util.background import cancel_and_wait

# The listeners, the ledger and the spool are opened once, with these.
_NEED_RESTART = (
    "ledger",
    "spool",
    "host",
    "port",
    "admin_host",
    "admin_port",
    "tls_cert",
    "tls_key",
    "max_header_bytes",
    "header_timeout",
    "idle_timeout",
)
_NO_WORKERS = "with workers = 0, new code and settings need a restart"


class Reloader:
    """The old workers serve until the new ones are ready. If those fail, nothing changes."""

    def __init__(
        self,
        supervisor: Supervisor | None,
        ports: Ports,
        ledger: Ledger,
        apply: Callable[[Settings], Awaitable[None]],
    ) -> None:
        """`apply` gives new settings to the rest of the sidecar."""
        self.last: Reload | None = None
        self._supervisor = supervisor
        self._ports = ports
        self._ledger = ledger
        self._apply = apply

    async def run(self, requested: asyncio.Event) -> None:
        """Reload each time that `requested` is set."""
        while True:
            await requested.wait()
            requested.clear()
            log.info("reload.started")
            try:
                if tls := self._ports.tls:  # first, so that broken handlers cannot prevent it
                    tls.reload()
                if self._supervisor:
                    if not await self._switch(self._supervisor, requested):
                        continue
                    outcome = {"handlers": ", ".join(self._supervisor.policies)}
                elif tls:
                    outcome = {"reason": f"the certificate was read again; {_NO_WORKERS}"}
                else:
                    raise SetupError(_NO_WORKERS)
            except Exception as error:
                unexpected = None if isinstance(error, ReceiverError) else error
                log.error("reload.failed", error=str(error), cause=unexpected)
                self.last = Reload(at=time.time(), error=str(error))
            else:
                log.info("reload.finished", **outcome)
                self.last = Reload(at=time.time())

    async def _switch(self, supervisor: Supervisor, requested: asyncio.Event) -> bool:
        """False if it gave way to a newer request, so that a start that hangs blocks nothing."""
        starting = asyncio.create_task(self._start_workers(supervisor))
        newer = asyncio.create_task(requested.wait())
        try:
            await asyncio.wait([starting, newer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(starting, newer)
        if starting.cancelled():
            return False
        workers, settings = starting.result()
        # No push may come between these two, or one to a new source would miss its new handlers.
        supervisor.switch(workers, settings)
        await self._apply(settings)
        return True

    async def _start_workers(self, supervisor: Supervisor) -> tuple[list[WorkerHandle], Settings]:
        first = supervisor.spawn(read_settings=True)
        try:
            settings = self._keep_fixed((await first.loaded()).read_settings())
            check_settings(settings)
            await prepare_credentials(settings, self._ledger)
            return await supervisor.start_all(first, settings), settings
        except BaseException:
            supervisor.retire(first)
            raise

    def _keep_fixed(self, new: Settings) -> Settings:
        if new.workers == 0:
            raise SetupError("workers = 0 runs handlers inside the sidecar, which needs a restart")
        configured, in_use = self._ports.configured, self._ports.settings
        if changed := [n for n in _NEED_RESTART if getattr(new, n) != getattr(configured, n)]:
            log.warning("reload.needs_restart", settings=", ".join(changed))
        return replace(new, **{name: getattr(in_use, name) for name in _NEED_RESTART})


@asynccontextmanager
async def watching_files(folder: str, on_change: Callable[[], None]) -> AsyncIterator[None]:
    """Call `on_change` whenever a .py or .toml file in `folder` changes."""
    import watchfiles

    async def watch() -> None:
        try:
            async for changes in watchfiles.awatch(
                folder,
                watch_filter=watchfiles.PythonFilter(extra_extensions=[".toml"]),
                stop_event=stop,
                ignore_permission_denied=True,
            ):
                names = sorted({os.path.relpath(path, folder) for _, path in changes})
                log.info("reload.files_changed", files=", ".join(names[:10]))
                on_change()
        except Exception as error:
            log.error("reload.not_watching", error=str(error))

    stop = asyncio.Event()
    watcher = asyncio.create_task(watch(), name="receiver.watcher")
    try:
        yield
    finally:
        stop.set()
        await asyncio.wait([watcher])
