"""An app's real intake and dispatcher, on a temporary ledger and a clock that stands still."""

import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx

from receiver.app import FROM_LIFESPAN, Receiver
from receiver.clock import Clock
from receiver.dispatch.attempts import Finished
from receiver.errors import InvalidPayload, Reject, RetryLater, SetupError
from receiver.intake.intake import Receipt
from receiver.ledger.report_rows import RunRow
from receiver.ledger.runs.model import RunId, RunState
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Task
from receiver.replay.feed import replay
from receiver.replay.files import read_paths
from receiver.settings import Settings, Source
from receiver.testing.agent import Agent, AgentCall, agent_url
from receiver.wiring import Components

_ALL = 2**31
_PATIENCE = 5.0


class _StillClock(Clock):
    def __init__(self) -> None:
        self._now = time.time()

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds


class Harness:
    """Use it as `async with Harness(app) as harness`.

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
        self.errors: list[BaseException] = []
        self._app = app
        self._resources = resources
        self._sources = [sources] if isinstance(sources, str) else list(sources)
        self._raise_errors = raise_errors
        self._unraised: list[BaseException] = []
        self._agent = Agent(self._load_task)
        self._stack = AsyncExitStack()
        self._opened: Components | None = None

    async def __aenter__(self) -> Self:
        named = (handler.subscription.source for handler in self._app.handlers.values())
        names = ["default", *self._sources, *filter(None, named)]
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory(prefix="receiver-harness-"))
            settings = Settings(
                ledger=str(Path(folder, "receiver.db")),
                sources={name: Source(agent=agent_url(name)) for name in names},
                # Nothing reconciles here, and a handler that a test left blocked will not return.
                reconcile_hold=0,
                shutdown_grace=1,
            )
            components = await stack.enter_async_context(
                self._app.open(
                    settings, dispatch=True, clock=_StillClock(), resources=self._resources
                )
            )
            components.agent_transport = httpx.MockTransport(self._agent.answer)
            assert components.dispatcher
            components.dispatcher.observers.append(self._note)
            self._opened, self._stack = components, stack.pop_all()
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            await self._stack.aclose()
        finally:
            self._opened = None
        if error_type is None:
            self._raise_new_errors()

    @property
    def sent(self) -> list[AgentCall]:
        """The sends, replies and cancellations that reached an agent, in order."""
        return self._agent.calls

    async def push(
        self,
        payload: Mapping[str, Any] | str | bytes,
        *,
        source: str = "default",
        ref: str | None = None,
        sender_key: str | None = None,
        drain: bool = True,
    ) -> Receipt:
        """Deliver one body, and unless `drain` is false, wait for the runs that it starts."""
        self._check_source(source)
        if isinstance(payload, Mapping):
            payload = dumps(payload)
        body = payload.encode("utf-8", "surrogatepass") if isinstance(payload, str) else payload
        receipt = await self._components.intake.receive(
            body, source=source, ref=ref, sender_key=sender_key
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
        fates = [
            fate
            async for fate in replay(
                self._components.settings, self._components.intake, entries, source=source
            )
        ]
        for entry, receipt in fates:
            self._check_receipt(receipt, entry.place)
        await self.drain()
        return [receipt for _, receipt in fates]

    async def drain(self) -> None:
        """Wait until no run is due or running."""
        assert self._components.dispatcher
        if not await self._components.dispatcher.drain(patience=_PATIENCE):
            raise TimeoutError(f"a plain handler still runs {_PATIENCE:g} s after its timeout")
        self._raise_new_errors()

    async def advance(self, seconds: float) -> None:
        """Let time pass, with each attempt that falls due on the way made at its time."""
        if not seconds >= 0:
            raise ValueError(f"time only moves forward, not by {seconds} s")
        clock = self._components.clock
        end = clock.now() + seconds
        await self.drain()
        while clock.now() < end:
            waiting = [*await self.runs(state="retrying"), *await self.runs(state="pending")]
            stop = min([end, *(run.due_at for run in waiting if run.due_at > clock.now())])
            clock.advance(stop - clock.now())
            await self.drain()

    async def runs(
        self, *, handler: str | None = None, state: str | None = None, task_id: str | None = None
    ) -> list[RunRow]:
        """The runs, by task, update and handler name."""
        if state is not None and state not in set(RunState):
            raise ValueError(f"{state!r} is not a run state; they are {', '.join(RunState)}")
        if handler is not None and handler not in self._app.handlers:
            raise ValueError(f"the app has no handler {handler!r}")
        page = await self._components.ledger.reports.runs(
            handler=handler, state=state, task_id=task_id, limit=_ALL
        )
        return sorted(page.items, key=lambda run: RunId.parse(run.id))

    def query(self, sql: str, params: Sequence[Any] | Mapping[str, Any] = ()) -> list[Any]:
        """Read the ledger's database, where `write_on_success` writes."""
        uri = Path(self._components.settings.ledger).as_uri()
        with closing(sqlite3.connect(f"{uri}?mode=ro", uri=True)) as connection:
            return connection.execute(sql, params).fetchall()

    @property
    def _components(self) -> Components:
        if self._opened is None:
            raise SetupError("the harness is not open: use it in `async with Harness(app) as ...`")
        return self._opened

    async def _load_task(self, source: str, task_id: str) -> Task | None:
        return await self._components.ledger.tasks.load(source, task_id)

    def _check_source(self, source: str) -> None:
        if source not in self._components.settings.sources:
            raise SetupError(f"the harness has no source {source!r}: pass sources=[{source!r}]")

    def _check_receipt(self, receipt: Receipt, what: str) -> None:
        if self._raise_errors and receipt.result not in ("accepted", "duplicate"):
            raise InvalidPayload(f"{what} was refused: {receipt.reason}")

    def _note(self, finished: Finished) -> None:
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
        self._unraised.append(error)

    def _raise_new_errors(self) -> None:
        errors, self._unraised = self._unraised, []
        if len(errors) > 1:
            errors[0].add_note(f"{len(errors) - 1} more attempts failed: see harness.errors.")
        if errors:
            raise errors[0]
