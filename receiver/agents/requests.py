"""What is asked of an agent, in the spelling of A2A 1.0 and of 0.3."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.events import MessageEvent
from receiver.protocol.model import Content, Json, Part, present


class Request(NamedTuple):
    method: str
    params: Json


def message_id(key: str) -> str:
    return str(uuid.UUID(key))


def user_message(key: str, parts: Content, **fields: object) -> Json:
    """A message in A2A 1.0 JSON, checked as one that arrives would be. Its id follows from `key`.

    A mapping is a part in either version's spelling.
    """
    items = [parts] if isinstance(parts, str | Part | Mapping) else parts
    if isinstance(items, bytes) or not isinstance(items, Sequence) or not items:
        raise InvalidPayload("a message needs a text, or a list of one or more parts")
    message = {
        "messageId": message_id(key),
        "role": "ROLE_USER",
        "parts": [_part(item) for item in items],
        **{name: _plain(value) for name, value in fields.items()},
    }
    try:
        plain = jsontext.loads(json.dumps(message, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidPayload(f"the message cannot be written as JSON: {error}") from error
    event = decode_value({"message": plain})
    assert isinstance(event, MessageEvent)
    checked = event.message.to_dict()
    for index, part in enumerate(checked["parts"]):
        if not part.keys() & {"text", "raw", "url", "data"}:
            raise InvalidPayload(f"message.parts[{index}] needs one of text, raw, url and data")
    return checked


def _part(item: object) -> object:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Part):
        return item.to_dict()
    return _plain(item)


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else value


def send_message(protocol: str, message: Json, push_config: Json | None = None) -> Request:
    """The agent is asked to answer at once, and to leave the rest to pushes."""
    configuration: Json
    if protocol == "1.0":
        method, config_name = "SendMessage", "taskPushNotificationConfig"
        configuration = {"returnImmediately": True}
    else:
        method, config_name = "message/send", "pushNotificationConfig"
        configuration = {"blocking": False}
        parts = [_old_part(part) for part in message["parts"]]
        message = message | {"kind": "message", "role": "user", "parts": parts}
    if push_config is not None:
        configuration[config_name] = push_config
    return Request(method, {"message": message, "configuration": configuration})


def get_task(protocol: str, task_id: str) -> Request:
    if protocol == "1.0":
        return Request("GetTask", {"id": task_id})
    # Unasked, the JavaScript SDK 0.3 leaves out the history, where a reply is looked for.
    return Request("tasks/get", {"id": task_id, "historyLength": 2**31 - 1})


def cancel_task(protocol: str, task_id: str) -> Request:
    return Request("CancelTask" if protocol == "1.0" else "tasks/cancel", {"id": task_id})


def _old_part(part: Json) -> Json:
    common = present(metadata=part.get("metadata"))
    if "text" in part:
        return {"kind": "text", "text": part["text"], **common}
    if "data" in part:
        if not isinstance(part["data"], dict):
            raise InvalidPayload("in A2A 0.3, a part's data must be an object")
        return {"kind": "data", "data": part["data"], **common}
    names = {"raw": "bytes", "url": "uri", "filename": "name", "mediaType": "mimeType"}
    file = {old: part[new] for new, old in names.items() if new in part}
    return {"kind": "file", "file": file, **common}
