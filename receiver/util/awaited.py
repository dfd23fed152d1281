"""Failing a handler that calls an async method of the app or the run, and never awaits it."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import CoroutineType, MethodType
from typing import Any, TypeVar, cast

from receiver.errors import ReceiverError

Call = Coroutine[Any, Any, Any]
Method = TypeVar("Method", bound=Callable[..., Call])

_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


def must_be_awaited(method: Method) -> Method:
    """Let `require_awaited` see the calls of an async method."""
    return cast(Method, _CheckedMethod(method))


@contextmanager
def require_awaited() -> Iterator[None]:
    """Raise at the end of the block if a call that it made, on any thread, was never started."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield
    finally:
        _calls.reset(token)
        forgotten = list(filter(_is_unstarted, calls))
        for call in forgotten:
            call.close()
    if forgotten:
        first = cast("CoroutineType[Any, Any, Any]", forgotten[0])
        owner, name = "run" if first.__qualname__.startswith("Run.") else "app", first.__name__
        raise ReceiverError(
            f"{owner}.{name} was not awaited, so it did nothing. Write "
            f"`await {owner}.{name}(...)`, or in a plain function `{owner}.sync.{name}(...)`"
        )


class _CheckedMethod:
    def __init__(self, method: Callable[..., Call]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Call]:
        if instance is None:
            return self._method
        bound = MethodType(self._method, instance)
        return update_wrapper(_Recorded(bound), bound)


class _Recorded(partial[Call]):
    """A partial, unlike a wrapping function, still passes `inspect.iscoroutinefunction`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Call:
        call = super().__call__(*args, **kwargs)
        if (calls := _calls.get()) is not None:
            while calls and not _is_unstarted(calls[-1]):
                del calls[-1]
            calls.append(call)
        return call


def _is_unstarted(call: Call) -> bool:
    return inspect.getcoroutinestate(call) == inspect.CORO_CREATED
