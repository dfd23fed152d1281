"""Giving each reader of a cached task its own `data` and `metadata`, which it is free to change.

Copying every part for every reader would make a long stream's cost grow with its square. So the
sequences here copy an item only when it is first read. They are tuples, which msgspec can encode.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, SupportsIndex, TypeVar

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


class CopiedOnRead(tuple[T, ...]):
    """A tuple of shared items that hands out a copy of each, and the same copy every time."""

    _copy: Callable[[T], T]
    _copies: dict[int, T]

    def __new__(cls, shared: Iterable[T], copy: Callable[[T], T]) -> Self:
        self = super().__new__(cls, shared)
        self._copy, self._copies = copy, {}
        return self

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self[position] for position in range(len(self))[index])
        shared, position = super().__getitem__(index), int(index) % len(self)
        if position not in self._copies:
            self._copies[position] = self._copy(shared)
        return self._copies[position]

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    # A plain tuple's own versions of the following would hand out the shared items.

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return self[:] + other  # type: ignore[no-any-return]

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return other + self[:]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self[:],)


class AssembledParts(CopiedOnRead[Part]):
    """The parts of an assembled artifact, with their joined text."""

    text: str
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and self[:] == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other
