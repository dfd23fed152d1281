"""A SQLite connection on a thread of its own.

A call changes threads once for a whole transaction, where aiosqlite would for each statement.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from receiver.db.sqlite_transaction import SqliteTransaction, connect

T = TypeVar("T")
_Job = tuple[Callable[[SqliteTransaction], Any], asyncio.Future[Any]]


class SqliteThread:
    def __init__(self, path: Path, mode: str) -> None:
        self._transaction = SqliteTransaction(connect(path, mode))
        self._callbacks: list[Callable[[], object]] = []
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        # A daemon, since a second Ctrl-C must not leave the process waiting for it.
        self._thread = threading.Thread(target=self._serve, name="receiver.sqlite", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[SqliteTransaction], T]) -> asyncio.Future[T]:
        """Queue a function. It runs even if the future is cancelled."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((function, future))
        return future

    def call_on_loop(self, callback: Callable[[], object]) -> None:
        """For the running function: call this with its answer, so that the loop wakes only once."""
        self._callbacks.append(callback)

    async def close(self) -> None:
        closed = self.call(lambda tx: tx.connection.close())
        self._jobs.put(None)
        await closed
        self._thread.join(1)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._run(*job)
            del job  # so that an idle thread keeps no result in memory

    def _run(self, function: Callable[[SqliteTransaction], T], future: asyncio.Future[T]) -> None:
        try:
            self._answer(future, future.set_result, function(self._transaction))
        except BaseException as error:
            self._answer(future, future.set_exception, error)

    def _answer(self, future: asyncio.Future[Any], setter: Callable[[T], None], value: T) -> None:
        callbacks, self._callbacks = self._callbacks, []

        def resolve() -> None:
            if not future.cancelled():
                setter(value)
            for callback in callbacks:
                callback()

        with suppress(RuntimeError):  # the loop is closed
            future.get_loop().call_soon_threadsafe(resolve)
