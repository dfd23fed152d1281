"""JSON in and out, for anything that may hold a sender's text.

msgspec is fast but refuses lone surrogates, which senders do send. For those, the standard library
reads or writes the text, and msgspec still gives the values their form.
"""

import json
import math
from typing import Any

import msgspec

from receiver.errors import InvalidPayload

_BOM = b"\xef\xbb\xbf"
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def loads(body: bytes | str, max_depth: int = 100) -> Any:
    """Parse a body from outside, or raise `InvalidPayload` with the cause."""
    if isinstance(body, str):
        body = body.encode("utf-8", "surrogatepass")
    body = body.removeprefix(_BOM)
    try:
        value = parse(body)
        too_deep = body.count(b"{") + body.count(b"[") > max_depth and _deeper(value, max_depth)
    except RecursionError:
        too_deep = True
    except UnicodeDecodeError as error:
        raise InvalidPayload(f"the body is not UTF-8 (byte {error.start})") from None
    except ValueError as error:
        cause = f"is not JSON: {error}" if body.strip() else "is empty"
        raise InvalidPayload(f"the body {cause}") from None
    if too_deep:
        raise InvalidPayload(f"the body is nested deeper than {max_depth} levels")
    return value


def parse(text: bytes | str) -> Any:
    """Parse JSON without limits, such as what `dumps` wrote."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError):
        if isinstance(text, bytes):
            text = text.decode("utf-8", "surrogatepass")
        return json.loads(text, parse_constant=_finite, parse_float=_finite)


def parse_as(text: str, kind: Any) -> Any:
    """Parse what `dumps` wrote of a `kind`, or raise `ValueError`."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(parse(text), kind)


def dumps(value: Any) -> str:
    """Compact JSON that holds neither a NUL nor a lone surrogate unescaped."""
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:30]} is not a finite number")
    return number


def _deeper(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
