"""Reading the parts of messages and artifacts, from a sender's JSON or from a caller's objects."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.fields import Fields, Reading
from receiver.protocol.model import Content, Part
from receiver.protocol.typed import to_json_value

_CONTENT_FIELDS = frozenset({"text", "raw", "url", "data"})
_KNOWN_FIELDS = _CONTENT_FIELDS | {
    "kind",
    "type",
    "filename",
    "mediaType",
    "media_type",
    "metadata",
}
_KNOWN_FILE_FIELDS = frozenset(
    {"bytes", "fileWithBytes", "file_with_bytes", "name", "mimeType", "mime_type", "mediaType"}
)


def read_parts(holder: Fields, name: str) -> tuple[Part, ...]:
    listed = holder.any(name)
    if type(listed) is list and len(listed) == 1 and (part := _plain_text(listed[0])):
        return (part,)  # the usual case
    return tuple(map(_read_part, holder.children(name)))


def _plain_text(values: Any) -> Part | None:
    is_alone = type(values) is dict and len(values) == 1 + ("kind" in values)
    return Part(text=text) if is_alone and type(text := values.get("text")) is str else None


def _read_part(fields: Fields) -> Part:
    """The part in any dialect. One in which no content is recognised is kept whole, as data."""
    values = fields.values
    if part := _plain_text(values):
        return part
    part = _read_file_part(fields) if fields.has("file") else _read_flat_part(fields)
    if part.text or part.raw or part.url or part.data is not None:
        return part
    # Some senders write every field, so an empty one counts only if no unknown field has a value.
    is_empty_content = (part.text, part.raw, part.url) != (None, None, None) or "data" in values
    if (is_empty_content and not _has_unknown_values(values)) or not fields.reading.corrects():
        return part
    fields.reading.unrecognised_parts += 1
    return Part(data=values)


def _read_flat_part(part: Fields) -> Part:
    return Part(
        text=part.get("text", str),
        raw=part.base64("raw"),
        url=part.get("url", str),
        data=part.any("data"),
        filename=part.get("filename", str) or None,
        media_type=part.get("mediaType", str) or None,
        metadata=part.metadata(),
    )


def _read_file_part(part: Fields) -> Part:
    """The 0.x form, which has the file's fields in an object of their own."""
    file = part.child("file")
    nested = Part(
        raw=file.base64("bytes" if file.has("bytes") else "fileWithBytes"),
        url=file.get("uri", str) or file.get("fileWithUri", str),
        filename=file.get("name", str) or None,
        media_type=file.get("mimeType", str) or None,
        metadata=part.metadata(),
    )
    if not (nested.raw or nested.url):
        has_flat_content = any(part.any(name) for name in _CONTENT_FIELDS)
        if has_flat_content and any(file.values.values()):
            return nested  # with no content, so it is kept whole
    # Senders mix the dialects, so whatever has a 1.0 name fills the gaps.
    mixed = Part(
        text=part.string("text"),
        raw=part.base64("raw") if nested.raw is None and part.string("raw") else nested.raw,
        url=nested.url or part.string("url") or nested.url,
        data=part.any("data"),
        filename=nested.filename or file.string("filename") or part.string("filename"),
        media_type=nested.media_type or file.string("mediaType") or part.string("mediaType"),
        metadata=nested.metadata,
    )
    return mixed if mixed != nested and part.reading.corrects() else nested


def _has_unknown_values(values: Mapping[str, object]) -> bool:
    for name, value in values.items():
        if name == "file" and isinstance(value, dict):
            if any(value[field] for field in value.keys() - _KNOWN_FILE_FIELDS):
                return True
        elif value and name not in _KNOWN_FIELDS:
            return True
    return False


def to_parts(content: Content) -> tuple[Part, ...]:
    """What a caller wants to send, as parts. Raises `InvalidPayload` for anything else."""
    is_several = isinstance(content, Sequence) and not isinstance(content, str | bytes)
    items: Sequence[object] = content if is_several else [content]  # type: ignore[assignment]
    return tuple(_to_part(item, f"parts[{index}]") for index, item in enumerate(items))


def _to_part(item: object, path: str) -> Part:
    if isinstance(item, str):
        return Part(text=item)
    if isinstance(item, Part):
        item = item.to_dict()
    elif (data := to_json_value(item)) is not None:
        item = {"data": data}
    if not isinstance(item, Mapping):
        raise InvalidPayload(
            f"{path} must be a text, a Part, a dict, a Struct, a dataclass or a pydantic model, "
            f"not {type(item).__name__}"
        )
    try:
        plain = jsontext.loads(json.dumps(dict(item), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidPayload(f"{path} cannot be written as JSON: {error}") from error
    reading = Reading(sys.maxsize)
    part = _read_part(Fields(plain, f"{path}.", reading))
    if reading.unrecognised_parts:
        raise InvalidPayload(f"{path} needs one of text, raw, url and data")
    return part
