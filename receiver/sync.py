"""Calling async methods from synchronous code: what `app.sync` and its like are made of."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import aclosing
from functools import wraps
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar, cast
from weakref import WeakSet

from receiver.errors import LedgerUnavailable, ReceiverError

P = ParamSpec("P")
T = TypeVar("T")
Submit = Callable[[Coroutine[Any, Any, Any]], Future[Any]]

_WAIT_BEFORE_FORK = 1.0  # seconds that a fork waits for other threads' calls


class Sync:
    """The base of `app.sync`, `run.sync` and `harness.sync`. `submit` starts a call on a loop."""

    def __init__(self, target: object, name: str, submit: Submit) -> None:
        self._target = target
        self._name = name
        self._submit = submit

    def _method(self, name: str) -> Any:
        if is_loop_running():
            raise ReceiverError(
                f"{self._name}.sync.{name} would block the event loop that runs on this thread. "
                f"In async code, use {self._name}.{name}"
            )
        return getattr(self._target, name)

    def _block(self, name: str, call: Future[Any]) -> None:
        """What the caller's thread does while it waits for a call of the method `name`."""

    def _result(self, name: str, call: Future[T]) -> T:
        try:
            self._block(name, call)
            return call.result()
        except CancelledError:
            raise LedgerUnavailable("the receiver has stopped") from None
        finally:
            call.cancel()  # as after Ctrl-C


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The method of a `Sync` that calls its target's `method`, and waits for the result."""
    name = method.__name__

    @wraps(method)
    def call(self: Sync, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._result(name, self._submit(self._method(name)(*args, **kwargs)))

    return call


def blocking_iterator(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    """As `blocking`, for a method that returns an async generator."""
    name = method.__name__

    def iterate(self: Sync, items: AsyncIterator[T]) -> Iterator[T]:
        handed: SimpleQueue[tuple[T, Future[None]] | None] = SimpleQueue()

        async def hand_over() -> None:
            async with aclosing(cast(AsyncGenerator[T, None], items)):
                async for item in items:
                    taken: Future[None] = Future()
                    taken.set_running_or_notify_cancel()  # so that only its taker ends it
                    handed.put((item, taken))
                    await asyncio.wrap_future(taken)

        whole = self._submit(hand_over())
        whole.add_done_callback(lambda _: handed.put(None))
        try:
            while pair := handed.get():
                yield pair[0]
                pair[1].set_result(None)
            self._result(name, whole)
        finally:
            whole.cancel()

    @wraps(method)
    def call(self: Sync, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return iterate(self, self._method(name)(*args, **kwargs))

    return call


def is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class LoopThread:
    """An event loop on a thread of its own, which the first call starts.

    It stops when the program exits, and before a fork, since a child can use neither its parent's
    threads nor its connections. The next call starts it again, and a child makes one of its own.
    `close` is awaited at each stop.
    """

    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._close = close
        self._pid = os.getpid()
        self._lock = threading.RLock()  # held while the thread starts or stops, and during a fork
        self._thread: threading.Thread | None = None
        self._calls: set[Future[Any]] = set()
        _loop_threads.add(self)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._thread is None:
                self._start()
            future = asyncio.run_coroutine_threadsafe(call, self._loop)
            self._calls.add(future)
            future.add_done_callback(self._calls.discard)
            return future

    def stop(self) -> None:
        """Cancel the calls under way, and wait until the thread has ended."""
        with self._lock:
            if self._thread is not None:
                for call in self._calls.copy():
                    call.cancel()
                self._loop.call_soon_threadsafe(self._stop_requested.set)
                self._thread.join()
                self._thread = None

    def _start(self) -> None:
        self._loop = loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        loop.set_default_executor(_DaemonThreads())

        async def serve() -> None:
            await self._stop_requested.wait()
            await self._close()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(serve())

        self._thread = threading.Thread(target=run, name="receiver.sync", daemon=True)
        self._thread.start()

    def _pause_for_fork(self) -> None:
        self._lock.acquire()
        if not self.is_current and not wait(self._calls.copy(), _WAIT_BEFORE_FORK).not_done:
            self.stop()


class _DaemonThreads(ThreadPoolExecutor):
    """A pool refuses work once the main thread has ended, while other threads may still call."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="receiver.sync.job", daemon=True).start()
        return future


_loop_threads: WeakSet[LoopThread] = WeakSet()
_forking = threading.local()  # `paused`: the loop threads that this thread's fork has paused


def _of_this_process() -> list[LoopThread]:
    return [each for each in list(_loop_threads) if each._pid == os.getpid()]


def _before_fork() -> None:
    _forking.paused = []
    for each in _of_this_process():
        _forking.paused.append(each)
        each._pause_for_fork()


def _after_fork() -> None:
    while _forking.paused:
        _forking.paused.pop()._lock.release()


def _stop_all() -> None:
    for each in _of_this_process():
        each.stop()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
atexit.register(_stop_all)
