"""Giving each reader of a cached task its own `data` and `metadata`, which it is free to change.

Copying every part for every reader would make a long stream's cost grow with its square. So an
item is copied only when it is first read, and a sequence that no reader holds is used again.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NoReturn, SupportsIndex, TypeVar

from msgspec.structs import replace

from receiver.protocol.model import Message, Part, Status

T = TypeVar("T")


def copy_json(value: Any) -> Any:
    if type(value) is dict:
        return {key: copy_json(item) for key, item in value.items()}
    return [copy_json(item) for item in value] if type(value) is list else value


def copy_part(part: Part) -> Part:
    return replace(part, data=copy_json(part.data), metadata=copy_json(part.metadata))


def copy_message(message: Message) -> Message:
    parts = tuple(map(copy_part, message.parts))
    return replace(message, parts=parts, metadata=copy_json(message.metadata))


def copy_status(status: Status) -> Status:
    return replace(status, message=copy_message(status.message)) if status.message else status


class CopiedOnRead(list[T]):
    """A read-only sequence that hands out a copy of each item, and the same copy every time.

    It is a list only because msgspec encodes no other sequence that can grow.
    """

    text: str | None = None  # of an artifact's parts: their joined text

    def __init__(self, shared: Iterable[T], copy_item: Callable[[T], T]) -> None:
        super().__init__(shared)
        self._copy_item = copy_item
        self._copies: dict[int, T] = {}

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self[position] for position in range(len(self))[index])
        shared, position = super().__getitem__(index), int(index) % len(self)
        if position not in self._copies:
            self._copies[position] = self._copy_item(shared)
        return self._copies[position]

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    # A list's own versions of the following would hand out the shared items, or change them.

    def __reversed__(self) -> Iterator[T]:
        return map(self.__getitem__, reversed(range(len(self))))

    def __add__(self, other: Any) -> Any:
        return type(other)(self) + other if type(other) in (list, tuple) else (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return other + type(other)(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def copy(self) -> list[T]:
        return list(self)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a task's parts and history are read-only; change a list() of them")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = __mul__ = __rmul__ = _refuse


class GrowingSequence(Generic[T]):
    """Items that are only added to, of which each reader gets a `CopiedOnRead`."""

    def __init__(self, copy_item: Callable[[T], T]) -> None:
        self.items: list[T] = []
        self._copy_item = copy_item
        self._last = CopiedOnRead((), copy_item)
        self._never_shared = object()

    def for_reader(self) -> CopiedOnRead[T]:
        """The items so far. If the last reader has let go of its sequence, that is extended."""
        if sys.getrefcount(self._last) > sys.getrefcount(self._never_shared):
            self._last = CopiedOnRead(self.items, self._copy_item)
        else:
            self._last._copies = {}
            list.extend(self._last, self.items[len(self._last) :])
        return self._last
