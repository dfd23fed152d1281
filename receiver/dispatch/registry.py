"""Registering handlers. A mistake fails here, not when the first update arrives."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Never, TypedDict, TypeVar, Unpack

from msgspec import Struct
from msgspec.structs import replace

from receiver.errors import SetupError
from receiver.ledger.runs.model import Subscription
from receiver.protocol.model import State

F = TypeVar("F", bound=Callable[..., Any])

_PARAMETERS = ("update", "task", "run", "resources")
_NAME = re.compile(r"[\w.:-]{1,200}")


class Options(TypedDict, total=False):
    name: str | None
    source: str | None
    max_attempts: int
    backoff: float
    timeout: float
    at_most_once: bool


class Handler(Struct, frozen=True, kw_only=True):
    function: Callable[..., Any]
    subscription: Subscription
    parameters: frozenset[str]
    is_async: bool
    max_attempts: int = 20
    backoff: float = 1.0
    timeout: float = 300.0
    at_most_once: bool = False

    @property
    def name(self) -> str:
        return self.subscription.name


class Router:
    """A set of handlers, for `Receiver.include`. Decorators return the function unchanged."""

    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        self._included_in: list[tuple[Router, str | None]] = []

    def on_status(
        self, *states: State | str, include_stale: bool = False, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """Handle status updates in these states, or in any if none is given."""
        _refuse_arguments("on_status", [each for each in states if callable(each)])
        return self._decorator(("status",), _states(states), include_stale, options)

    def on_artifact(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle each artifact, and each chunk of a streamed one."""
        _refuse_arguments("on_artifact", mistaken)
        return self._decorator(("artifact",), (), True, options)

    def on_message(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle messages that arrive by themselves, outside a status or a history."""
        _refuse_arguments("on_message", mistaken)
        return self._decorator(("message",), (), True, options)

    def on_update(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle every distinct update, stale ones too."""
        _refuse_arguments("on_update", mistaken)
        return self._decorator(("status", "artifact", "message"), (), True, options)

    def include(self, router: "Router", *, prefix: str | None = None) -> None:
        """Add the handlers of `router`, later ones too. A prefix makes `prefix.refund`."""
        if self._is_within(router):
            raise SetupError("a router cannot include itself, directly or through others")
        for handler in router.handlers.values():
            self._add(_prefixed(handler, prefix))
        router._included_in.append((self, prefix))

    def _is_within(self, router: "Router") -> bool:
        return self is router or any(outer._is_within(router) for outer, _ in self._included_in)

    def _decorator(
        self, kinds: Iterable[str], states: Iterable[str], include_stale: bool, options: Options
    ) -> Callable[[F], F]:
        def register(function: F) -> F:
            self._add(
                make_handler(
                    function, kinds=kinds, states=states, include_stale=include_stale, **options
                )
            )
            return function

        return register

    def _add(self, handler: Handler) -> None:
        if handler.name in self.handlers:
            raise SetupError(f"two handlers are named {handler.name}; give one of them name=...")
        for outer, prefix in self._included_in:
            outer._add(_prefixed(handler, prefix))
        self.handlers[handler.name] = handler


def make_handler(
    function: Callable[..., Any],
    *,
    kinds: Iterable[str],
    states: Iterable[str] | None = None,
    include_stale: bool = True,
    **options: Unpack[Options],
) -> Handler:
    name = _name(options.pop("name", None) or getattr(function, "__name__", repr(function)))
    subscription = Subscription(
        name=name,
        kinds=frozenset(kinds),
        states=_states(states or ()),
        source=options.pop("source", None),
        include_stale=include_stale,
    )
    given: dict[str, Any] = dict(options)
    if unknown := given.keys() - Options.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise SetupError(f"handler {name}: there is no option {min(unknown)}; there are {known}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SetupError(f"handler {name}: it yields, so calling it would run none of its code")
    handler = Handler(
        function=function,
        subscription=subscription,
        parameters=_parameters(name, function),
        is_async=inspect.iscoroutinefunction(function),
        **given,
    )
    if type(handler.max_attempts) is not int or not 1 <= handler.max_attempts < 2**63:
        raise SetupError(f"handler {name}: max_attempts must be a whole number, 1 or more")
    if not (_is_number(handler.backoff) and handler.backoff >= 0):
        raise SetupError(f"handler {name}: backoff must be a number of seconds, 0 or more")
    if not (_is_number(handler.timeout) and handler.timeout > 0):
        raise SetupError(f"handler {name}: timeout must be a number of seconds, more than 0")
    return replace(handler, at_most_once=bool(handler.at_most_once))


def _prefixed(handler: Handler, prefix: str | None) -> Handler:
    name = _name(f"{prefix}.{handler.name}") if prefix else handler.name
    return replace(handler, subscription=replace(handler.subscription, name=name))


def _refuse_arguments(decorator: str, given: Sequence[object]) -> None:
    if given and callable(given[0]):
        raise SetupError(f"{decorator} needs its parentheses: write @app.{decorator}()")
    if given:
        raise SetupError(f"{decorator} takes options by name only, not {given[0]!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{name!r} cannot name a handler; pass name=... with letters, digits and _ . : -"
        )
    return name


def _states(states: Iterable[str]) -> frozenset[str]:
    for state in states:
        if state not in tuple(State):
            raise SetupError(f"{state!r} is not a state; the states are {', '.join(State)}")
    return frozenset(State(state).value for state in states)


def _parameters(name: str, function: Callable[..., Any]) -> frozenset[str]:
    bound = function.keywords if isinstance(function, partial) else {}
    open_ones = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    for each in open_ones:
        if each.name not in _PARAMETERS:
            raise SetupError(
                f"handler {name}: cannot fill the parameter {each.name}; a handler may ask for "
                f"{', '.join(_PARAMETERS)}. Bind any other with functools.partial"
            )
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise SetupError(f"handler {name}: {each.name} is passed by name, so drop its / or *")
    return frozenset(each.name for each in open_ones)
