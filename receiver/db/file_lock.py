"""A lock that the operating system frees when its holder dies."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from receiver.errors import LedgerUnavailable
from receiver.util.forks import keep_from_children


class FileLock:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        keep_from_children(self._file.fileno())

    def acquire(self, timeout: float = 0.0, *, shared: bool = False) -> bool:
        deadline = time.monotonic() + timeout
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        while True:
            try:
                fcntl.flock(self._file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.0005)
            else:
                return True

    @contextmanager
    def holding(self, timeout: float) -> Iterator[None]:
        if not self.acquire(timeout):
            raise LedgerUnavailable("another process holds the ledger's write lock")
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()


class FileRoles:
    """`Roles` for SQLite: a lock file for each role, in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, FileLock] = {}

    async def hold(self, name: str) -> bool:
        if name not in self._held:
            try:
                self._folder.mkdir(exist_ok=True)
                lock = FileLock(self._folder / name)
            except OSError as error:
                raise LedgerUnavailable(f"cannot lock {self._folder / name}: {error}") from None
            if lock.acquire():
                self._held[name] = lock
            else:
                lock.close()
        return name in self._held

    async def release(self, name: str) -> None:
        if lock := self._held.pop(name, None):
            lock.close()

    def is_held(self, name: str) -> bool:
        """Whether any process holds the role."""
        if name in self._held:
            return True
        try:
            with (self._folder / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        except OSError as error:
            raise LedgerUnavailable(f"cannot test {self._folder / name}: {error}") from None
        return False

    def names(self, prefix: str) -> list[str]:
        """The roles with this prefix that are held, or once were."""
        return [path.name for path in self._folder.glob(f"{prefix}*")]

    def remove(self, name: str) -> None:
        """Delete the file of a role that nobody will ever take again."""
        with suppress(OSError):
            (self._folder / name).unlink()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
