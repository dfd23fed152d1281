"""Ends a sidecar that was told to stop while a handler blocks its event loop."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from receiver.logs import log

_SILENCE = 3.0  # seconds without an answer after which the loop counts as blocked


@contextmanager
def watchdog(numbers: Collection[int], grace: float) -> Iterator[None]:
    """From `grace` seconds after one of these signals, exit as soon as the loop is blocked.

    A thread hears the signal through the wakeup descriptor, since Python's own handlers wait for
    the main thread, which may be deep in a C library. Enter this after the loop has its handlers.
    """
    loop = asyncio.get_running_loop()
    ended = threading.Event()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    loops_own = signal.set_wakeup_fd(writer.fileno())

    def listen() -> None:
        while heard := reader.recv(1):
            with suppress(OSError):
                os.write(loops_own, heard)
            if heard[0] in numbers:
                threading.Thread(target=watch, args=[heard[0]], daemon=True).start()

    def watch(number: int) -> None:
        pause = min(grace, threading.TIMEOUT_MAX)
        while not ended.wait(pause):
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            if not answered.wait(_SILENCE) and not ended.is_set():
                _exit(128 + number)
            pause = 0.25

    listener = threading.Thread(target=listen, name="watchdog", daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(loops_own)
        ended.set()
        writer.close()
        listener.join()
        reader.close()


def _exit(code: int) -> None:
    # What blocks the loop may be a full pipe on standard error.
    threading.Timer(0.5, os._exit, [code]).start()
    log.error("server.blocked", reason="the event loop is blocked, as by an async handler")
    os._exit(code)
