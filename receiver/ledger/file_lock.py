"""A lock that the operating system frees when its holder dies."""

import fcntl
import os
import time
from pathlib import Path
from weakref import WeakSet

_open_locks: WeakSet["FileLock"] = WeakSet()


class FileLock:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        _open_locks.add(self)

    def acquire(self, patience: float = 0.0) -> bool:
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.0005)
            else:
                return True

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()


def _close_inherited() -> None:
    """A child that a handler forks must not keep a dead parent's locks."""
    for lock in list(_open_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited)
