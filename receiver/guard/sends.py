"""Reading a send, and what the agent's answer to it proves."""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from receiver.client import errors
from receiver.client.bindings import read_result
from receiver.client.model import Route, Version
from receiver.errors import InvalidPayload
from receiver.guard.asgi import UNCOMPRESSED, Answer, Scope, header, with_headers
from receiver.guard.keys import Digests, Outcome
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.digest import digest
from receiver.protocol.events import Event, MessageEvent
from receiver.protocol.model import Json, object_or_empty

_SEND_PATH = re.compile(r"/message:(send|stream)/?\Z")
_SEND_METHODS = ("SendMessage", "SendStreamingMessage", "message/send", "message/stream")
# Segments that tell the endpoints of one agent apart, as in /a2a/jsonrpc and /a2a/rest/v1.
_BINDING_SEGMENTS = ("", "v1", "rest", "http", "json", "rpc", "jsonrpc", "json-rpc")


class SendRequest(Struct, frozen=True, kw_only=True):
    scope: Scope
    route: Route  # without a URL, since the scope says where the agent is
    envelope: Json  # what JSON-RPC puts beside a result or an error. Empty for HTTP+JSON
    key: str
    message_id: str
    content: Json  # the message without its id
    text: str
    streams: bool
    blocks: bool
    history_length: int | None

    def digests(self, caller: Any, credentials: str) -> Digests:
        """Each covers the key, which is not stored, so none can be tested against a guess."""
        path = _SEND_PATH.sub("", self.scope["path"]).split("/")
        agent = [each for each in [*path, self.route.tenant or ""] if each not in _BINDING_SEGMENTS]
        return Digests(
            key=digest(self.key, caller, agent),
            content=digest(self.key, self.content),
            credentials=digest(self.key, credentials),
            message=digest(self.key, self.message_id),
        )

    def result_of(self, answer: Answer) -> Any:
        """Raises `Refusal` for an error. None if it cannot be read."""
        document, status = answer.document(), answer.status
        if status < 300 and not errors.is_error(document):
            return object_or_empty(document).get("result") if self.envelope else document
        code, _ = errors.read_error(document, status)
        if code and 400 <= code < 600:  # a status inside a stream, whose own is 200
            status, code = code, errors.read_error(document, code)[0]
        raise errors.Refusal("the agent answered with an error", code=code, status=status)

    def outcome_of(self, answer: Answer) -> Outcome:
        try:
            event = decoded(self.result_of(answer), self.route)
        except errors.Refusal as error:
            if not error.lost:
                return Outcome("refused")
            is_agents_own = error.status == 500 or (error.code is not None and error.status < 500)
            return Outcome("failed" if is_agents_own else "unknown")
        if isinstance(event, MessageEvent):
            return Outcome("answered", answer=jsontext.dumps(event.message.to_dict()))
        return Outcome("answered", task_id=event.task_id) if event else Outcome("unknown")


def read_send(scope: Scope, document: Json) -> SendRequest | None:
    """None if it is no send, or has no key."""
    version: Version
    if (method := document.get("method")) in _SEND_METHODS:
        params, version = object_or_empty(document.get("params")), "0.3" if "/" in method else "1.0"
        tenant = params["tenant"] if isinstance(params.get("tenant"), str) else None
        route = Route(url="", binding="JSONRPC", version=version, tenant=tenant or None)
        envelope = {"jsonrpc": "2.0", "id": document.get("id")}
    elif path := _SEND_PATH.search(scope["path"]):
        is_v1 = scope["path"][: path.start()].endswith("/v1")
        version = "0.3" if is_v1 and not header(scope, b"a2a-version").startswith("1") else "1.0"
        route = Route(url="", binding="HTTP+JSON", version=version)
        method, params, envelope = path[1], document, {}
    else:
        return None
    # The protobuf of 0.3 also calls the message `request`.
    message = object_or_empty(params.get("message") or params.get("request"))
    message_id = message.get("messageId") or message.get("message_id") or ""
    key = header(scope, b"idempotency-key").strip(' "') or message_id
    if not (message and key and isinstance(message_id, str)):
        return None
    options = object_or_empty(params.get("configuration"))
    if version == "0.3":  # in protobuf, a flag that is left out is false
        blocks = options.get("blocking", envelope or "configuration" not in params) is not False
    else:
        blocks = not options.get("returnImmediately", options.get("return_immediately"))
    length = options.get("historyLength", options.get("history_length"))
    # One spelling for all bindings and versions. What we cannot decode, the agent still may.
    event = decoded({"message": message}, route)
    content = event.message.to_dict() if isinstance(event, MessageEvent) else message
    return SendRequest(
        scope=with_headers(scope, UNCOMPRESSED),
        route=route,
        envelope=envelope,
        key=key,
        message_id=message_id,
        content={name: content[name] for name in content.keys() - {"messageId", "message_id"}},
        text=event.message.text if isinstance(event, MessageEvent) else "",
        streams="stream" in method.lower(),
        blocks=blocks,
        history_length=length if type(length) is int else None,
    )


def decoded(result: Any, route: Route | None = None) -> Event | None:
    """Without the route, the parts may stay in the wrappers of A2A 0.3's HTTP+JSON."""
    with suppress(InvalidPayload):
        is_rest = route and route.binding == "HTTP+JSON"
        return decode_value(read_result(route, result) if route and is_rest else result)
    return None
