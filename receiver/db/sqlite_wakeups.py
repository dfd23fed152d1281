"""Announcements between the processes that share a SQLite ledger.

Each listener makes a named pipe in one folder. After a commit, the writer sends its topics into
every pipe there. So an idle listener sleeps, and a writer without listeners only lists a folder.
"""

import asyncio
import errno
import fcntl
import os
import secrets
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from receiver.db.changes import Changes, decode_topics, encode_topics
from receiver.logs import log
from receiver.util.forks import keep_from_children

# A writer can die between its commit and its announcement. This is how often a listener looks
# whether the ledger has changed at all, and calls every subscriber if it has.
RECHECK_INTERVAL = 10.0
_RECHECK_INTERVAL_WITHOUT_PIPE = 0.25
_SMALLEST_PIPE = 8192  # bytes, on systems that cannot tell a pipe's size


class PipeWakeups:
    def __init__(self, folder: Path, wal: Path, changes: Changes) -> None:
        self._folder = folder
        self._wal = wal
        self._changes = changes
        self._own_name = f"{os.getpid()}-{secrets.token_hex(4)}.pipe"

    def send(self, topics: Collection[str]) -> None:
        """Tell the other listeners. It never waits, and never fails."""
        try:
            names = os.listdir(self._folder) if topics else []
        except OSError:  # nobody has listened yet
            return
        if others := [name for name in names if name.endswith(".pipe") and name != self._own_name]:
            message = encode_topics(topics).encode()
            for name in others:
                _write_to_pipe(self._folder / name, message)

    async def listen(self) -> None:
        with ExitStack() as stack:
            interval = RECHECK_INTERVAL
            try:
                self._open_pipe(stack)
            except OSError as error:
                log.warning("ledger.polling", reason=f"cannot make a pipe to listen on: {error}")
                interval = _RECHECK_INTERVAL_WITHOUT_PIPE
            last_write: int | None = None
            while True:
                if (modified := self._wal_modified()) != last_write:
                    last_write = modified
                    self._changes.deliver_all()
                await asyncio.sleep(interval)

    def _wal_modified(self) -> int:
        try:
            return self._wal.stat().st_mtime_ns
        except OSError:
            return 0

    def _open_pipe(self, stack: ExitStack) -> None:
        # The pipe gets its name once it is open, because writers delete pipes that nobody reads.
        path = self._folder / self._own_name
        draft = path.with_suffix(".new")
        self._folder.mkdir(parents=True, exist_ok=True)
        os.mkfifo(draft)
        stack.callback(draft.unlink, missing_ok=True)
        # Open for writing too, or it would report its end whenever no writer has it open.
        pipe = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        stack.callback(os.close, pipe)
        keep_from_children(pipe)
        draft.rename(path)
        stack.callback(path.unlink, missing_ok=True)
        get_size = getattr(fcntl, "F_GETPIPE_SZ", None)
        capacity = fcntl.fcntl(pipe, get_size) if get_size else _SMALLEST_PIPE
        loop = asyncio.get_running_loop()
        loop.add_reader(pipe, self._read_pipe, pipe, capacity)
        stack.callback(loop.remove_reader, pipe)

    def _read_pipe(self, pipe: int, capacity: int) -> None:
        with suppress(BlockingIOError):
            received = os.read(pipe, capacity)
            # A pipe can refuse a write once it is half full, so topics may be missing or cut.
            if len(received) >= capacity // 2 or not received.endswith(b" "):
                self._changes.deliver_all()
            else:
                self._changes.deliver(decode_topics(received.decode("ascii", "replace")))


def _write_to_pipe(path: Path, message: bytes) -> None:
    with suppress(OSError):  # a listener whose pipe is full calls all of its subscribers
        try:
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:  # its listener was killed
                path.unlink()
            return
        try:
            os.write(pipe, message)
        finally:
            os.close(pipe)
