"""The sidecar: both listeners around an open ledger, with handlers in workers or in this process.

Senders never retry, so the webhook's port is bound first and closed last.
"""

import asyncio
import gc
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, nullcontext

from receiver import admin, logs
from receiver.admin.context import AdminContext, WorkersStatus
from receiver.app import Receiver
from receiver.dispatch.executor import Executor
from receiver.errors import ReceiverError
from receiver.logs import log
from receiver.server.checks import prepare_credentials
from receiver.server.http.listener import listening
from receiver.server.http.ports import Ports, open_ports
from receiver.server.reloading import Reloader, watching_files
from receiver.server.signals import Signals
from receiver.server.workers.spawning import Spawner, WorkerProcess
from receiver.server.workers.supervisor import Supervisor
from receiver.server.workers.worker_handle import WorkerHandle
from receiver.settings import Settings
from receiver.util import tracing
from receiver.util.background import Jobs
from receiver.util.clock import Clock
from receiver.webhook import app as webhook
from receiver.wiring import Components, dispatching, open_components

# Shows the start banner. It gets the settings from before the ports were bound, and the handlers.
Announce = Callable[[AdminContext, Settings, Iterable[str]], None]


class WorkersNotWanted(Exception):
    """The settings that the app itself names say `workers = 0`."""


class Sidecar:
    """Either of its `serve` methods goes on until SIGTERM or Ctrl-C."""

    def __init__(
        self, signals: Signals, inherited: list[socket.socket], announce: Announce
    ) -> None:
        self._signals = signals
        self._inherited = inherited
        self._announce = announce
        self._reload_requested = asyncio.Event()
        self._stop_requested = asyncio.Event()
        signals.on_hangup(self._reload_requested.set)

    async def serve_with_workers(
        self, spawner: Spawner, first: WorkerProcess, *, watch: bool
    ) -> None:
        """With `watch`, a changed file causes a reload, or another try if the start has failed."""
        request = self._reload_requested
        async with watching_files(spawner.folder, request.set) if watch else nullcontext():
            while True:
                worker = WorkerHandle(first)
                try:
                    return await self._supervise(spawner, worker, watch)
                except ReceiverError as error:
                    if not watch or self._signals.stop_requested:
                        raise
                    log.error("reload.failed", error=str(error))
                finally:
                    worker.kill()
                    await asyncio.wait([worker.ended])
                await request.wait()
                request.clear()
                first = spawner.spawn(read_settings=True)

    async def serve_in_process(self, app: Receiver, configured: Settings) -> None:
        """For `workers = 0`."""
        self._configure_process(configured)
        async with (
            open_ports(configured, self._inherited) as ports,
            app._open(ports.settings) as components,
            AsyncExitStack() as handlers,
        ):
            executor = await handlers.enter_async_context(app._executor(components))
            await self._serve(ports, components, executor, handlers)

    async def _supervise(self, spawner: Spawner, first: WorkerHandle, watch: bool) -> None:
        loaded = await first.loaded()
        configured = loaded.read_settings()
        if configured.workers == 0:
            raise WorkersNotWanted
        # What the app has set up while it was imported, as with `load_dotenv()`, holds here too.
        os.environ.update(loaded.environ)
        os.chdir(loaded.folder)
        self._configure_process(configured)
        async with (
            open_ports(configured, self._inherited) as ports,
            open_components(ports.settings, {}, Clock()) as components,
            AsyncExitStack() as handlers,
        ):
            supervisor = Supervisor(spawner, ports.settings)
            handlers.push_async_callback(supervisor.close)
            workers = await supervisor.start_all(supervisor.adopt(first), ports.settings)
            supervisor.switch(workers, ports.settings)
            await self._serve(ports, components, supervisor, handlers, watch)

    async def _serve(
        self,
        ports: Ports,
        components: Components,
        executor: Executor,
        handlers: AsyncExitStack,
        watch: bool = False,
    ) -> None:
        """Dispatch and listen until a stop. Then close `handlers` while the webhook is open."""
        supervisor = executor if isinstance(executor, Supervisor) else None
        settings = ports.settings
        await prepare_credentials(settings, components.ledger)
        # This stores the handlers in the ledger, so it comes before the first push.
        dispatcher = await handlers.enter_async_context(
            dispatching(components, executor, background=True)
        )
        context = components.admin_context()

        async def apply(settings: Settings) -> None:
            self._configure_process(settings)
            await components.reload(settings)
            if watch:  # a developer is looking at the terminal
                self._announce(context, ports.configured, executor.policies)

        def status() -> WorkersStatus:
            if supervisor:
                return supervisor.status(reloader.last)
            return WorkersStatus(workers=[], last_reload=reloader.last)

        reloader, reloading = Reloader(supervisor, ports, components.ledger, apply), Jobs()
        context.workers = status
        pushes = webhook.create_app(lambda: components.push_route)

        def stop() -> None:
            log.info("server.stopping")
            components.push_route.stopping = True
            dispatcher.stop_claiming()
            self._stop_requested.set()

        self._signals.on_stop = stop  # a cancellation would now cut off accepted connections
        async with (
            listening(pushes, ports.webhook, settings, ports.tls) as public,
            listening(admin.create_app(context), ports.admin, settings) as private,
        ):
            gc.freeze()  # what the start has made stays for good, so collections need not walk it
            self._announce(context, ports.configured, executor.policies)
            reloading.start(reloader.run(self._reload_requested))
            try:
                await self._stop_requested.wait()
                if supervisor:
                    supervisor.stop_replacing()
            finally:
                await reloading.stop()
            try:
                await handlers.aclose()
            finally:
                components.results.close()
                # The admin's port first: a successor binds it as soon as it has the webhook's.
                grace = components.settings.request_grace
                await asyncio.gather(private.drain(grace), public.drain(grace))

    def _configure_process(self, settings: Settings) -> None:
        logs.configure(settings.log_level, direct=settings.workers > 0)
        tracing.configure()
        self._signals.grace = settings.request_grace + settings.shutdown_grace
