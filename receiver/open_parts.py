"""Which open ledger serves a call: on any event loop or thread, in a harness, and after a fork."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from receiver.dispatch.registry import Handler
from receiver.errors import ReceiverError
from receiver.ledger.sends.model import NewSend
from receiver.settings import Settings
from receiver.sync import LoopThread
from receiver.util.clock import Clock
from receiver.wiring import Components, open_components

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop


@dataclass(frozen=True, eq=False)
class Sandbox:
    """What an app has in place of its settings, clock and agents while a harness is open."""

    settings: Settings
    clock: Clock
    agent_transport: "httpx.AsyncBaseTransport"
    wait_for_handlers: Callable[[Future[Any]], None]  # blocks until that call has ended
    enqueue_on_commit: Callable[[Any, NewSend], None]  # of that connection's transaction


class _SharedParts:
    """Parts that are opened for their first user and closed after their last.

    A task of its own opens and closes them, so that a user's cancellation cannot interrupt either.
    With `keep`, their maker counts as a user until it calls `release`.
    """

    def __init__(self, opening: AbstractAsyncContextManager[Components], *, keep: bool) -> None:
        loop = asyncio.get_running_loop()
        self._value: asyncio.Future[Components] = loop.create_future()
        self._unused = asyncio.Event()
        self._users = int(keep)
        self._holder = loop.create_task(self._hold(opening), name="receiver.shared")

    @property
    def is_closing(self) -> bool:
        return self._unused.is_set() or self._holder.done()

    @property
    def value(self) -> Components | None:
        """None until they are open, and once they are closed."""
        return self._value.result() if self._value.done() and not self._holder.done() else None

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Components]:
        self._users += 1
        try:
            either: list[asyncio.Future[Any]] = [self._value, self._holder]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not self._value.done():
                self._holder.result()  # raises what opening has raised
            yield self._value.result()
        finally:
            if self._leave():
                await asyncio.wait([self._holder])

    async def release(self) -> None:
        """Stop keeping them, and wait until the other users have left and they are closed."""
        self._leave()
        await asyncio.wait([self._holder])

    def _leave(self) -> bool:
        self._users -= 1
        if not self._users:
            self._unused.set()
        return not self._users

    async def _hold(self, opening: AbstractAsyncContextManager[Components]) -> None:
        async with opening as value:
            self._value.set_result(value)
            await self._unused.wait()


class OpenParts:
    """The parts that one process has open for one app.

    While the app is running, all calls use its parts. Otherwise the calls on one loop share parts
    that close after the last of them. Only the loop of `app.sync` keeps its parts open.
    """

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        load_settings: Callable[[], Settings],
        parent: "OpenParts | None" = None,
    ) -> None:
        """`parent` is that of the process from which this one was forked."""
        self.sandbox: Sandbox | None = parent.sandbox if parent else None
        self.is_running = False  # also while `running` is being made
        self.running: Components | None = None
        self.thread = LoopThread(self._close_kept)
        self._handlers = handlers
        self._load_settings = load_settings
        self._parents_settings: Settings | None = parent._settings_in_use() if parent else None
        self._shared: dict[tuple[Loop, Sandbox | None, bool], _SharedParts] = {}

    @asynccontextmanager
    async def run(
        self, settings: Settings, clock: Clock, *, create: bool
    ) -> AsyncIterator[Components]:
        """Open the parts that all calls use until this is left."""
        self.require_not_running()
        self.is_running = True
        try:
            async with self._open(self.sandbox, create, settings, clock) as self.running:
                try:
                    yield self.running
                finally:
                    self.running = None
        finally:
            self.is_running = False

    def require_not_running(self) -> None:
        if self.is_running:
            raise ReceiverError("this Receiver is already running")

    def for_call(self, *, create: bool) -> AbstractAsyncContextManager[Components]:
        loop, running, sandbox = asyncio.get_running_loop(), self.running, self.sandbox
        # A test client runs its host on a second loop, and blocks the harness's loop meanwhile.
        if running and (running.loop is loop or not sandbox):
            return nullcontext(running)
        for key, shared in self._shared.copy().items():
            if shared.is_closing:
                self._shared.pop(key, None)
            elif key[:2] == (loop, sandbox) and (shared.value or key[2] == create):
                return shared.use()
        shared = self._shared[loop, sandbox, create] = _SharedParts(
            self._open(sandbox, create), keep=self.thread.is_current
        )
        return shared.use()

    def for_request(self) -> Components | None:
        """The parts that answer a request on this event loop."""
        loop = asyncio.get_running_loop()
        guest = self._shared.get((loop, self.sandbox, True)) if self.sandbox else None
        return (guest and guest.value) or self.running

    def submit(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a call of `app.sync`."""
        if (running := self.running) and not self.sandbox:
            return asyncio.run_coroutine_threadsafe(call, running.loop)
        return self.thread.submit(call)

    async def _close_kept(self) -> None:
        for (loop, *_), shared in self._shared.copy().items():
            if loop is asyncio.get_running_loop():
                await shared.release()

    def _settings_in_use(self) -> Settings | None:
        opened = [self.running, *(shared.value for shared in self._shared.values())]
        return next((parts.settings for parts in opened if parts), self._parents_settings)

    @asynccontextmanager
    async def _open(
        self,
        sandbox: Sandbox | None,
        create: bool,
        settings: Settings | None = None,
        clock: Clock | None = None,
    ) -> AsyncIterator[Components]:
        if sandbox:
            settings, clock = sandbox.settings, sandbox.clock
        settings = settings or self._parents_settings or self._load_settings()
        async with open_components(
            settings, self._handlers, clock or Clock(), create=create
        ) as components:
            if sandbox:
                components.agent_transport = sandbox.agent_transport
                components.results.follows = False
            yield components
