"""Registering handlers. A mistake fails here, not when the first update arrives."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Never, TypedDict, TypeVar, Unpack

from msgspec import Struct
from msgspec.structs import replace

from receiver.errors import SetupError
from receiver.ledger.runs.model import Policy
from receiver.ledger.tasks.notice import NOTICES, NoticeKind
from receiver.protocol.model import State
from receiver.settings import values

F = TypeVar("F", bound=Callable[..., Any])

UPDATE_KINDS = ("status", "artifact", "message")
_NAME = re.compile(r"[\w.:-]{1,200}")


class Options(TypedDict, total=False):
    """The options of every decorator. `Router` describes them."""

    name: str | None
    source: str | None
    topic: str | None
    max_attempts: int
    backoff: float
    timeout: float
    at_most_once: bool
    concurrency: int | None
    rate: str | None


class Handler(Struct, frozen=True, kw_only=True):
    function: Callable[..., Any]
    policy: Policy
    parameters: frozenset[str]
    is_async: bool

    @property
    def name(self) -> str:
        return self.policy.name


class Router:
    """A set of handlers, for `Receiver.include`. Decorators return the function unchanged.

    Each decorator takes these options:

    - `name`: what the ledger knows it by, in place of the function's name.
    - `source`, `topic`: handle only such tasks.
    - `max_attempts` (20), `backoff` (1 s, doubling), `timeout` (300 s): how failures are retried.
    - `at_most_once`: after a failure or a crash, wait for an operator instead of retrying.
    - `concurrency`, `rate` (such as "5/s"): limits on its attempts.
    """

    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        self._included_in: list[tuple[Router, str | None]] = []

    def on_status(
        self, *states: State | str, include_stale: bool = False, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """Handle status updates in these states, or in all. Stale ones need `include_stale`.

        The handler may ask by name for `update`, `task`, `run` and `resources`. A status is stale
        if it has arrived after a newer one.
        """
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
        return self._decorator(UPDATE_KINDS, (), True, options)

    def on_overdue(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle, once, a task that has missed its deadline, or is gone or too large.

        The handler may ask for `task`, `run` and `resources`. The task is not cancelled for you.
        """
        _refuse_arguments("on_overdue", mistaken)
        return self._decorator(("overdue",), (), True, options)

    def on_failure(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle each time that another handler's run becomes `failed`, `rejected` or `held`.

        The handler may ask for `failure`, `task`, `run` and `resources`.
        """
        _refuse_arguments("on_failure", mistaken)
        return self._decorator(("failure",), (), True, options)

    def on_send_failure(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle, once, a send that no caller waits for and that is `refused` or stays `unsure`.

        The handler may ask for `send`, `run` and `resources`.
        """
        _refuse_arguments("on_send_failure", mistaken)
        return self._decorator(("send_failure",), (), True, options)

    def on_batch_done(self, *mistaken: Never, **options: Unpack[Options]) -> Callable[[F], F]:
        """Handle, once, a batch of sends whose items are all settled.

        The handler may ask for `batch`, `run` and `resources`.
        """
        _refuse_arguments("on_batch_done", mistaken)
        return self._decorator(("batch",), (), True, options)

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


def app_name(given: str | None, module: Mapping[str, Any]) -> str:
    """The name that is given, or "MODULE in FOLDER" for the module with these globals."""
    if given is not None:
        if not (isinstance(given, str) and _NAME.fullmatch(given)):
            raise SetupError(f"{given!r} cannot name an app; use letters, digits and _ . : -")
        return given
    name: str = getattr(module.get("__spec__"), "name", None) or module.get("__name__", "__main__")
    file = Path(module.get("__file__", "__main__")).absolute()
    if name in ("__main__", "__mp_main__"):  # it was started as a script
        name = file.stem
    return f"{name} in {file.parent}"


def make_handler(
    function: Callable[..., Any],
    *,
    kinds: Iterable[str],
    states: Iterable[str] = (),
    include_stale: bool = True,
    **options: Unpack[Options],
) -> Handler:
    name = _name(options.pop("name", None) or getattr(function, "__name__", repr(function)))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SetupError(f"handler {name}: it yields, so calling it would run none of its code")
    kinds = frozenset(kinds)
    parameters = _parameters(name, function, kinds)
    policy = Policy(
        name=name,
        kinds=kinds,
        states=_states(states),
        include_stale=include_stale,
        needs_update=bool(parameters - {"task", "run", "resources"}),
        **{option: _option(name, option, value) for option, value in options.items()},
    )
    return Handler(
        function=function,
        policy=policy,
        parameters=parameters,
        is_async=inspect.iscoroutinefunction(function),
    )


def _option(handler: str, option: str, value: Any) -> Any:
    """An option's value as a `Policy` holds it."""
    is_count = type(value) is int and 1 <= value < 2**63
    is_number = isinstance(value, int | float) and math.isfinite(value)
    match option:
        case "at_most_once":
            return bool(value)
        case "source" | "topic" | "concurrency" | "rate" if value is None:
            return None
        case "source" | "topic":
            valid, expected = isinstance(value, str) and value != "", "text that is not empty"
        case "max_attempts" | "concurrency":
            valid, expected = is_count, "a whole number, 1 or more"
        case "backoff":
            valid, expected = is_number and value >= 0, "a number of seconds, 0 or more"
        case "timeout":
            valid, expected = is_number and value > 0, "a number of seconds, more than 0"
        case "rate":
            try:
                return values.rate(value)
            except ValueError as error:
                valid, expected = False, str(error)
        case _:
            known = ", ".join(sorted(Options.__optional_keys__))
            raise SetupError(f"handler {handler}: there is no option {option}; there are {known}")
    if not valid:
        raise SetupError(f"handler {handler}: {option} must be {expected}")
    return float(value) if option in ("backoff", "timeout") else value


def _prefixed(handler: Handler, prefix: str | None) -> Handler:
    name = _name(f"{prefix}.{handler.name}") if prefix else handler.name
    return replace(handler, policy=replace(handler.policy, name=name))


def _refuse_arguments(decorator: str, given: Sequence[object]) -> None:
    if given and callable(given[0]):
        raise SetupError(f"{decorator} needs its parentheses: write @app.{decorator}()")
    if given:
        raise SetupError(f"{decorator} takes options by name only, not {given[0]!r}")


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


def _parameters(name: str, function: Callable[..., Any], kinds: frozenset[str]) -> frozenset[str]:
    subjects = [NOTICES.get(kind, NoticeKind("update")) for kind in kinds]
    offered = sorted({each.parameter for each in subjects if each.parameter})
    offered += ["task"] * any(each.has_task for each in subjects) + ["run", "resources"]
    bound = function.keywords if isinstance(function, partial) else {}
    open_ones = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    for each in open_ones:
        if each.name not in offered:
            raise SetupError(
                f"handler {name}: cannot fill the parameter {each.name}; this handler may ask for "
                f"{', '.join(offered)}. Bind any other with functools.partial"
            )
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise SetupError(f"handler {name}: {each.name} is passed by name, so drop its / or *")
    return frozenset(each.name for each in open_ones)
