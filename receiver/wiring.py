"""A `Receiver` that is open: its ledger, intake and dispatcher, wired together."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from receiver.background import Job, in_background, prune_forever
from receiver.clock import Clock
from receiver.dispatch.dispatcher import Dispatcher
from receiver.dispatch.outcomes import describe
from receiver.dispatch.registry import Handler
from receiver.errors import ReceiverError, SetupError, StatementFailed
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger, open_ledger
from receiver.ledger.runs.model import Attempt
from receiver.protocol.model import Content
from receiver.settings import Settings

if TYPE_CHECKING:
    import httpx

    from receiver.admin.context import AdminContext
    from receiver.agents.agents import Agents
    from receiver.webhook.push import PushRoute

T = TypeVar("T")
Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


class Components:
    def __init__(self, settings: Settings, ledger: Ledger, handlers: Mapping[str, Handler]) -> None:
        self.settings = settings
        self.ledger = ledger
        self.clock = ledger.clock
        self.handlers = handlers
        self.intake = Intake(ledger, settings)
        self.dispatcher: Dispatcher | None = None
        self.answer_observers: list[Callable[[int, float], None]] = []
        self.agent_transport: httpx.AsyncBaseTransport | None = None
        self._loop = asyncio.get_running_loop()

    @cached_property
    def agents(self) -> "Agents":
        from receiver.agents.agents import Agents  # httpx is slow to import

        return Agents(self.settings, self.ledger, self.intake, self.agent_transport)

    @cached_property
    def push_route(self) -> "PushRoute":
        from receiver.webhook.push import PushRoute

        return PushRoute(self.settings, self.ledger, self.intake, self.answer_observers)

    def admin_context(self) -> "AdminContext":
        from receiver.admin.context import AdminContext  # Litestar is slow to import

        return AdminContext(
            settings=self.settings,
            ledger=self.ledger,
            intake=self.intake,
            handlers=self.handlers,
            dispatcher=self.dispatcher,
            answer_observers=self.answer_observers,
        )

    async def run_on_ledger_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on the ledger's own loop, also from a plain handler's `asyncio.run`."""
        if asyncio.get_running_loop() is self._loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def reply_for_run(self, attempt: Attempt, content: Content, key: str) -> bool:
        if attempt.task_id is None:
            raise ReceiverError("run.reply needs a task, and this message has none")
        reply = self.agents.reply(
            attempt.task_id, content, key=key, source=attempt.source, question=attempt.run.seq
        )
        return await self.run_on_ledger_loop(reply) is not None

    async def close(self) -> None:
        if "agents" in vars(self):
            await self.agents.aclose()


@asynccontextmanager
async def open_components(
    settings: Settings,
    handlers: Mapping[str, Handler],
    clock: Clock,
    schema: str | None,
    *,
    create: bool,
) -> AsyncIterator[Components]:
    """A components that records, and does not yet dispatch."""
    async with AsyncExitStack() as stack:
        handlers = dict(handlers)
        if settings.forward:
            from receiver.dispatch.forward import forward_handlers

            for forward in forward_handlers(settings, stack):
                if handlers.setdefault(forward.name, forward) is not forward:
                    raise SetupError(f"a handler and a forward are both named {forward.name}")
        subscriptions = [handler.subscription for handler in handlers.values()]
        ledger = await stack.enter_async_context(
            open_ledger(settings.ledger, clock, subscriptions, create=create)
        )
        if schema:
            try:
                await ledger.db.apply_schema(schema)
            except StatementFailed as error:
                raise SetupError(f"Receiver(schema=...) failed: {error}") from None
        components = Components(settings, ledger, handlers)
        stack.push_async_callback(components.close)
        yield components


@asynccontextmanager
async def dispatching(
    components: Components, lifespan: Lifespan, *, background: bool
) -> AsyncIterator[None]:
    settings, ledger = components.settings, components.ledger
    for handler in components.handlers.values():
        source = handler.subscription.source
        if source is not None and source not in settings.sources:
            raise SetupError(f"handler {handler.name}: the settings have no source {source!r}")
    async with AsyncExitStack() as stack:
        try:
            resources = await stack.enter_async_context(lifespan())
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            where = f"{frames[-1].filename}, line {frames[-1].lineno}"
            raise SetupError(
                f"Receiver(lifespan=...) failed: {describe(error)} ({where})"
            ) from error
        components.dispatcher = Dispatcher(
            ledger, components.handlers, settings.concurrency, resources, components.reply_for_run
        )
        await stack.enter_async_context(components.dispatcher.running(settings.shutdown_grace))
        if background:
            jobs: list[Job] = [partial(prune_forever, ledger, settings)]
            if any(source.agent for source in settings.sources.values()):
                jobs.append(components.agents.reconcile_forever)
            await stack.enter_async_context(in_background(ledger.roles, "maintenance", jobs))
        yield
