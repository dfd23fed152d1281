"""The one way to stop: how every command, the sidecar and its workers react to signals.

1. SIGINT or SIGTERM calls `on_stop` on the event loop. By default that cancels the main task.
2. A second Ctrl-C ends the process at once.
3. So does an event loop that is blocked after `grace` seconds, or a stop that never finishes.

A thread hears the signals through the wakeup descriptor, because Python's own handlers wait for
the main thread, which may be blocked in a C library.
"""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from receiver import logs
from receiver.logs import log

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_WINDOW = 0.5  # a parent process may pass on the Ctrl-C that the terminal has sent us too
_BLOCKED_AFTER = 3.0  # seconds without an answer from the event loop
_CLEANUP_LIMIT = 30.0  # seconds beyond `grace` for a process whose loop still answers


class Stopped(Exception):
    """A signal cancelled the main task."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


class Signals:
    """Runs a process's main task, and stops it on a signal. The task may change the attributes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.grace = 0.0  # seconds that the work may take to stop
        self.on_stop: Callable[[], object] | None = None  # None cancels the main task
        self._on_hangup: Callable[[], object] | None = None
        self._loop = loop
        self._stop_signal = 0
        self._stop_signal_at = 0.0
        self._loops_wakeup_fd = -1
        self._ended = threading.Event()

    @property
    def stop_requested(self) -> bool:
        return bool(self._stop_signal)

    def on_hangup(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the event loop for each SIGHUP, which otherwise ends the process."""
        self._on_hangup = callback
        signal.signal(signal.SIGHUP, _leave_to_thread)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` to its end, or raise `Stopped`."""
        if self._stop_signal:  # it came just as an earlier call was ending
            work.close()
            raise Stopped(self._stop_signal)
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self._ended.clear()
        self._loop.call_soon(self._take_signals, writer)
        task = self._loop.create_task(work)
        listener = threading.Thread(
            target=self._listen, args=[reader, task], name="receiver.signals", daemon=True
        )
        listener.start()
        try:
            while not task.done():
                # sys.exit() in any task leaves the loop too. Whoever awaits that task will hear.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(task)
                if not task.done():
                    self._loop.call_soon(self._take_signals, writer)
            task.result()
        except asyncio.CancelledError:
            if not self._stop_signal:
                raise
            raise Stopped(self._stop_signal) from None
        finally:
            self._ended.set()
            signal.set_wakeup_fd(-1)
            writer.shutdown(socket.SHUT_WR)
            listener.join()
            writer.close()
            reader.close()
            if not self._stop_signal:
                for number in _STOP_SIGNALS:
                    signal.signal(number, signal.SIG_DFL)

    def _take_signals(self, writer: socket.socket) -> None:
        """uvloop sets a wakeup descriptor of its own each time it starts, so this comes after."""
        self._loops_wakeup_fd = signal.set_wakeup_fd(writer.fileno())
        for number in _STOP_SIGNALS:
            signal.signal(number, _leave_to_thread)

    def _listen(self, reader: socket.socket, task: asyncio.Task[None]) -> None:
        while heard := reader.recv(1):
            with suppress(OSError):  # for handlers that user code has added to the loop
                os.write(self._loops_wakeup_fd, heard)
            number = heard[0]
            if number == signal.SIGHUP and self._on_hangup:
                self._loop.call_soon_threadsafe(self._on_hangup)
            elif number in _STOP_SIGNALS and not self._stop_signal:
                self._stop_signal, self._stop_signal_at = number, time.monotonic()
                self._loop.call_soon_threadsafe(lambda: (self.on_stop or task.cancel)())
                threading.Thread(target=self._enforce_stop, daemon=True).start()
            elif number == signal.SIGINT and self._seconds_stopping() > _REPEAT_WINDOW:
                os._exit(128 + number)

    def _seconds_stopping(self) -> float:
        return time.monotonic() - self._stop_signal_at

    def _enforce_stop(self) -> None:
        pause = min(self.grace, threading.TIMEOUT_MAX)
        while not self._ended.wait(pause):
            answered = threading.Event()
            self._loop.call_soon_threadsafe(answered.set)
            if not answered.wait(_BLOCKED_AFTER) and not self._ended.is_set():
                self._give_up("the event loop is blocked, as by an async handler")
            if self._seconds_stopping() > self.grace + _CLEANUP_LIMIT:
                self._give_up("cleaning up did not finish")
            pause = 0.25

    def _give_up(self, reason: str) -> NoReturn:
        code = 128 + self._stop_signal
        log.error("server.blocked", reason=reason)
        _exit_now(code)


def exit_within(seconds: float, code: int) -> None:
    """End the process after `seconds`, even if a handler's thread or task is still running."""
    timer = threading.Timer(seconds, _exit_now, [code])
    timer.daemon = True
    timer.start()


def _exit_now(code: int) -> NoReturn:
    logs.flush()  # which gives up on a full pipe
    os._exit(code)


def _leave_to_thread(number: int, frame: object) -> None:
    """Python writes to the wakeup descriptor only for signals that have a handler."""


def _restore_in_child() -> None:
    """A forked child, such as a process pool's, must die of its signals and not report them."""
    for number in (*_STOP_SIGNALS, signal.SIGHUP):
        if signal.getsignal(number) is _leave_to_thread:
            signal.set_wakeup_fd(-1)
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_in_child)
