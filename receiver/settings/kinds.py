"""`Read[float, values.period]`: a setting's type, with the function that reads its value.

A type checker sees `Annotated`, and so a float. `msgspec.convert` sees a class that it does not
know, and so hands the value to its `dec_hook`, which calls the function.
"""

from enum import Enum, auto
from typing import TYPE_CHECKING

from receiver.settings.values import Reader

__all__ = ["Kind", "Mark", "Read"]


class Mark(Enum):
    """What may follow the function in `Read[...]`."""

    SECRET = auto()  # may be written "env:NAME"
    PATH = auto()  # in receiver.toml, relative to that file
    FROM_FILE = auto()  # may be written "file:PATH", which is kept with an absolute path
    LIST = auto()  # the function reads each item, and one item needs no brackets
    NOT_EMPTY = auto()
    HEADERS = auto()  # the function reads each value of a table of HTTP headers


class Kind(type):
    read: Reader
    marks: tuple[Mark, ...]

    def __instancecheck__(cls, value: object) -> bool:
        """msgspec checks what the hook returns, which is a plain number, text or tuple."""
        return True


if TYPE_CHECKING:
    from typing import Annotated as Read
else:

    class Read:
        def __class_getitem__(cls, arguments):
            _, read, *marks = arguments
            return Kind("Setting", (), {"read": staticmethod(read), "marks": tuple(marks)})
