"""A caller's content as an A2A message, and that message in the spellings of A2A 0.3."""

import json
import uuid
from collections.abc import Mapping

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.digest import digest
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import Content, Json, present
from receiver.protocol.parts import to_parts
from receiver.settings import values


def message_id(key: str, refusals: int = 0) -> str:
    """The id of the message under a send key.

    An agent may list a reply in the history although it has refused it. So the try after a refusal
    has a new id, and an id in the history proves that the latest try has arrived.
    """
    return str(uuid.UUID(digest(key, refusals) if refusals else key))


def user_message(key: str, content: Content, **fields: object) -> Json:
    """A message in A2A 1.0 JSON, checked as one that arrives would be."""
    parts = to_parts(content)
    if not parts:
        raise InvalidPayload("a message needs a text, or a list of one or more parts")
    message = {
        "messageId": message_id(key),
        "role": "ROLE_USER",
        "parts": [part.to_dict() for part in parts],
        **{
            name: dict(each) if isinstance(each, Mapping) else each for name, each in fields.items()
        },
    }
    try:
        plain = jsontext.loads(json.dumps(message, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidPayload(f"the message cannot be written as JSON: {error}") from error
    event = decode_value({"message": plain})
    assert isinstance(event, MessageEvent)
    try:
        for uri in event.message.extensions:  # they also travel in a header
            values.extension(uri)
    except ValueError as error:
        raise InvalidPayload(f"extensions must be {error}") from None
    return event.message.to_dict()


def check_spelling(message: Json, version: str) -> None:
    """Raise `InvalidPayload` if this version of A2A cannot carry the message."""
    if version == "0.3" and any(
        type(part.get("data", {})) is not dict for part in message["parts"]
    ):
        raise InvalidPayload("in A2A 0.3, a part's data must be an object")


def in_0_3_jsonrpc(message: Json) -> Json:
    names = {"raw": "bytes", "url": "uri", "filename": "name", "mediaType": "mimeType"}
    parts = []
    for part in message["parts"]:
        kind = next((kind for kind in ("text", "data") if kind in part), "file")
        content = _renamed(part, names) if kind == "file" else part[kind]
        parts.append({"kind": kind, kind: content, **present(metadata=part.get("metadata"))})
    return message | {"kind": "message", "role": "user", "parts": parts}


def in_0_3_protobuf(message: Json) -> Json:
    """The spelling of HTTP+JSON in A2A 0.3."""
    names = {
        "raw": "fileWithBytes",
        "url": "fileWithUri",
        "filename": "name",
        "mediaType": "mimeType",
    }
    parts = [
        present(
            text=part.get("text"),
            data={"data": part["data"]} if "data" in part else None,
            file=_renamed(part, names) if part.keys() & {"raw", "url"} else None,
            metadata=part.get("metadata"),
        )
        for part in message["parts"]
    ]
    return {name: value for name, value in message.items() if name != "parts"} | {"content": parts}


def _renamed(part: Json, names: Mapping[str, str]) -> Json:
    return {old: part[new] for new, old in names.items() if new in part}
