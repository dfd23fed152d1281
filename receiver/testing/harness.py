"""An app's real intake and dispatcher, on a temporary ledger and a clock that stands still."""

import asyncio
import math
import sqlite3
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, nullcontext
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx

from receiver.app import Receiver
from receiver.dispatch.attempts import Finished
from receiver.dispatch.django import with_django_connections
from receiver.dispatch.registry import Handler
from receiver.errors import InvalidPayload, Reject, RetryLater, SetupError
from receiver.intake.intake import Receipt
from receiver.ledger.reports.rows import RunRow
from receiver.ledger.runs.model import RunId, RunState
from receiver.ledger.tasks.labels import TaskLabels
from receiver.open_parts import Sandbox
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Task
from receiver.replay.feed import replay
from receiver.replay.files import read_paths
from receiver.settings import DEFAULT_SOURCE, Settings, Source
from receiver.sync import Sync, blocking, is_loop_running
from receiver.testing.agent import Agent, AgentCall, agent_url
from receiver.testing.calling_thread import CallingThread
from receiver.testing.transactions import Transactions
from receiver.util.clock import Clock
from receiver.wiring import Components, dispatching, local_executor

FROM_LIFESPAN: Any = object()
_NO_LIMIT = 2**31
_STUCK_HANDLER_WAIT = 5.0  # seconds, after its timeout


class _StillClock(Clock):
    def __init__(self) -> None:
        self._now = float(int(time.time()))  # whole, so that sums of seconds are stored exactly

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds


class Harness:
    """Runs an app's handlers in a test, under `async with` or `with`.

    Under `with`, plain handlers run on the test's thread, while it is in `harness.sync` or
    `app.sync.wait`.

    `resources` stands in for what the app's lifespan yields, which is then not entered. `sources`
    names sources besides `default` and those of the handlers. With `raise_errors`, a handler's
    exception or a refused payload is raised in the test.
    """

    def __init__(
        self,
        app: Receiver,
        *,
        resources: Any = FROM_LIFESPAN,
        sources: Iterable[str] = (),
        raise_errors: bool = True,
    ) -> None:
        self.errors: list[BaseException] = []  # the exception of each failed attempt
        self._app = app
        self._lifespan = (
            app._lifespan if resources is FROM_LIFESPAN else partial(nullcontext, resources)
        )
        self._sources = [sources] if isinstance(sources, str) else list(sources)
        self._raise_errors = raise_errors
        self._attempts = 0  # that have ended
        self._errors_to_raise: list[BaseException] = []
        self._agent = Agent(self._load_task)
        self._calling_thread = CallingThread()
        self._transactions = Transactions()
        self._sandboxed = ExitStack()
        self._opened: Components | None = None

    async def __aenter__(self) -> Self:
        self._enter_sandbox()
        self._holder = asyncio.create_task(self._hold(with_django_connections))
        try:
            started = asyncio.wrap_future(self._started)
            await asyncio.wait([started, self._holder], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._holder.cancel()
            await self._leave()
            raise
        if not self._started.done():
            await self._leave()
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self._leave()
        if error_type is None:
            self._raise_new_errors()

    def __enter__(self) -> Self:
        if is_loop_running():
            raise SetupError("in an async test, write `async with Harness(app)`")

        def finish() -> None:
            self._finished.set_result(None)
            self._calling_thread.run_handlers_until(holder)
            holder.result()

        self._enter_sandbox()
        holder = self._app._open_parts.submit(self._hold(self._calling_thread.adapt))
        self._sandboxed.callback(finish)
        wait([self._started, holder], return_when=FIRST_COMPLETED)
        if not self._started.done():
            self._sandboxed.close()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._sandboxed.close()
        if error_type is None:
            self._raise_new_errors()

    @cached_property
    def sync(self) -> "SyncHarness":
        """The same calls without `await`, such as `harness.sync.push(...)`."""
        return SyncHarness(self)

    @property
    def sent(self) -> list[AgentCall]:
        """The sends, replies and cancellations that reached an agent, in order."""
        return self._agent.calls

    def refuse_next_send(self, status: int = 400) -> None:
        """Have the agent turn the next send or reply down, with this HTTP status.

        A queued send is tried again after 429 or 503, as time is advanced.
        """
        if not (400 <= status < 500 or status in (501, 503)):
            raise ValueError(f"a refusal has the status 4xx, 501 or 503, not {status}")
        self._agent.faults.append(status)

    def lose_next_answer(self) -> None:
        """Have the agent accept the next send or reply, and break the connection. It is unsure."""
        self._agent.faults.append("lost")

    async def push(
        self,
        payload: Mapping[str, Any] | str | bytes,
        *,
        source: str | None = None,
        ref: str | None = None,
        topic: str | None = None,
        sender_key: str | None = None,
        drain: bool = True,
    ) -> Receipt:
        """Deliver one body, and unless `drain` is false, wait for the runs that it starts.

        `ref` and `topic` label the task, as they would in `send`. Without `source`, the body goes
        to `default`.
        """
        if source is not None:
            self._check_source(source)
        if drain:  # a queued send comes before its task's updates
            await self._drain_schedulers()
        if isinstance(payload, Mapping):
            payload = dumps(payload)
        body = payload.encode("utf-8", "surrogatepass") if isinstance(payload, str) else payload
        receipt = await self._components.intake.receive(
            body,
            source=source or DEFAULT_SOURCE,
            labels=TaskLabels(ref=ref, topic=topic),
            sender_key=sender_key,
        )
        self._check_receipt(receipt, "the payload")
        if drain:
            await self.drain()
        return receipt

    async def replay(self, *paths: str | Path, source: str | None = None) -> list[Receipt]:
        """Deliver files and folders as `receiver replay` does, and wait for their runs."""
        if source is not None:
            self._check_source(source)
        entries = read_paths([Path(path) for path in paths])
        results = [
            result
            async for result in replay(
                self._components.settings, self._components.intake, entries, source=source
            )
        ]
        for entry, receipt in results:
            self._check_receipt(receipt, entry.place)
        await self.drain()
        return [receipt for _, receipt in results]

    async def drain(self) -> None:
        """Make the sends and fire the deadlines that are due, until no run is due or running."""
        await self._drain()

    async def _drain(self) -> float:
        """Returns the time at which more will be due."""
        components, next_at = self._components, None
        assert components.dispatcher
        while True:
            attempts = self._attempts
            if not await components.dispatcher.drain(patience=_STUCK_HANDLER_WAIT):
                raise TimeoutError(
                    f"a plain handler still runs {_STUCK_HANDLER_WAIT:g} s after its timeout"
                )
            self._raise_new_errors()
            if next_at is not None and attempts == self._attempts:
                return min(next_at, components.dispatcher.next_due_at)
            next_at = await self._drain_schedulers()

    async def _drain_schedulers(self) -> float:
        components = self._components
        for send in self._transactions.take():
            await components.ledger.sends.enqueue(send)
        sources = components.settings.sources
        return min([await components.agents.scheduler(name).drain() for name in sources])

    async def advance(self, seconds: float) -> None:
        """Let time pass. Each retry, deadline, send and rate-limited run gets its time."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"time moves forward by a finite number of seconds, not by {seconds}")
        clock = self._components.clock
        end, next_at = clock.now() + seconds, await self._drain()
        while clock.now() < end:
            clock.advance(min(end, next_at) - clock.now())
            next_at = await self._drain()

    async def pause(self, handler: str) -> None:
        """Keep a handler's runs from starting, as `receiver pause` does."""
        self._check_handler(handler)
        await self._components.ledger.manual.pause(handler)

    async def resume(self, handler: str) -> None:
        """Let a paused handler's runs start, and wait for them."""
        self._check_handler(handler)
        await self._components.ledger.manual.resume(handler)
        await self.drain()

    async def runs(
        self, *, handler: str | None = None, state: str | None = None, task_id: str | None = None
    ) -> list[RunRow]:
        """The runs, by task, update and handler name."""
        if state is not None and state not in set(RunState):
            raise ValueError(f"{state!r} is not a run state; they are {', '.join(RunState)}")
        if handler is not None:
            self._check_handler(handler)
        page = await self._components.ledger.reports.runs(
            handler=handler, state=state, task_id=task_id, limit=_NO_LIMIT
        )
        return sorted(page.items, key=lambda run: RunId.parse(run.id))

    def query(self, sql: str, params: Sequence[Any] | Mapping[str, Any] = ()) -> list[Any]:
        """Read the ledger's database, where `write_on_success` writes."""
        uri = Path(self._components.settings.ledger).as_uri()
        with closing(sqlite3.connect(f"{uri}?mode=ro", uri=True)) as connection:
            return connection.execute(sql, params).fetchall()

    def _enter_sandbox(self) -> None:
        """Keep the app from its own ledger and agents. This outlasts the event loop, if need be."""
        open_parts = self._app._open_parts
        open_parts.require_not_running()
        named = (handler.policy.source for handler in self._app.handlers.values())
        names = [DEFAULT_SOURCE, *self._sources, *filter(None, named)]
        folder = self._sandboxed.enter_context(TemporaryDirectory(prefix="receiver-harness-"))
        settings = Settings(
            ledger=str(Path(folder, "receiver.db")),
            sources={name: Source(agent=agent_url(name)) for name in names},
            # No artifact overtakes an ending here, so an ending's runs need not wait.
            reconcile_hold=0,
            send_wait=0,  # nor does a lost answer turn up while a test waits
            ending_grace=0,
            shutdown_grace=1,  # a handler that a test left blocked will not return
        )
        self._sandboxed.callback(setattr, open_parts, "sandbox", open_parts.sandbox)
        self._sandboxed.callback(open_parts.thread.stop)
        self._sandboxed.callback(setattr, self, "_opened", None)
        self._started: Future[None] = Future()
        self._finished: Future[None] = Future()
        self._sandbox = open_parts.sandbox = Sandbox(
            settings,
            _StillClock(),
            httpx.MockTransport(self._agent.answer),
            self._calling_thread.run_handlers_until,
            self._transactions.add,
        )

    async def _hold(self, adapt: Callable[[Handler], Handler]) -> None:
        """Run the app until `_finished`. In a task of its own, it closes if its loop ends first."""
        async with (
            self._app._open(self._sandbox.settings) as components,
            local_executor(
                self._app._name, components, self._lifespan, self._app._schema, adapt
            ) as executor,
            dispatching(components, executor, background=False),
        ):
            components.attempt_observers.append(self._collect_error)
            self._opened = components
            self._started.set_result(None)
            await asyncio.shield(asyncio.wrap_future(self._finished))

    async def _leave(self) -> None:
        """Raises what opening or closing the app has raised."""
        try:
            if not self._holder.done():
                self._finished.set_result(None)
                await asyncio.wait([self._holder])
            if not self._holder.cancelled():
                self._holder.result()
        finally:
            await asyncio.to_thread(self._sandboxed.close)

    @property
    def _components(self) -> Components:
        if self._opened is None:
            raise SetupError("the harness is not open: use it in `async with Harness(app) as ...`")
        if self._opened.loop.is_closed():
            raise SetupError(
                "the event loop that opened the harness has ended. In a synchronous test, "
                "write `with Harness(app) as harness`, and call `harness.sync`"
            )
        return self._opened

    async def _load_task(self, source: str, task_id: str) -> Task | None:
        # Through the app, because a test client may call from another event loop.
        return await self._app.get_task(task_id, source=source)

    def _check_handler(self, handler: str) -> None:
        if handler not in self._app.handlers:
            raise ValueError(f"the app has no handler {handler!r}")

    def _check_source(self, source: str) -> None:
        if source not in self._components.settings.sources:
            raise SetupError(f"the harness has no source {source!r}: pass sources=[{source!r}]")

    def _check_receipt(self, receipt: Receipt, what: str) -> None:
        if self._raise_errors and receipt.result not in ("accepted", "duplicate"):
            raise InvalidPayload(f"{what} was refused: {receipt.reason}")

    def _collect_error(self, finished: Finished) -> None:
        self._attempts += 1
        error = finished.error
        if error is None or isinstance(error, Reject | RetryLater):
            return
        self.errors.append(error)
        if not self._raise_errors:
            return
        where = f"handler {finished.handler}, task {finished.task_id!r}, attempt {finished.attempt}"
        if not isinstance(error, Exception):
            # Raised as they are, SystemExit and CancelledError would end more than the test.
            wrapper = RuntimeError(f"a handler raised {error!r}")
            wrapper.__cause__, error = error, wrapper
        error.add_note(f"In {where}. To test failures, use Harness(app, raise_errors=False).")
        self._errors_to_raise.append(error)

    def _raise_new_errors(self) -> None:
        errors, self._errors_to_raise = self._errors_to_raise, []
        if len(errors) > 1:
            errors[0].add_note(f"{len(errors) - 1} more attempts failed: see harness.errors.")
        if errors:
            raise errors[0]


class SyncHarness(Sync):
    """The type of `harness.sync`."""

    push = blocking(Harness.push)
    replay = blocking(Harness.replay)
    drain = blocking(Harness.drain)
    advance = blocking(Harness.advance)
    pause = blocking(Harness.pause)
    resume = blocking(Harness.resume)
    runs = blocking(Harness.runs)

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness, "harness", self._start)
        self._harness = harness

    def _start(self, call: Coroutine[Any, Any, Any]) -> Future[Any]:
        try:
            return asyncio.run_coroutine_threadsafe(call, self._harness._components.loop)
        except SetupError:
            call.close()
            raise

    def _block(self, name: str, call: Future[Any]) -> None:
        self._harness._calling_thread.run_handlers_until(call)
