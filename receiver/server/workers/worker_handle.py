"""One worker as the sidecar sees it: its attempts, whether it answers, and its end."""

import asyncio
import pickle
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from receiver.dispatch.executor import AttemptResult, result_of, timeout_error
from receiver.dispatch.run import log_fields
from receiver.errors import ReceiverError, SetupError
from receiver.ledger.runs.model import Attempt, Policy
from receiver.logs import log
from receiver.server.workers import wire
from receiver.server.workers.spawning import WorkerProcess
from receiver.settings import Settings

R = TypeVar("R", wire.Loaded, wire.Ready)

_CHECK_INTERVAL = 0.25
# Counted in checks and not in seconds, so that a pause of the sidecar is not blamed on the worker.
_SILENT_CHECKS = 8
_TIME_TO_CANCEL = 0.5
_TIME_TO_READ = 1.0  # for a dead worker's last reports, if another process holds their socket


class _Pending(Struct):
    """An attempt that was sent, and whose result has not come."""

    attempt: Attempt
    timeout: float
    deadline: float
    result: asyncio.Future[AttemptResult]
    is_stuck: bool = False


class WorkerHandle:
    def __init__(self, process: WorkerProcess) -> None:
        self.pid = process.popen.pid
        self.started_at = time.time()
        self.app = ""
        self.policies: dict[str, Policy] | None = None  # known once it is ready
        # Called when it has ended, is stuck or blocked, answers again, or asks to be replaced.
        self.on_change: Callable[[WorkerHandle], None] = lambda worker: None
        self.is_retiring = False  # it gets no more attempts, and ends after the ones it has
        self.wants_replacement = False
        self.was_told_to_end = False
        self.stuck = 0
        self.exit_text: str | None = None  # how it ended, such as "exited with code 3"
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._commands: asyncio.WriteTransport | None = None
        self._outbox: list[wire.Command] = []
        self._start_reports: asyncio.Queue[wire.Report | None] = asyncio.Queue()
        self._pending: dict[int, _Pending] = {}
        self._last_sent = self._last_received = 0
        self._silent_checks = 0
        self._check_timer: asyncio.TimerHandle | None = None
        self._kill_timer: asyncio.TimerHandle | None = None
        self._time_to_exit = 0.0
        self._exits_cleanly = False
        self.ended = self._loop.create_task(self._watch(), name="receiver.worker")

    @property
    def attempts(self) -> int:
        return len(self._pending)

    @property
    def is_blocked(self) -> bool:
        """Whether its event loop has stopped answering, as during a blocking call."""
        return self._silent_checks >= _SILENT_CHECKS

    async def loaded(self) -> wire.Loaded:
        """Wait until it has imported the app."""
        return await self._expect(wire.Loaded)

    async def start(self, settings: Settings) -> None:
        """Have it open the ledger and enter `lifespan`."""
        self._send(wire.Start(pickle.dumps(settings)))
        ready = await self._expect(wire.Ready)
        self.app = ready.app
        self.policies = {policy.name: policy for policy in ready.policies}

    async def execute(self, attempt: Attempt, timeout: float) -> AttemptResult:
        """As `Executor.execute`. A handler that a cancellation does not stop is killed."""
        id = self._last_sent = self._last_sent + 1
        deadline = self._loop.time() + timeout
        pending = _Pending(attempt, timeout, deadline, self._loop.create_future())
        self._pending[id] = pending
        self._send(wire.Execute(id, attempt))
        if self._check_timer is None:
            self._check_timer = self._loop.call_later(_CHECK_INTERVAL, self._check)
        try:
            return await pending.result
        except asyncio.CancelledError:
            if id in self._pending:
                pending.result = self._loop.create_future()
                self._send(wire.Cancel(id))
                self._loop.call_later(_TIME_TO_CANCEL, self._mark_stuck, id)
                await pending.result
            raise

    def retire(self, time_to_exit: float) -> None:
        """Have it exit after its attempts. It is killed if that takes over `time_to_exit`."""
        self.is_retiring, self._time_to_exit = True, time_to_exit
        if self.policies is None:
            self.kill()
        self._stop_if_done()

    def kill(self) -> None:
        if self.exit_text is None:
            self.was_told_to_end = True
            self._process.kill()

    async def _expect(self, report_type: type[R]) -> R:
        report = await self._start_reports.get()
        if isinstance(report, wire.StartFailed):
            raise (ReceiverError if report.is_outage else SetupError)(report.message)
        if not isinstance(report, report_type) or self.exit_text:
            raise ReceiverError(f"the worker process {self.exit_text} while it was starting")
        return report

    def _send(self, command: wire.Command) -> None:
        """Commands go in one batch for each turn of the event loop."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(command)

    def _flush(self) -> None:
        if self._commands is not None and self._outbox:
            batch, self._outbox = self._outbox, []
            if not self._commands.is_closing():
                self._commands.write(wire.encode(batch))

    def _receive(self, report: wire.Report) -> None:
        if self._silent_checks:
            was_blocked, self._silent_checks = self.is_blocked, 0
            if was_blocked:
                self.on_change(self)
        match report:
            case wire.Finished():
                self._finish(report.id, _result_of_report(report))
            case wire.Pong():
                pass
            case wire.Stuck():
                self._mark_stuck(report.id)
            case wire.Terminated():
                self.wants_replacement = True
                self.on_change(self)
            case _:
                self._start_reports.put_nowait(report)

    def _read_receipts(self) -> None:
        """The time that an attempt waited for a blocked worker is not its handler's."""
        if receipts := self._process.receipts.read():
            [last_id] = wire.RECEIPT.unpack(receipts[-wire.RECEIPT.size :])
            now = self._loop.time()
            for id, pending in self._pending.items():
                if self._last_received < id <= last_id:
                    pending.deadline = now + pending.timeout
            self._last_received = last_id

    def _finish(self, id: int, result: AttemptResult) -> None:
        pending = self._pending.pop(id)
        if not pending.result.done():
            pending.result.set_result(result)
        if pending.is_stuck:
            self.stuck -= 1
            self.on_change(self)
        if self.is_retiring:
            self._stop_if_done()

    def _check(self) -> None:
        """A worker enforces timeouts itself, but not while its event loop is blocked."""
        self._check_timer = None
        self._read_receipts()
        if not self._pending:
            return
        self._check_timer = self._loop.call_later(_CHECK_INTERVAL, self._check)
        self._silent_checks += 1
        if self._silent_checks == 1:
            self._send(wire.Ping())
        if self._silent_checks == _SILENT_CHECKS:
            log.warning("worker.blocked", pid=self.pid, reason="an async handler may be blocking")
            self.on_change(self)
        if self.is_blocked:
            now = self._loop.time()
            for id, pending in list(self._pending.items()):
                if now > pending.deadline and not pending.is_stuck:
                    if id <= self._last_received:
                        log.warning("run.stuck", **log_fields(pending.attempt))
                    self._mark_stuck(id)
            self._stop_if_done()

    def _mark_stuck(self, id: int) -> None:
        if (pending := self._pending.get(id)) and not pending.is_stuck:
            pending.is_stuck = self.wants_replacement = True
            self.stuck += 1
            self.on_change(self)
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        if not self.is_retiring or self.exit_text:
            return
        if self.is_blocked:
            self._read_receipts()
            if all(p.is_stuck or id > self._last_received for id, p in self._pending.items()):
                self.kill()
        elif len(self._pending) == self.stuck and not self.was_told_to_end:
            self.was_told_to_end, self._exits_cleanly = True, not self.stuck
            self._send(wire.Stop())
            seconds = _TIME_TO_CANCEL if self.stuck else self._time_to_exit
            self._kill_timer = self._loop.call_later(seconds, self.kill)

    async def _watch(self) -> None:
        """From connecting until the process has ended, and its attempts have their results."""
        loop, process = self._loop, self._process
        exited = _wait_in_thread(process)
        reader = _Reports(self._receive)
        transports: list[asyncio.BaseTransport] = []
        try:
            connect = loop.create_unix_connection
            transports.append((await connect(lambda: reader, sock=process.reports))[0])
            self._commands, _ = await connect(asyncio.Protocol, sock=process.commands)
            transports.append(self._commands)
            self._flush()
            signs: list[asyncio.Future[Any]] = [exited, reader.closed]
            await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
            if self._exits_cleanly:
                await asyncio.wait([exited])
        finally:
            # What an unfinished attempt has started must not overlap its retry.
            if not (self._exits_cleanly and exited.done()):
                process.kill()
            await asyncio.wait([exited])
            await asyncio.wait([reader.closed], timeout=_TIME_TO_READ)
            for transport in transports:
                transport.close()
            self._read_receipts()
            process.close()
            self._end(exited.result())

    def _end(self, code: int) -> None:
        self.exit_text = _exit_text(code)
        for timer in (self._check_timer, self._kill_timer):
            if timer:
                timer.cancel()
        self._start_reports.put_nowait(None)
        self.on_change(self)
        for id, pending in list(self._pending.items()):
            if id > self._last_received:
                result = AttemptResult(ending="not started")
            elif pending.is_stuck:
                result = result_of(timeout_error(pending.timeout), pending.timeout)
            else:
                error = f"Interrupted: its worker process {self.exit_text}"
                result = AttemptResult(ending="interrupted", error=error)
            self._finish(id, result)


class _Reports(asyncio.Protocol):
    def __init__(self, receive: Callable[[wire.Report], None]) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._receive = receive
        self._decoder = wire.Decoder(list[wire.Report])

    def data_received(self, data: bytes) -> None:
        for report in self._decoder.feed(data):
            self._receive(report)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


def _result_of_report(report: wire.Finished) -> AttemptResult:
    return AttemptResult(
        ending=report.ending,
        seconds=report.seconds,
        error=report.error,
        traceback=report.traceback,
        delay=report.delay,
        writes=pickle.loads(report.writes) if report.writes else (),
    )


def _wait_in_thread(process: WorkerProcess) -> asyncio.Future[int]:
    """The exit code. A thread of the loop's own pool would be lost to it for the worker's life."""
    loop = asyncio.get_running_loop()
    exited: asyncio.Future[int] = loop.create_future()

    def wait() -> None:
        code = process.popen.wait()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(exited.set_result, code)

    threading.Thread(target=wait, name="receiver.worker", daemon=True).start()
    return exited


def _exit_text(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
