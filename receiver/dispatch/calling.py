"""Calling a handler, async or plain, within its timeout."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from receiver.dispatch.registry import Handler

_Returned = tuple[Any, BaseException | None]


class Call:
    """One call. A thread cannot be killed, so it may go on after `run` has raised."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self.thread: asyncio.Future[_Returned] | None = None

    async def run(self, arguments: dict[str, Any]) -> None:
        handler = self._handler
        deadline = asyncio.timeout(handler.timeout)
        try:
            async with deadline:
                if handler.is_async:
                    await handler.function(**arguments)
                    return
                self.thread = _in_thread(handler.name, lambda: handler.function(**arguments))
                result, error = await asyncio.shield(self.thread)
                if error is not None:
                    raise error
                if inspect.isawaitable(result):  # an async function behind a plain decorator
                    await result
        except TimeoutError as error:
            if deadline.expired():
                raise TimeoutError(f"it ran for more than {handler.timeout:g} s") from error
            raise

    @property
    def is_stuck(self) -> bool:
        return self.thread is not None and not self.thread.done()


def _in_thread(name: str, function: Callable[[], Any]) -> asyncio.Future[_Returned]:
    """A daemon thread, since a pool's would keep the process from ever exiting."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_Returned] = loop.create_future()
    context = contextvars.copy_context()

    def settle(returned: _Returned) -> None:
        thread.join()
        future.set_result(returned)

    def work() -> None:
        returned: _Returned
        try:
            returned = context.run(function), None
        except BaseException as error:
            returned = None, error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, returned)

    thread = threading.Thread(target=work, name=f"receiver.handler.{name}", daemon=True)
    thread.start()
    return future
