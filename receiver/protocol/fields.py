"""Reading one field of a body, in any of its spellings. Errors give the field's path."""

import re
from base64 import b64decode
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from receiver.errors import InvalidPayload
from receiver.protocol.model import Json, State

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
_ROLES: dict[object, str] = {1: "user", 2: "agent", "user": "user", "agent": "agent"}
_CAMEL_CASE = {
    re.sub("[A-Z]", r"_\g<0>", name).lower(): name
    for name in (
        "artifactId",
        "artifactUpdate",
        "contextId",
        "fileWithBytes",
        "fileWithUri",
        "lastChunk",
        "mediaType",
        "messageId",
        "mimeType",
        "referenceTaskIds",
        "statusUpdate",
        "taskId",
    )
}
_is_camel_case = _CAMEL_CASE.keys().isdisjoint
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \r\n=")


class Fields:
    """A JSON object and the path that leads to it. `null` counts as absent."""

    __slots__ = ("_max_id_length", "_path", "any")

    def __init__(self, values: Any, path: str, max_id_length: int) -> None:
        if type(values) is not dict:
            raise _wrong_type(path.rstrip(".") or "the body", dict, values)
        if not _is_camel_case(values):
            values = {_CAMEL_CASE.get(k, k): v for k, v in values.items() if v is not None}
        self.any: Callable[[str], Any] = values.get
        self._path = path
        self._max_id_length = max_id_length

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
        return Fields(value, f"{self._path}{name}.", self._max_id_length)

    def children(self, name: str) -> list["Fields"]:
        return [
            Fields(item, f"{self._path}{name}[{index}].", self._max_id_length)
            for index, item in enumerate(self.get(name, list) or ())
        ]

    def strings(self, name: str) -> tuple[str, ...]:
        if self.any(name) is None:
            return ()
        items = self.get(name, list) or ()
        for index, item in enumerate(items):
            if type(item) is not str:
                raise _wrong_type(f"{self._path}{name}[{index}]", str, item)
        return tuple(items)

    def optional_id(self, name: str) -> str | None:
        value = self.get(name, str)
        if value and len(value) > self._max_id_length:
            raise self.error(name, f"is longer than {self._max_id_length} characters")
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
        value = self.any("generation")
        if value is None:
            return 0
        if type(value) is str and re.fullmatch("[0-9]{1,19}", value):
            value = int(value)
        if type(value) not in (int, float) or not 0 <= value < 2**63 or value % 1:
            raise self.error("generation", "must be a whole number from 0 to 2^63 - 1")
        return int(value)

    def state(self) -> State:
        value = self._enum("state")
        state = _STATES.get(value)
        if state is None and isinstance(value, str):
            state = _STATES.get(value.lower().removeprefix("task_state_").replace("_", "-"))
        return state or State.UNKNOWN

    def role(self) -> str:
        value = self._enum("role")
        if isinstance(value, str):
            value = value.lower().removeprefix("role_")
        return _ROLES.get(value, "unspecified")

    def timestamp(self) -> datetime | None:
        try:
            moment = datetime.fromisoformat(self.any("timestamp").upper())
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        except (AttributeError, ValueError, OverflowError):
            return None

    def _enum(self, name: str) -> object:
        value = self.any(name)
        if value is None or type(value) in (str, int, float):
            return value
        raise _wrong_type(self._path + name, str, value)


def _wrong_type(path: str, expected: type, value: object) -> InvalidPayload:
    found = _TYPE_NAMES.get(type(value), type(value).__name__)
    return InvalidPayload(f"{path} must be {_TYPE_NAMES[expected]}, not {found}")
