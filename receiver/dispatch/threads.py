"""The threads of an attempt: a plain handler's own, and those that it starts through asyncio.

A thread cannot be stopped. So an attempt has not ended while one is running, and its retry waits.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

# A thread's exception is passed as a value, since a future cannot hold a `StopIteration`.
_ValueOrError = tuple[Any, BaseException | None]

_running: ContextVar[set[asyncio.Future[Any]]] = ContextVar("threads of the attempt")


def collect() -> set[asyncio.Future[Any]]:
    """A set that has a future for each running thread of this asyncio task and its children."""
    _running.set(running := set[asyncio.Future[Any]]())
    return running


def call(name: str, function: Callable[[], Any]) -> asyncio.Future[_ValueOrError]:
    """Call a plain handler in a daemon thread, which unlike a pool's lets the process exit."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[_ValueOrError] = loop.create_future()
    context = copy_context()

    def report(result: _ValueOrError) -> None:
        thread.join()
        ended.set_result(result)

    def work() -> None:
        result: _ValueOrError
        try:
            result = context.run(function), None
        except BaseException as error:
            result = None, error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(report, result)

    thread = threading.Thread(target=work, name=f"receiver.handler.{name}", daemon=True)
    thread.start()
    _add(ended)
    return asyncio.shield(ended)


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Notice the threads that attempts start with `asyncio.to_thread` or `run_in_executor`.

    asyncio has no hook for that, and a default executor would miss a handler's own pools. So this
    wraps the loop's method. Outside an attempt, the wrapper changes nothing.
    """
    if getattr(loop.run_in_executor, "func", None) is not _run_in_executor:
        wrapper = partial(_run_in_executor, loop.run_in_executor)
        loop.run_in_executor = wrapper  # type: ignore[method-assign, assignment]


def _run_in_executor(
    submit: Callable[..., asyncio.Future[Any]],
    executor: Executor | None,
    func: Callable[..., Any],
    *args: Any,
) -> asyncio.Future[Any]:
    if _running.get(None) is None or not isinstance(executor, ThreadPoolExecutor | None):
        return submit(executor, func, *args)
    ended: Future[None] = Future()

    def work() -> Any:
        if not ended.set_running_or_notify_cancel():
            return None
        try:
            return func(*args)
        finally:
            ended.set_result(None)

    result = submit(executor, work)
    result.add_done_callback(lambda _: ended.cancel())  # which succeeds only if it has not begun
    _add(asyncio.wrap_future(ended))
    return result


def _add(thread: asyncio.Future[Any]) -> None:
    running = _running.get()
    running.add(thread)
    thread.add_done_callback(running.discard)
