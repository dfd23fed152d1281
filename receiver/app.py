"""The `Receiver`: handlers, and the calls that use their ledger."""

import inspect
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property, wraps
from types import EllipsisType
from typing import Any, Literal, Self, Unpack, cast

from receiver import batches
from receiver.agents import enqueued
from receiver.agents.calls import LabelOptions, SendOptions
from receiver.agents.push_config import push_config
from receiver.agents.sent import Sent
from receiver.batches import BatchOptions
from receiver.dispatch.local import LocalExecutor
from receiver.dispatch.registry import Handler, Router, app_name
from receiver.errors import SetupError
from receiver.ledger.sends.model import NewSend
from receiver.ledger.tasks.notice import Batch
from receiver.ledger.upkeep.erase import Erased
from receiver.open_parts import OpenParts
from receiver.protocol.model import Content, Task, Update
from receiver.results import in_own_task
from receiver.settings import DEFAULT_SOURCE, Settings, load_settings
from receiver.sync import Sync, blocking, blocking_iterator
from receiver.util.awaited import Method, must_be_awaited
from receiver.util.clock import Clock
from receiver.wiring import Components, Lifespan, dispatching, local_executor

_parts_of_call: ContextVar[Components] = ContextVar("parts_of_call")


def _call(*, create: bool) -> Callable[[Method], Method]:
    """Run a method on the event loop of an open ledger, which it finds in `self._parts`.

    With `create`, a ledger that does not exist yet is made.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        async def call(app: "Receiver", /, *args: Any, **kwargs: Any) -> Any:
            async with app._open_parts.for_call(create=create) as parts:
                token = _parts_of_call.set(parts)
                try:
                    return await parts.run_on_ledger_loop(method(app, *args, **kwargs))
                finally:
                    _parts_of_call.reset(token)

        return must_be_awaited(cast(Method, call))

    return decorate


class Receiver(Router):
    """Your handlers, and the calls that send work to agents and read its results.

    `ledger` is a SQLite path or a PostgreSQL URL, and `config` a settings file. `lifespan` makes
    an async context manager, which yields the handlers' `resources`. `schema` is SQL that is run at
    every start. `name` tells apart the apps that share a ledger.

    Outside `running`, each awaited call opens the ledger for itself, so async code that calls often
    should hold `running(dispatch=False)`.
    """

    def __init__(
        self,
        ledger: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        lifespan: Callable[[], AbstractAsyncContextManager[Any] | AsyncIterator[Any]] | None = None,
        schema: str | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._name = app_name(name, sys._getframe(1).f_globals)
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
        self._by_process = {os.getpid(): OpenParts(self.handlers, self._settings)}

    @cached_property
    def sync(self) -> "SyncReceiver":
        """The same calls without `await`, such as `app.sync.send(...)`, for any thread.

        The first one opens the ledger, which then stays open until the program exits or forks.
        """
        return SyncReceiver(self)

    @cached_property
    def asgi(self) -> Any:
        """The webhook, to mount in another ASGI app. It answers 503 outside `running`."""
        from receiver.webhook.app import create_app

        return create_app(
            lambda: parts.push_route if (parts := self._open_parts.for_request()) else None
        )

    @cached_property
    def dashboard(self) -> Any:
        """The dashboard and `/metrics`, to mount in another ASGI app under any prefix.

        It asks for `admin_token`. While that is not set, it shows only how to set it.
        """
        return self._create_dashboard(guarded=True)

    @cached_property
    def unguarded_dashboard(self) -> Any:
        """The same, open to whoever reaches it. Mount it only behind your own sign-in."""
        return self._create_dashboard(guarded=False)

    def _create_dashboard(self, *, guarded: bool) -> Any:
        from receiver.admin import create_dashboard

        return create_dashboard(
            lambda: parts.admin_context() if (parts := self._open_parts.for_request()) else None,
            guarded=guarded,
        )

    @asynccontextmanager
    async def running(self, *, dispatch: bool = True) -> AsyncIterator[Self]:
        """Hold the ledger open, as in a web app's lifespan.

        With `dispatch`, this process also runs the handlers, follows tasks, fires deadlines and
        prunes. Inside a `Harness`, which does that itself, it starts nothing.
        """
        if self._open_parts.sandbox:
            async with self._open_parts.for_call(create=True):
                yield self
            return
        settings = self._settings()
        if "asgi" in vars(self):  # the webhook is mounted, and every push would fail without them
            settings.require_secrets("sources")
        async with self._open(settings, dispatch=dispatch, background=dispatch) as components:
            components.intake.watch_spool()
            if vars(self).keys() & {"dashboard", "unguarded_dashboard"}:
                components.admin_context()  # so that its metrics count from the start
            yield self

    @_call(create=True)
    async def send(self, content: Content, /, *, key: str, **options: Unpack[SendOptions]) -> Sent:
        """Start a task at the source's agent. A repeat with the same `key` sends nothing more.

        `content` is text, a Struct, dataclass or pydantic model, or a list of parts. After
        `AgentError` or `LedgerUnavailable`, it is safe to repeat the call. The options:

        - `source`: whose agent gets it, and `account`: with whose credentials.
        - `ref`, `topic`: what handlers see on the task.
        - `deadline`: seconds until the task is overdue.
        - `context_id`, `metadata`, `extensions`, `reference_task_ids`, `accepted_output_modes`:
          as A2A defines them.
        """
        return await self._parts.agents.send(content, key=key, **options)

    @_call(create=True)
    async def enqueue(
        self, content: Content, /, *, key: str, **options: Unpack[SendOptions]
    ) -> Sent:
        """Like `send`, but it returns once the send is stored. The sidecar calls the agent.

        `app.sync.enqueue` also takes `connection`, Django's or psycopg's, to a PostgreSQL ledger's
        database. The send is then stored in that connection's transaction.
        """
        return await self._parts.agents.enqueue(content, key=key, **options)

    @_call(create=True)
    async def send_batch(
        self, name: str, items: Mapping[str, Content], /, **options: Unpack[BatchOptions]
    ) -> Batch:
        """Enqueue a send for each item, all or none. `items` maps each `ref` to its content.

        It takes `source`, `account`, `topic` and `deadline`. Repeating the call adds nothing, and
        other items under that name raise `KeyConflict`.
        """
        parts = self._parts
        return await batches.send_batch(parts.settings, parts.ledger, name, items, **options)

    @_call(create=False)
    async def get_batch(self, name: str, /) -> Batch | None:
        """A batch's progress, or None if it is unknown."""
        return await batches.get_batch(self._parts.ledger, name)

    @_call(create=True)
    async def reply(
        self,
        task: Sent | str,
        content: Content,
        /,
        *,
        key: str,
        source: str | None = None,
        question: str | None = None,
    ) -> Sent | None:
        """Answer a task's question, once for each `key`.

        `question` is the id of the update that asked. Without it, the reply is for the question
        that is open when the key is first used. If that question is no longer open, nothing is
        sent and the result is None.
        """
        return await self._parts.agents.reply(
            task, content, key=key, source=source, question=question
        )

    @_call(create=True)
    async def cancel(self, task_id: Sent | str, *, source: str | None = None) -> None:
        """Ask the agent to cancel a task, or discard a queued send. It is safe to repeat."""
        await self._parts.agents.cancel(task_id, source=source)

    @_call(create=True)
    async def track(self, task_id: str, **options: Unpack[LabelOptions]) -> Sent:
        """Adopt a task that was started elsewhere. If it has ended, its handlers run at once.

        It takes `source`, `account`, `ref`, `topic` and `deadline`.
        """
        return await self._parts.agents.track(task_id, **options)

    @_call(create=False)
    async def wait(
        self,
        task: Sent | str,
        /,
        *,
        source: str | None = None,
        timeout: float | None = None,
        handled: bool = False,
    ) -> Task:
        """The task, once it has ended or asks a question that has no reply yet.

        With `handled`, also wait until none of its runs is pending, running or retrying. After
        `timeout` seconds this raises `TimeoutError`, and the task goes on. It raises `AgentError`
        if the send has failed, or the task is gone or too large.
        """
        return await self._parts.results.wait(task, source=source, timeout=timeout, handled=handled)

    def updates(
        self, task: Sent | str, /, *, source: str | None = None, after: str | None = None
    ) -> AsyncIterator[Update]:
        """The task's stored updates, then new ones as they come, until the task has ended.

        `after` is the id of an update to resume after.
        """
        return in_own_task(self._updates(task, source, after))

    async def _updates(
        self, task: Sent | str, source: str | None, after: str | None
    ) -> AsyncGenerator[Update, None]:
        async with self._open_parts.for_call(create=False) as parts:
            updates = parts.results.updates(task, source=source, after=after)

            async def next_update() -> Update | None:
                return await anext(updates, None)

            async def close() -> None:
                await updates.aclose()

            try:
                while update := await parts.run_on_ledger_loop(next_update()):
                    yield update
            finally:
                await parts.run_on_ledger_loop(close())

    @_call(create=False)
    async def get_task(self, task_id: Sent | str, *, source: str | None = None) -> Task | None:
        """The task as the ledger knows it, or None. Raises `SetupError` if there is no ledger."""
        return await self._parts.results.get_task(task_id, source=source)

    @_call(create=False)
    async def get_tasks(
        self,
        *,
        ref: str | EllipsisType | None = ...,
        topic: str | EllipsisType | None = ...,
        state: str | Iterable[str] | None = None,
        source: str | None = None,
        batch: str | None = None,
        limit: int | None = None,
        after: Task | str | None = None,
    ) -> list[Task]:
        """The tasks that match every filter given, oldest first. `state` may be several.

        `ref=None` and `topic=None` match tasks that have none. For the next page, `after` is the
        last task or its id. The tasks of a `batch` come in its order.
        """
        return await self._parts.results.get_tasks(
            ref=ref, topic=topic, state=state, source=source, batch=batch, limit=limit, after=after
        )

    @_call(create=True)
    async def push_config(
        self,
        *,
        source: str = DEFAULT_SOURCE,
        one_task: bool = False,
        ref: str | None = None,
        topic: str | None = None,
        deadline: float | None = None,
        protocol: Literal["1.0", "0.3"] | None = None,
    ) -> dict[str, Any]:
        """The `id`, `url` and `token` to give an agent that you call yourself.

        With `one_task`, the token is good for one task only, which gets `ref`, `topic` and
        `deadline`. For an agent that ignores `token`, `protocol` adds that version's
        `authentication`.
        """
        return await push_config(
            self._parts.settings,
            self._parts.ledger,
            source=source,
            one_task=one_task,
            ref=ref,
            topic=topic,
            deadline=deadline,
            protocol=protocol,
        )

    @_call(create=False)
    async def erase(
        self, task_id: str | None = None, *, source: str | None = None, ref: str | None = None
    ) -> Erased:
        """Remove the content, reference and errors of a task, or of all tasks with `ref`.

        Their digests stay, so a redelivery is still a duplicate. Their unfinished runs are
        dropped. Raises `ReceiverError` while a handler or a send is under way for one of them.
        """
        return await self._parts.ledger.eraser.erase(
            task_id, source=source, ref=ref, record_spooled=self._parts.intake.record_spooled
        )

    @_call(create=True)
    async def _check_enqueue(
        self, content: Content, key: str, options: SendOptions
    ) -> tuple[NewSend, str]:
        """The send, and the database in which a caller's connection may store it."""
        settings, ledger = self._parts.settings, self._parts.ledger
        database = "" if self._open_parts.sandbox else await enqueued.database_of(ledger)
        return await enqueued.check_send(settings, ledger, content, key, **options), database

    # The `receiver` command uses the next three.

    def _settings(self, **flags: object) -> Settings:
        return load_settings(flags=flags, arguments={"ledger": self._ledger}, config=self._config)

    @asynccontextmanager
    async def _open(
        self,
        settings: Settings,
        *,
        dispatch: bool = False,
        background: bool = False,
        create: bool = True,
        clock: Clock | None = None,
    ) -> AsyncIterator[Components]:
        """Open the parts that all calls use, from any thread, until this is left."""
        async with AsyncExitStack() as stack:
            components = await stack.enter_async_context(
                self._open_parts.run(settings, clock or Clock(), create=create)
            )
            if dispatch:
                executor = await stack.enter_async_context(self._executor(components))
                await stack.enter_async_context(
                    dispatching(components, executor, background=background)
                )
            yield components

    def _executor(self, components: Components) -> AbstractAsyncContextManager[LocalExecutor]:
        return local_executor(self._name, components, self._lifespan, self._schema)

    def _add(self, handler: Handler) -> None:
        if self._open_parts.is_running:
            raise SetupError(f"handler {handler.name}: register it before the Receiver is running")
        super()._add(handler)

    @property
    def _parts(self) -> Components:
        """The parts that `_call` has opened for the method that is running."""
        return _parts_of_call.get()

    @property
    def _open_parts(self) -> OpenParts:
        """This process's. A forked child keeps its parent's too, so that nothing closes them."""
        if (pid := os.getpid()) not in self._by_process:
            *_, parent = self._by_process.values()
            self._by_process.setdefault(pid, OpenParts(self.handlers, self._settings, parent))
        return self._by_process[pid]


class SyncReceiver(Sync):
    """The type of `app.sync`."""

    send = blocking(Receiver.send)
    send_batch = blocking(Receiver.send_batch)
    get_batch = blocking(Receiver.get_batch)
    reply = blocking(Receiver.reply)
    cancel = blocking(Receiver.cancel)
    track = blocking(Receiver.track)
    wait = blocking(Receiver.wait)
    updates = blocking_iterator(Receiver.updates)
    get_task = blocking(Receiver.get_task)
    get_tasks = blocking(Receiver.get_tasks)
    push_config = blocking(Receiver.push_config)
    erase = blocking(Receiver.erase)

    def __init__(self, app: Receiver) -> None:
        super().__init__(app, "app", lambda call: app._open_parts.submit(call))
        self._app = app

    def enqueue(
        self,
        content: Content,
        /,
        *,
        key: str,
        connection: Any = None,
        **options: Unpack[SendOptions],
    ) -> Sent:
        """`Receiver.enqueue`. With `connection`, the send is part of its transaction."""
        enqueue = self._method("enqueue")
        if connection is None:
            return cast(
                Sent, self._result("enqueue", self._submit(enqueue(content, key=key, **options)))
            )
        checking = self._submit(self._app._check_enqueue(content, key, options))
        new, database = self._result("enqueue", checking)
        enqueued.require_connection(connection)
        if sandbox := self._app._open_parts.sandbox:
            sandbox.enqueue_on_commit(connection, new)
        else:
            enqueued.store_in_transaction(connection, database, new, content, options)
        return Sent(None, None, source=new.source, key=key)

    def _block(self, name: str, call: Future[Any]) -> None:
        if name == "wait" and (sandbox := self._app._open_parts.sandbox):
            sandbox.wait_for_handlers(call)
