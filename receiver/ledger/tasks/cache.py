"""Keeping the tasks that are in use assembled, so that a load costs only what has come since."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")

_MAX_BYTES = 128 * 2**20
_MAX_IDLE = 60.0  # seconds for which an unfinished task is kept without a load
_MAX_ENDED = 64  # ended tasks are loaded by a few handlers, and then never again
_MAX_ENDED_BYTES = 16 * 2**20


class _Entry(Struct, Generic[T], frozen=True, kw_only=True):
    value: T
    size: int
    used_at: float


class _Entries(Generic[T]):
    """From the least to the most recently used."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[str, _Entry[T]] = OrderedDict()
        self.size = 0

    def add(self, key: str, entry: _Entry[T]) -> None:
        self.by_key[key] = entry
        self.size += entry.size

    def pop(self, key: str) -> _Entry[T] | None:
        entry = self.by_key.pop(key, None)
        self.size -= entry.size if entry else 0
        return entry

    def oldest(self) -> _Entry[T]:
        return next(iter(self.by_key.values()))

    def drop(self, *, newest: bool) -> None:
        self.size -= self.by_key.popitem(last=newest)[1].size


class TaskCache(Generic[T]):
    def __init__(
        self, max_bytes: int = _MAX_BYTES, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes = max_bytes
        self._now = now
        self._unfinished: _Entries[T] = _Entries()
        self._ended: _Entries[T] = _Entries()

    def take(self, key: str) -> T | None:
        """Remove a task and return it, so that a load that fails halfway leaves nothing behind."""
        entry = self._unfinished.pop(key) or self._ended.pop(key)
        return entry.value if entry else None

    def put(self, key: str, value: T, *, size: int, ended: bool) -> None:
        """Keep a task that was taken, or was not there. The last one is kept however large."""
        now, unfinished, others = self._now(), self._unfinished, self._ended
        while unfinished.by_key and unfinished.oldest().used_at < now - _MAX_IDLE:
            unfinished.drop(newest=False)
        if ended:
            while others.by_key and (
                len(others.by_key) >= _MAX_ENDED or others.size + size > _MAX_ENDED_BYTES
            ):
                others.drop(newest=False)
        else:
            # Streaming tasks take turns, so the oldest is the next to be needed. Dropping it would
            # make every load miss. This way, only the share that does not fit misses.
            while unfinished.by_key and unfinished.size + size > self._max_bytes:
                unfinished.drop(newest=True)
        (others if ended else unfinished).add(key, _Entry(value=value, size=size, used_at=now))
