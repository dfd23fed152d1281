"""The only place that builds and holds the parts of an open `Receiver`."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from receiver.agents.agents import Agents
from receiver.agents.calls import SendOptions, new_send
from receiver.agents.push_config import PushWatch
from receiver.dispatch.attempts import AttemptObserver
from receiver.dispatch.dispatcher import Dispatcher
from receiver.dispatch.django import with_django_connections
from receiver.dispatch.executor import Executor, describe
from receiver.dispatch.local import LocalExecutor
from receiver.dispatch.registry import Handler
from receiver.errors import ReceiverError, SetupError
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger, open_ledger
from receiver.ledger.runs.model import Attempt
from receiver.ledger.sends.model import NewSend
from receiver.protocol.model import Content
from receiver.results import Results
from receiver.settings import Settings
from receiver.util.background import Jobs, with_role
from receiver.util.clock import Clock

if TYPE_CHECKING:  # these are slow to import, and many processes need none of them
    import httpx

    from receiver.admin.context import AdminContext
    from receiver.webhook.push import PushRoute

T = TypeVar("T")
Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


class Components:
    """The parts of one open `Receiver`, on one event loop."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        handlers: Mapping[str, Handler],
        stack: AsyncExitStack,
    ) -> None:
        self.settings = settings
        self.ledger = ledger
        self.clock = ledger.clock
        self.handlers = handlers
        self.intake = Intake(ledger, settings)
        self.push_watch = PushWatch(ledger, settings)
        self.intake.observers.append(self.push_watch.on_push)
        self.results = Results(settings, ledger, lambda: self.agents)
        self.dispatcher: Dispatcher | None = None
        self.answer_observers: list[Callable[[int, float], None]] = []
        self.attempt_observers: list[AttemptObserver] = []
        self.agent_transport: httpx.AsyncBaseTransport | None = None  # None: the network
        self.loop = asyncio.get_running_loop()
        self._stack = stack
        self._background: AsyncExitStack | None = None

    @cached_property
    def agents(self) -> Agents:
        agents = Agents(self.settings, self.ledger, self.intake, self.agent_transport)
        self._stack.push_async_callback(agents.aclose)
        return agents

    @cached_property
    def push_route(self) -> "PushRoute":
        from receiver.webhook.push import PushRoute

        return PushRoute(self.settings, self.ledger, self.intake, self.answer_observers)

    def admin_context(self) -> "AdminContext":
        return self._admin_context

    @cached_property
    def _admin_context(self) -> "AdminContext":
        from receiver.admin.context import AdminContext

        return AdminContext(
            settings=self.settings,
            ledger=self.ledger,
            intake=self.intake,
            answer_observers=self.answer_observers,
            attempt_observers=self.attempt_observers,
            dispatching=lambda: bool(self.dispatcher and self.dispatcher.leading),
            results=self.results,
            agents=lambda: self.agents,
        )

    async def reload(self, settings: Settings) -> None:
        """Use new settings from now on. Those of the listeners and the ledger stay as they are."""
        built = vars(self)  # the cached properties that have been used
        if "push_route" in built:
            self.push_route.reconfigure(settings)  # first, since it can refuse them
        if "_admin_context" in built:
            self._admin_context.settings = settings
        self.settings = self.results.settings = self.push_watch.settings = settings
        self.intake.reconfigure(settings)
        old = built.pop("agents", None)  # it finishes its calls, and closes with the ledger
        if self._background is not None:
            await old.stop_scheduling()
            await self._background.aclose()
            await self._start_background(self._background)

    @asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        """Prune, and run the sources' schedulers, each while no other process does."""
        async with AsyncExitStack() as stack:
            self._background, self.results.follows = stack, False
            try:
                await self._start_background(stack)
                yield
            finally:
                self._background = None

    async def _start_background(self, stack: AsyncExitStack) -> None:
        pruning, prune = Jobs(), partial(self.ledger.retention.prune_forever, self.settings)
        pruning.start(with_role(self.ledger.roles, "maintenance", prune))
        stack.push_async_callback(pruning.stop)
        await stack.enter_async_context(self.agents.following())

    async def run_on_ledger_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on the ledger's own loop, also from a plain handler's `asyncio.run`."""
        if asyncio.get_running_loop() is self.loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def new_send(self, content: Content, key: str, options: SendOptions) -> NewSend:
        return new_send(self.settings, self.clock.now(), content, key, **options)

    async def reply_for_run(self, attempt: Attempt, content: Content, key: str) -> bool:
        if attempt.task_id is None:
            raise ReceiverError("run.reply needs a task, and this message has none")

        async def reply(task_id: str) -> bool:
            sent = await self.agents.reply(
                task_id, content, key=key, source=attempt.source, question=attempt.run.seq
            )
            return sent is not None

        return await self.run_on_ledger_loop(reply(attempt.task_id))


@asynccontextmanager
async def open_components(
    settings: Settings, handlers: Mapping[str, Handler], clock: Clock, *, create: bool = True
) -> AsyncIterator[Components]:
    """Parts that record updates and call agents. They run no handler yet."""
    async with AsyncExitStack() as stack:
        handlers = dict(handlers)
        if settings.forward:
            from receiver.dispatch.forward import forward_handlers

            for forward in forward_handlers(settings, stack):
                if handlers.setdefault(forward.name, forward) is not forward:
                    raise SetupError(f"a handler and a forward are both named {forward.name}")
        policies = [handler.policy for handler in handlers.values()]
        ledger = await stack.enter_async_context(
            open_ledger(settings.ledger, clock, policies, create=create)
        )
        components = Components(settings, ledger, handlers, stack)
        stack.push_async_callback(components.push_watch.jobs.stop)
        stack.push_async_callback(components.intake.close)
        await components.intake.open(may_write=create)
        try:
            yield components
        finally:
            components.results.close()


@asynccontextmanager
async def local_executor(
    app: str,
    components: Components,
    lifespan: Lifespan,
    schema: str | None,
    adapt: Callable[[Handler], Handler] = with_django_connections,
) -> AsyncIterator[LocalExecutor]:
    """Get this process ready to run the handlers: apply the schema, and enter the lifespan."""
    settings, ledger = components.settings, components.ledger
    for handler in components.handlers.values():
        source = handler.policy.source
        if source is not None and source not in settings.sources:
            raise SetupError(f"handler {handler.name}: the settings have no source {source!r}")
    if schema:
        await ledger.apply_schema(schema)
    async with AsyncExitStack() as stack:
        try:
            resources = await stack.enter_async_context(lifespan())
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            where = f"{frames[-1].filename}, line {frames[-1].lineno}"
            raise SetupError(
                f"Receiver(lifespan=...) failed: {describe(error)} ({where})"
            ) from error
        yield LocalExecutor(
            app,
            {name: adapt(each) for name, each in components.handlers.items()},
            ledger.tasks,
            resources,
            components,
            concurrency=settings.concurrency,
        )


@asynccontextmanager
async def dispatching(
    components: Components, executor: Executor, *, background: bool
) -> AsyncIterator[Dispatcher]:
    """Give attempts to `executor`. With `background`, also do the ledger's periodic work."""
    dispatcher = Dispatcher(components.ledger, executor, components.attempt_observers)
    components.dispatcher = dispatcher
    async with AsyncExitStack() as stack:
        if background:  # entered first, since a handler may wait for a task until it ends
            await stack.enter_async_context(components.background())
        await stack.enter_async_context(dispatcher.running(components.settings.shutdown_grace))
        if background:  # only now, so that spooled updates get runs for every handler
            components.intake.watch_spool()
        yield dispatcher
