"""One entry of a payload file: a body by itself, or a recording that has it in `body`."""

import json
from typing import Any

from msgspec import Struct

from receiver.errors import InvalidPayload

_BAD_HEADERS = "$.headers must be an object, or a list of names and values"


class FileEntry(Struct, frozen=True, kw_only=True):
    """One delivery of a file. With a `problem`, it could not be read and has no body."""

    place: str
    body: bytes = b""
    headers: dict[str, str] = {}  # names in lower case
    source: str | None = None
    ref: str | None = None
    topic: str | None = None
    problem: str | None = None


def read_entry(place: str, text: str, value: object) -> FileEntry:
    """`value` is `text`, parsed."""
    try:
        body = text.encode()
    except UnicodeEncodeError:
        return FileEntry(place=place, problem="not UTF-8; save the file as UTF-8")
    if not (isinstance(value, dict) and "body" in value):
        return FileEntry(place=place, body=body)
    try:
        return _read_recording(place, value)
    except InvalidPayload as error:
        return FileEntry(place=place, problem=f"not a recording: {error}")


def _read_recording(place: str, recording: dict[str, Any]) -> FileEntry:
    # By hand, since msgspec refuses the lone surrogates that a refused body may have.
    body = recording["body"]
    if isinstance(body, dict):  # compact, so that it is no larger than it was when it was sent
        body = json.dumps(body, separators=(",", ":"), ensure_ascii=False)
    if not isinstance(body, str):
        raise InvalidPayload("$.body must be an object, or its JSON as a string")
    for name in ("source", "ref", "topic"):
        if not isinstance(recording.get(name), str | None):
            raise InvalidPayload(f"$.{name} must be a string")
    return FileEntry(
        place=place,
        body=body.encode(errors="backslashreplace"),  # which is a lone surrogate's JSON escape
        headers=_read_headers(recording.get("headers")),
        source=recording.get("source"),
        ref=recording.get("ref"),
        topic=recording.get("topic"),
    )


def _read_headers(headers: object) -> dict[str, str]:
    """An object, or a list as browsers and proxies save it."""
    if isinstance(headers, dict):
        headers = list(headers.items())
    if not isinstance(headers, list | None):
        raise InvalidPayload(_BAD_HEADERS)
    read = {}
    for header in headers or ():
        if isinstance(header, dict):
            header = header.get("name", header.get("key")), header.get("value")
        if not (isinstance(header, list | tuple) and len(header) == 2 and type(header[0]) is str):
            raise InvalidPayload(_BAD_HEADERS)
        name, value = header
        if value is not None:
            values = value if isinstance(value, list) else [value]
            read[name.lower()] = ", ".join(map(str, values))
    return read
