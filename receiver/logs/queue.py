"""Writing log lines from a thread, so that a slow reader of the log delays nothing else."""

import fcntl
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

_MAX_QUEUED_BYTES = 8 * 2**20
_BATCH_INTERVAL = 0.02  # under load, the lines of this many seconds are written together
_FLUSH_TIMEOUT = 2.0  # a flush gives up after this many seconds in which nothing was written


class LogQueue:
    """Lines on their way to a file descriptor. Lines that find no room are dropped and counted.

    `on_dropped` is called with their number once the queue has room again.
    """

    def __init__(self, descriptor: int, on_dropped: Callable[[int], None]) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._on_dropped = on_dropped
        self._is_file = False
        with suppress(OSError):
            self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._unreported = 0
        self._lines: deque[bytes] = deque()
        self._queued_bytes = 0
        self._bytes_done = 0  # written, or lost to a write error
        # Reentrant, since a signal handler or a finalizer may log in the middle of `put`.
        self._lock = threading.RLock()
        self._has_lines = threading.Event()
        self._forked = False
        os.register_at_fork(after_in_child=self._after_fork)
        threading.Thread(target=self._write_forever, name="receiver.log", daemon=True).start()

    def put(self, line: bytes) -> None:
        """Queue a line that ends with a newline. This never waits for the reader."""
        if self._forked:  # the child has no writer thread, and may exit without flushing
            return self._write([line])
        with self._lock:
            if self._queued_bytes - self._bytes_done > _MAX_QUEUED_BYTES:
                self.dropped += 1
                self._unreported += 1
                return
            self._queued_bytes += len(line)
            self._lines.append(line)
        if not self._has_lines.is_set():
            self._has_lines.set()

    def flush(self) -> None:
        """Wait until the lines queued so far are written, unless the reader has stopped reading."""
        goal = self._queued_bytes
        done, deadline = -1, 0.0
        while not self._forked and self._bytes_done < goal:
            if self._bytes_done > done:
                done, deadline = self._bytes_done, time.monotonic() + _FLUSH_TIMEOUT
            elif time.monotonic() > deadline:
                return
            time.sleep(0.002)

    def _after_fork(self) -> None:
        self._forked = True

    def _write_forever(self) -> None:
        while self._has_lines.wait():
            self._has_lines.clear()
            self._write([self._lines.popleft() for _ in range(len(self._lines))])
            with self._lock:
                unreported, self._unreported = self._unreported, 0
            if unreported:
                self._on_dropped(unreported)
            time.sleep(_BATCH_INTERVAL)

    def _write(self, lines: list[bytes]) -> None:
        if self._is_file:  # which keeps a write of any size in one piece
            return self._write_block(b"".join(lines))
        with _locked(self._descriptor):
            for block in _blocks(lines):
                self._write_block(block)

    def _write_block(self, block: bytes) -> None:
        written = 0
        while written < len(block):
            try:
                written += os.write(self._descriptor, memoryview(block)[written:])
            except BlockingIOError:  # another process has made the pipe non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # such as a full disk or a closed pipe
                self.dropped += block.count(b"\n", written)
                break
        self._bytes_done += len(block)


def _blocks(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Join whole lines into writes that a pipe keeps apart from those of other processes."""
    block = b""
    for line in lines:
        if block and len(block) + len(line) > select.PIPE_BUF:
            yield block
            block = b""
        block += line
    if block:
        yield block


@contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """Take turns with our other processes, whose lines could split one longer than PIPE_BUF."""
    with suppress(OSError):  # macOS cannot lock a pipe
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.lockf(descriptor, fcntl.LOCK_UN)
