"""Running plain handlers on a synchronous test's thread, where they see its transaction."""

import asyncio
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from receiver.dispatch.django import with_django_connections
from receiver.dispatch.registry import Handler

# An exception is passed as a value, since an asyncio future cannot hold a `StopIteration`.
_Outcome = Future[tuple[Any, BaseException | None]]


class CallingThread:
    """Handlers wait here until a thread is in `run_handlers_until`. They run one at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Callable[[], Any], _Outcome]] = deque()
        self._one_is_running = False

    def adapt(self, handler: Handler) -> Handler:
        async def call(**arguments: Any) -> None:
            outcome: _Outcome = Future()
            function = partial(contextvars.copy_context().run, handler.function, **arguments)
            with self._changed:
                self._waiting.append((function, outcome))
                self._changed.notify_all()
            returned, error = await asyncio.wrap_future(outcome)
            if error is not None:
                raise error
            if inspect.isawaitable(returned):  # an async function behind a plain decorator
                await returned

        if handler.is_async:
            return with_django_connections(handler)
        return replace(handler, function=call, is_async=True)

    def run_handlers_until(self, call: Future[Any]) -> None:
        call.add_done_callback(lambda _: self._wake())
        while True:
            with self._changed:
                while not (call.done() or (self._waiting and not self._one_is_running)):
                    self._changed.wait()
                if call.done():
                    return
                function, outcome = self._waiting.popleft()
                self._one_is_running = True
            try:
                if outcome.set_running_or_notify_cancel():
                    outcome.set_result((function(), None))
            except BaseException as error:
                outcome.set_result((None, error))
            finally:
                self._one_is_running = False
                self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
