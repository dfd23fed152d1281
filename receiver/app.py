"""The `Receiver`: handlers, and the way to their ledger."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from receiver.agents.push_config import push_config
from receiver.agents.sent import Sent
from receiver.clock import Clock
from receiver.dispatch.registry import Handler, Router
from receiver.errors import ReceiverError, SetupError
from receiver.protocol.model import Content, Task
from receiver.settings import DEFAULT_SOURCE, Settings, load_settings
from receiver.wiring import Components, Lifespan, dispatching, open_components

T = TypeVar("T")
FROM_LIFESPAN: Any = object()


class Receiver(Router):
    """Handlers on a ledger.

    `ledger` is a SQLite path or a PostgreSQL URL, and `config` the path of a settings file. What
    `lifespan` yields is the handlers' `resources`. `schema` is SQL that is run at every start,
    for the tables of `run.write_on_success`.

    The methods that use the ledger work in any process: outside `running`, each call opens it.
    """

    def __init__(
        self,
        ledger: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        lifespan: Callable[[], AbstractAsyncContextManager[Any] | AsyncIterator[Any]] | None = None,
        schema: str | None = None,
    ) -> None:
        super().__init__()
        self._ledger = None if ledger is None else os.fspath(ledger)
        self._config = None if config is None else os.fspath(config)
        given: Any = lifespan or nullcontext
        try:
            inspect.signature(given).bind()
        except TypeError:
            raise SetupError("Receiver(lifespan=...) takes a function without parameters") from None
        self._lifespan: Lifespan = (
            asynccontextmanager(given) if inspect.isasyncgenfunction(given) else given
        )
        self._schema = schema
        self._is_open = False  # already while `components` is being made
        self._components: Components | None = None

    @cached_property
    def asgi(self) -> Any:
        """The webhook, to mount in another ASGI app. It answers 503 outside `running`."""
        from receiver.webhook.app import create_app

        return create_app(lambda: self._components.push_route if self._components else None)

    @asynccontextmanager
    async def running(self, *, dispatch: bool = True) -> AsyncIterator[Self]:
        """Hold the ledger open. With `dispatch`, also run handlers, prune and reconcile."""
        settings = self.settings()
        if "asgi" in vars(self):  # mounted, so every push would fail. A mere caller needs none.
            settings.require_secrets("sources")
        async with self.open(settings, dispatch=dispatch, background=dispatch):
            yield self

    async def get_task(self, task_id: str, *, source: str = DEFAULT_SOURCE) -> Task | None:
        """The task as the ledger knows it, or None."""

        async def load(components: Components) -> Task | None:
            components.settings.source(source)  # a misspelt one is an error, not an unknown task
            return await components.ledger.tasks.load(source, task_id)

        return await self._use(load)

    async def push_config(
        self, *, source: str = DEFAULT_SOURCE, one_task: bool = False, ref: str | None = None
    ) -> dict[str, str]:
        """The `id`, `url` and `token` to give an agent."""
        return await self._use(
            lambda components: push_config(
                components.settings, components.ledger, source=source, one_task=one_task, ref=ref
            )
        )

    async def send(
        self,
        content: Content,
        /,
        *,
        key: str,
        source: str = DEFAULT_SOURCE,
        ref: str | None = None,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Sent:
        """Start a task at the source's agent, once for each key."""
        return await self._use(
            lambda components: components.agents.send(
                content, key=key, source=source, ref=ref, context_id=context_id, metadata=metadata
            )
        )

    async def reply(
        self, task_id: str, content: Content, /, *, key: str, source: str = DEFAULT_SOURCE
    ) -> Sent | None:
        """Answer a task's question, once for each key. None if it has no current question."""
        return await self._use(
            lambda components: components.agents.reply(task_id, content, key=key, source=source)
        )

    async def cancel(self, task_id: str, *, source: str = DEFAULT_SOURCE) -> None:
        """Ask the agent to cancel a task. It is safe to repeat."""
        await self._use(lambda components: components.agents.cancel(task_id, source=source))

    def settings(self, **flags: object) -> Settings:
        return load_settings(flags=flags, arguments={"ledger": self._ledger}, config=self._config)

    @asynccontextmanager
    async def open(
        self,
        settings: Settings | None = None,
        *,
        dispatch: bool = False,
        background: bool = False,
        create: bool = True,
        clock: Clock | None = None,
        resources: Any = FROM_LIFESPAN,
    ) -> AsyncIterator[Components]:
        if self._is_open:
            raise ReceiverError("this Receiver is already running")
        schema = self._schema if dispatch else None
        lifespan = self._lifespan if resources is FROM_LIFESPAN else partial(nullcontext, resources)
        async with AsyncExitStack() as stack:
            self._is_open = True
            stack.callback(setattr, self, "_is_open", False)
            components = self._components = await stack.enter_async_context(
                open_components(
                    settings or self.settings(),
                    self.handlers,
                    clock or Clock(),
                    schema,
                    create=create,
                )
            )
            stack.callback(setattr, self, "components", None)
            if dispatch:
                await stack.enter_async_context(
                    dispatching(components, lifespan, background=background)
                )
            yield components

    def _add(self, handler: Handler) -> None:
        if self._is_open:
            raise SetupError(f"handler {handler.name}: register it before the Receiver is running")
        super()._add(handler)

    async def _use(self, work: Callable[[Components], Coroutine[Any, Any, T]]) -> T:
        if self._components is not None:
            return await self._components.run_on_ledger_loop(work(self._components))
        async with open_components(
            self.settings(), self.handlers, Clock(), None, create=True
        ) as components:
            return await work(components)
