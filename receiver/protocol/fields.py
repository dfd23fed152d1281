"""Reading one field of a body, in any of its spellings. Errors give the field's path."""

import re
from base64 import b64decode
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from receiver.errors import InvalidPayload
from receiver.protocol.model import Json, State
from receiver.protocol.timestamps import is_calendar_time, parse_time

T = TypeVar("T")

_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    dict: "an object",
    list: "an array",
    bool: "true or false",
    int: "a number",
    float: "a number",
    type(None): "null",
}
_NUMBERED_STATES = (
    "unknown submitted working completed failed canceled input-required rejected auth-required"
)
_STATES: dict[object, State] = {
    **{number: State(name) for number, name in enumerate(_NUMBERED_STATES.split())},
    **{state.value: state for state in State},
    **{f"TASK_STATE_{state.name}": state for state in State},
    "cancelled": State.CANCELED,
}
_NOT_LETTERS = re.compile("[^a-z]")
_STATES_BY_LETTERS = {_NOT_LETTERS.sub("", state): state for state in State}
_STATES_BY_LETTERS["cancelled"] = State.CANCELED
_ROLES: dict[object, str] = {1: "user", 2: "agent", "user": "user", "agent": "agent"}
_ROLES |= {"ROLE_USER": "user", "ROLE_AGENT": "agent"}
_LONG_NAMES = (
    "artifactId artifactUpdate contextId fileWithBytes fileWithUri lastChunk mediaType messageId "
    "mimeType referenceTaskIds sessionId statusUpdate taskId"
)
_CAMEL_CASE = {re.sub("[A-Z]", r"_\g<0>", name).lower(): name for name in _LONG_NAMES.split()}
_is_camel_case = _CAMEL_CASE.keys().isdisjoint
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \r\n=")


class Reading:
    """The reading of one body.

    Ledgers of the first format misread some bodies, such as a state in camel case, and hold keys
    of those misreadings. So the decoder can still read a body without the corrections.
    """

    __slots__ = ("_correct", "has_corrected", "max_id_length", "unrecognised_parts")

    def __init__(self, max_id_length: int, correct: bool = True) -> None:
        self.max_id_length = max_id_length
        self._correct = correct
        self.has_corrected = False
        self.unrecognised_parts = 0

    def corrects(self) -> bool:
        """Call it where the first format misread the body. Returns whether to read it rightly."""
        self.has_corrected = self._correct
        return self._correct


class Fields:
    """A JSON object and the path that leads to it. `null` counts as absent."""

    __slots__ = ("_path", "any", "reading", "values")

    def __init__(self, values: Any, path: str, reading: Reading) -> None:
        if type(values) is not dict:
            raise _wrong_type(path.rstrip(".") or "the body", dict, values)
        self.values: Json = values  # as the sender wrote them
        if not _is_camel_case(values):
            values = {_CAMEL_CASE.get(k, k): v for k, v in values.items() if v is not None}
        self.any: Callable[[str], Any] = values.get
        self._path = path
        self.reading = reading

    def error(self, name: str, problem: str) -> InvalidPayload:
        return InvalidPayload(f"{self._path}{name} {problem}")

    def has(self, name: str) -> bool:
        return self.any(name) is not None

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.any(name)
        if value is None or type(value) is kind:
            return value
        raise _wrong_type(self._path + name, kind, value)

    def child(self, name: str) -> "Fields":
        value = self.any(name)
        if value is None:
            raise self.error(name, "is missing")
        return Fields(value, f"{self._path}{name}.", self.reading)

    def children(self, name: str) -> list["Fields"]:
        if not (items := self.get(name, list)):
            return []
        return [
            Fields(item, f"{self._path}{name}[{index}].", self.reading)
            for index, item in enumerate(items)
        ]

    def strings(self, name: str) -> tuple[str, ...]:
        if self.any(name) is None:
            return ()
        items = self.get(name, list) or ()
        for index, item in enumerate(items):
            if type(item) is not str:
                raise _wrong_type(f"{self._path}{name}[{index}]", str, item)
        return tuple(items)

    def string(self, name: str) -> str | None:
        """The value if it is a string that is not empty. Any other counts as absent."""
        value = self.any(name)
        return value if value and type(value) is str else None

    def flag(self, name: str) -> bool | None:
        """The value if it is true or false. Any other counts as absent."""
        value = self.any(name)
        return value if type(value) is bool else None

    def optional_id(self, name: str) -> str | None:
        value = self.any(name)
        if value is None:
            return None
        if type(value) is not str:
            raise _wrong_type(self._path + name, str, value)
        if len(value) > self.reading.max_id_length:
            raise self.error(name, f"is longer than {self.reading.max_id_length} characters")
        return value or None

    def id(self, name: str) -> str:
        value = self.optional_id(name)
        if value is None:
            raise self.error(name, "is missing")
        return value

    def base64(self, name: str) -> bytes | None:
        text = self.get(name, str)
        if text is None:
            return None
        try:
            return b64decode(
                (text := text.translate(_FROM_URL_SAFE)) + "=" * (-len(text) % 4), validate=True
            )
        except ValueError:
            raise self.error(name, "is not base64") from None

    def metadata(self) -> Json:
        return {} if self.any("metadata") is None else self.get("metadata", dict) or {}

    def generation(self) -> int:
        return 0 if self.any("generation") is None else self.whole_number("generation")

    def whole_number(self, name: str) -> int:
        value = self.any(name)
        if type(value) is str and re.fullmatch("[0-9]{1,19}", value):
            value = int(value)
        if type(value) not in (int, float) or not 0 <= value < 2**63 or value % 1:
            raise self.error(name, "must be a whole number from 0 to 2^63 - 1")
        return int(value)

    def state(self) -> State:
        value = self._enum("state")
        state = _STATES.get(value)
        if state is None and isinstance(value, str):
            name = value.lower()
            state = _STATES.get(name.removeprefix("task_state_").replace("_", "-"))
            loose = _STATES_BY_LETTERS.get(_NOT_LETTERS.sub("", name).removeprefix("taskstate"))
            if state is None and loose and self.reading.corrects():
                return loose
        return state or State.UNKNOWN

    def role(self) -> str:
        value = self._enum("role")
        if isinstance(value, str) and value not in _ROLES:
            value = value.lower().removeprefix("role_")
        return _ROLES.get(value, "unspecified")

    def timestamp(self) -> datetime | None:
        text = self.any("timestamp")
        moment = parse_time(text) if type(text) is str else None
        if moment and not is_calendar_time(moment, text) and self.reading.corrects():
            return None
        return moment

    def _enum(self, name: str) -> object:
        value = self.any(name)
        if value is None or type(value) in (str, int, float):
            return value
        raise _wrong_type(self._path + name, str, value)


def _wrong_type(path: str, expected: type, value: object) -> InvalidPayload:
    found = _TYPE_NAMES.get(type(value), type(value).__name__)
    return InvalidPayload(f"{path} must be {_TYPE_NAMES[expected]}, not {found}")
