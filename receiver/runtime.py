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
from receiver.intake import Intake
from receiver.ledger import tokens
from receiver.ledger.ledger import Ledger, open_ledger
from receiver.ledger.runs import Attempt
from receiver.protocol.digest import digest
from receiver.protocol.model import Content
from receiver.settings import DEFAULT_SOURCE, Settings, source_tokens

if TYPE_CHECKING:
    import httpx

    from receiver.agents.agents import Agents

T = TypeVar("T")
Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


class Runtime:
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

        return Agents(self)

    async def push_config(
        self, source: str = DEFAULT_SOURCE, one_task: bool = False, ref: str | None = None
    ) -> dict[str, str]:
        expected_only = self.settings.source(source).expected_only
        url = self.settings.push_url(source)
        if not isinstance(ref, str | None):
            raise SetupError(f"ref must be text, not {type(ref).__name__}")
        if one_task:
            token = await tokens.issue(self.ledger, source, ref=ref)
            return {"id": digest("push config", token), "url": url, "token": token}
        if ref is not None:
            raise SetupError("a ref belongs to one task, so it needs a one-task token")
        if expected_only:
            raise SetupError(f"the source {source} has expected_only: ask for a one-task token")
        config = {"id": digest("push config", url), "url": url}
        shared = source_tokens(self.settings, source)
        return config | {"token": shared[0]} if shared else config

    async def at_home(self, work: Coroutine[Any, Any, T]) -> T:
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
        return await self.at_home(reply) is not None

    async def close(self) -> None:
        if "agents" in vars(self):
            await self.agents.aclose()


@asynccontextmanager
async def open_runtime(
    settings: Settings,
    handlers: Mapping[str, Handler],
    clock: Clock,
    schema: str | None,
    *,
    create: bool,
) -> AsyncIterator[Runtime]:
    """A runtime that records, and does not yet dispatch."""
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
        runtime = Runtime(settings, ledger, handlers)
        stack.push_async_callback(runtime.close)
        yield runtime


@asynccontextmanager
async def dispatching(
    runtime: Runtime, lifespan: Lifespan, *, background: bool
) -> AsyncIterator[None]:
    settings, ledger = runtime.settings, runtime.ledger
    for handler in runtime.handlers.values():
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
        runtime.dispatcher = Dispatcher(
            ledger, runtime.handlers, settings.concurrency, resources, runtime.reply_for_run
        )
        await stack.enter_async_context(runtime.dispatcher.running(settings.shutdown_grace))
        if background:
            jobs: list[Job] = [partial(prune_forever, ledger, settings)]
            if any(source.agent for source in settings.sources.values()):
                jobs.append(runtime.agents.reconcile_forever)
            await stack.enter_async_context(in_background(ledger.db, jobs))
        yield
