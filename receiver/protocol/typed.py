"""Converting between plain JSON and users' Structs, dataclasses and pydantic models."""

import dataclasses
import sys
from typing import Any, TypeVar

import msgspec

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext

T = TypeVar("T")


def to_json_value(value: object) -> Any:
    """A Struct, dataclass or pydantic model as plain JSON. None for any other object.

    The receiver's own `Part` is a Struct too, so check for that first.
    """
    kind = type(value)
    if not (
        isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(kind) or _is_pydantic(kind)
    ):
        return None
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_pydantic)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidPayload(f"{kind.__name__} cannot be written as JSON: {error}") from error


def from_json_value(value: Any, kind: type[T]) -> T:
    """Plain JSON as a `kind`, or raise `InvalidPayload` with the field that does not fit."""
    try:
        return msgspec.convert(
            _whole_floats_as_ints(value), kind, str_keys=True, dec_hook=_load_pydantic
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        name = kind.__name__ if isinstance(kind, type) else kind
        raise InvalidPayload(f"the answer does not fit {name}: {error}") from None


def _whole_floats_as_ints(value: Any) -> Any:
    """Protobuf has only doubles, so an agent's `7` arrives as `7.0`."""
    if isinstance(value, dict):
        return {key: _whole_floats_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_floats_as_ints(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if is_whole else value


def _is_pydantic(kind: object) -> bool:
    # pydantic is no dependency. Whoever has one of its models has imported it.
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _dump_pydantic(value: Any) -> Any:
    if not _is_pydantic(type(value)):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return value.model_dump(mode="json", by_alias=True)


def _load_pydantic(kind: Any, value: Any) -> Any:
    if not _is_pydantic(kind):
        raise NotImplementedError
    try:
        return kind.model_validate_json(jsontext.dumps(value))
    except sys.modules["pydantic"].ValidationError as error:
        # Its own text quotes the input, which must stay out of logs.
        problems = [
            f"{each['msg']} - at `{'.'.join(map(str, ('$', *each['loc'])))}`"
            for each in error.errors()
        ]
        raise ValueError("; ".join(problems)) from None
