"""One call of a handler, async or plain."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from receiver.dispatch.registry import Handler
from receiver.dispatch.run import Run, require_replies_sent

# A thread's exception is passed as a value, since a future cannot hold a `StopIteration`.
_ValueOrError = tuple[Any, BaseException | None]


class Call:
    """Starts a handler in a task of its own. A plain handler also gets a thread.

    A thread cannot be stopped. `cancel` then ends only the task, so that the event loop can close,
    and `wait` goes on until the thread has returned.
    """

    def __init__(self, handler: Handler, arguments: dict[str, Any], run: Run | None) -> None:
        self._thread_ended: asyncio.Future[_ValueOrError] | None = None
        self._task = asyncio.create_task(self._call(handler, arguments, run))

    @property
    def error(self) -> BaseException | None:
        """What the handler has raised, once the call has ended."""
        return asyncio.CancelledError() if self._task.cancelled() else self._task.result()

    def cancel(self) -> None:
        self._task.cancel()

    async def wait(self, timeout: float | None = None) -> bool:
        """Whether the call has ended within `timeout` seconds."""
        await asyncio.wait([self._task], timeout=timeout)
        if self._task.done() and self._thread_ended and not self._thread_ended.done():
            await asyncio.wait([self._thread_ended], timeout=timeout)  # the task was cancelled
        return self._task.done() and (self._thread_ended is None or self._thread_ended.done())

    async def _call(
        self, handler: Handler, arguments: dict[str, Any], run: Run | None
    ) -> BaseException | None:
        """Returns the handler's exception. Raised, a `SystemExit` would stop the event loop."""
        try:
            if handler.is_async:
                await handler.function(**arguments)
            else:
                self._thread_ended = _in_thread(
                    handler.name, partial(handler.function, **arguments)
                )
                returned, error = await asyncio.shield(self._thread_ended)
                if error is not None:
                    return error
                if inspect.isawaitable(returned):  # an async function behind a plain decorator
                    await returned
            if run is not None:
                require_replies_sent(run)
        except BaseException as error:
            return error
        return None


def _in_thread(name: str, function: Callable[[], Any]) -> asyncio.Future[_ValueOrError]:
    """Call `function` in a daemon thread, which unlike a pool's lets the process exit."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[_ValueOrError] = loop.create_future()
    context = contextvars.copy_context()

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
    return ended
