"""A worker process: it imports the user's app, and executes the attempts that the sidecar sends.

It must stay small and quick to start, so it imports neither Litestar nor the HTTP server.
"""

import asyncio
import fcntl
import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import NoReturn

import uvloop

from receiver import logs
from receiver.app import Receiver
from receiver.dispatch.executor import AttemptResult, result_of
from receiver.dispatch.local import LocalExecutor
from receiver.errors import ReceiverError
from receiver.ledger.runs.model import Attempt
from receiver.ledger.sends.model import NewSend
from receiver.server.loading import (
    FORWARDS_APP,
    distrust_fresh_bytecode,
    import_app,
    is_outage,
    require_forwards,
)
from receiver.server.signals import Signals, exit_within
from receiver.server.workers import wire
from receiver.server.workers.parameters import as_base_type, portable
from receiver.settings import Settings
from receiver.settings.values import is_postgres
from receiver.util import tracing
from receiver.util.forks import keep_from_children

_LINGER = 3.0  # seconds that a handler's thread or task may hold up the exit


def main(
    *,
    argv: list[str],
    app: str | None,
    flags: dict[str, object],
    read_settings: bool,
    descriptors: list[int],
) -> NoReturn:
    """The entry of the process. `spawning.Spawner` gives the arguments."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        keep_from_children(descriptor)
    commands, reports, receipts, lifeline = descriptors
    _die_with_sidecar(lifeline)
    link = _Link(commands, reports, receipts)
    sys.argv = argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # by line, so that a kill loses no print
            stream.reconfigure(errors="backslashreplace", line_buffering=True)

    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    signals = Signals(runner.get_loop())
    signals.grace = float("inf")  # the sidecar decides when a worker has had enough time
    signals.on_stop = lambda: link.send(wire.Terminated())
    worker = _Worker(link)
    code = 0
    try:
        # Outside the event loop, since a module may call `asyncio.run` while it is imported.
        receiver = _load(link, app, flags, read_settings)
        signals.on_hangup(lambda: None)  # `killall -HUP` means the sidecar
        signals.run(worker.serve(receiver))
    except ReceiverError as error:
        if worker.is_ready:
            raise
        link.send_now(wire.StartFailed(str(error), is_outage(error)))
        code = 1
    finally:
        exit_within(_LINGER, code)
    tracing.flush()
    runner.close()
    sys.exit(code)


def _die_with_sidecar(lifeline: int) -> None:
    """Kill this process's group, which the worker leads, when the sidecar is gone.

    The lifeline is a pipe that nobody writes to. Only the sidecar holds its other end, so it
    closes exactly when the sidecar ends, however that happens.
    """
    # The thread works on every system, and while the event loop is blocked. But it needs the GIL,
    # which C code may hold for long. So where the kernel can send the signal itself, it does.
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="receiver.lifeline", daemon=True).start()


def _load(link: "_Link", name: str | None, flags: dict[str, object], read: bool) -> Receiver:
    distrust_fresh_bytecode()
    found = import_app(name)
    app = found or Receiver(name=FORWARDS_APP)
    settings = app._settings(**flags) if read else None
    if settings and not found:
        require_forwards(settings)
    pickled = pickle.dumps(settings) if settings else None
    link.send_now(wire.Loaded(pickled, dict(os.environ), os.getcwd()))
    return app


class _Link:
    """The worker's side of the sockets. Writes block, so that no sent report dies with it."""

    def __init__(self, commands: int, reports: int, receipts: int) -> None:
        self.commands = socket.socket(fileno=commands)
        self._reports = socket.socket(fileno=reports)
        self._receipts = receipts
        self.commands.setblocking(False)
        self._reports.setblocking(True)
        self._decoder = wire.Decoder(list[wire.Command])
        self._outbox: list[wire.Report] = []

    def receive(self) -> Iterator[wire.Command]:
        try:
            return self._decoder.feed(self.commands.recv(256 * 1024))
        except BlockingIOError:
            return iter(())

    def send(self, report: wire.Report) -> None:
        """Send it together with the other reports of this turn of the event loop."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(report)

    def confirm(self, last_id: int) -> None:
        os.write(self._receipts, wire.RECEIPT.pack(last_id))

    def send_now(self, report: wire.Report) -> None:
        self._outbox.append(report)
        self._flush()

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        if batch:
            self._reports.sendall(wire.encode(batch))


class _Worker:
    _executor: LocalExecutor

    def __init__(self, link: _Link) -> None:
        self.is_ready = False
        self._link = link
        self._is_postgres = False
        self._orders: asyncio.Queue[wire.Start | wire.Stop] = asyncio.Queue()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._attempts: dict[int, Attempt] = {}

    async def serve(self, app: Receiver) -> None:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            loop.add_reader(self._link.commands, self._read_commands)
            stack.callback(loop.remove_reader, self._link.commands)
            order = await self._orders.get()
            if isinstance(order, wire.Start):
                await self._start(app, pickle.loads(order.settings), stack)
                await self._orders.get()

    async def _start(self, app: Receiver, settings: Settings, stack: AsyncExitStack) -> None:
        logs.configure(settings.log_level)
        tracing.configure()
        self._is_postgres = is_postgres(settings.ledger)
        components = await stack.enter_async_context(app._open(settings, create=False))
        self._executor = await stack.enter_async_context(app._executor(components))
        self._executor.on_stuck = self._report_stuck
        gc.freeze()  # what the imports made stays for good, so collections need not walk it
        self.is_ready = True
        self._link.send_now(wire.Ready(self._executor.app, tuple(self._executor.policies.values())))

    def _read_commands(self) -> None:
        last_id = None
        for command in self._link.receive():
            match command:
                case wire.Execute(id, attempt):
                    self._attempts[id], last_id = attempt, id
                    self._tasks[id] = asyncio.create_task(self._execute(id, attempt))
                case wire.Ping():
                    self._link.send_now(wire.Pong())
                case wire.Cancel(id):
                    # Later, since a task that is cancelled before its first step runs no code.
                    asyncio.get_running_loop().call_soon(self._cancel, id)
                case _:
                    self._orders.put_nowait(command)
        if last_id is not None:  # the new tasks start only after this callback
            self._link.confirm(last_id)

    def _cancel(self, id: int) -> None:
        if task := self._tasks.get(id):
            task.cancel()

    async def _execute(self, id: int, attempt: Attempt) -> None:
        try:
            report = self._report_of(id, await self._executor.execute(attempt))
        except asyncio.CancelledError:
            report = wire.Finished(id, "abandoned", error="Interrupted: it was cancelled")
        except Exception as error:  # such as from a user's sqlite3 adapter
            report = self._report_of(id, result_of(error))
        del self._tasks[id], self._attempts[id]
        self._link.send(report)

    def _report_of(self, id: int, result: AttemptResult) -> wire.Finished:
        writes = tuple(
            each
            if isinstance(each, NewSend)
            else (as_base_type(each[0]), portable(each[1], postgres=self._is_postgres))
            for each in result.writes
        )
        return wire.Finished(
            id=id,
            ending=result.ending,
            seconds=result.seconds,
            error=result.error,
            traceback=result.traceback,
            delay=result.delay,
            writes=pickle.dumps(writes) if writes else b"",
        )

    def _report_stuck(self, attempt: Attempt) -> None:
        self._link.send(wire.Stuck(next(i for i, a in self._attempts.items() if a is attempt)))
