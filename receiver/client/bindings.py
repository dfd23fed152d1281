"""Each call as an HTTP request, for JSON-RPC and HTTP+JSON in A2A 1.0 and 0.3."""

import uuid
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import httpx
from msgspec import Struct

from receiver.client import messages
from receiver.client.model import STREAMING_PATH, WHOLE_HISTORY, Call, Route, Verb
from receiver.errors import InvalidPayload
from receiver.protocol.model import Json, present

_url = lru_cache(64)(httpx.URL)  # parsing one takes as long as the rest of building a request


class _Spelling(Struct, frozen=True):
    method_1_0: str
    method_0_3: str
    http_method: str
    path: str


_SPELLINGS: dict[Verb, _Spelling] = {
    "send": _Spelling("SendMessage", "message/send", "POST", "/message:send"),
    "stream": _Spelling("SendStreamingMessage", "message/stream", "POST", STREAMING_PATH),
    "get": _Spelling("GetTask", "tasks/get", "GET", "/tasks/{id}"),
    "list": _Spelling("ListTasks", "tasks/list", "GET", "/tasks"),
    "cancel": _Spelling("CancelTask", "tasks/cancel", "POST", "/tasks/{id}:cancel"),
    "subscribe": _Spelling("SubscribeToTask", "tasks/resubscribe", "POST", "/tasks/{id}:subscribe"),
}


class Request(Struct, frozen=True, kw_only=True):
    name: str  # the JSON-RPC method, also for HTTP+JSON
    method: str
    url: httpx.URL
    headers: dict[str, str]  # by names in lower case
    body: Json | None = None


def build_request(route: Route, call: Call, extensions: tuple[str, ...]) -> Request:
    verb: Verb = "stream" if call.verb == "send" and route.streams_sends else call.verb
    spelling, is_current = _SPELLINGS[verb], route.version == "1.0"
    name = spelling.method_1_0 if is_current else spelling.method_0_3
    params = _params(route, call)
    is_stream = verb in ("stream", "subscribe")
    headers = {
        "a2a-version": route.version,
        "accept": "text/event-stream, application/json" if is_stream else "application/json",
    }
    if call.idempotency_key:
        headers["idempotency-key"] = call.idempotency_key
    if asked := [*extensions, *(call.message or {}).get("extensions", ())]:
        headers["a2a-extensions" if is_current else "x-a2a-extensions"] = ",".join(
            dict.fromkeys(asked)
        )
    url, method = _url(route.url), "POST"
    body: Json | None
    if route.binding == "JSONRPC":
        if url.path.endswith(STREAMING_PATH) and verb in ("get", "cancel"):
            # Agno's card names the URL for streaming sends, and these calls have URLs beside it.
            url = httpx.URL(route.url.removesuffix(STREAMING_PATH) + f"/tasks:{verb}")
            params |= present(contextId=call.context_id)
        params |= present(tenant=route.tenant if is_current else None)
        body = {"jsonrpc": "2.0", "id": str(uuid.uuid4()), "method": name, "params": params}
    else:
        prefix = "/v1" if not is_current else f"/{_segment(route.tenant)}" if route.tenant else ""
        path = prefix + spelling.path.format(id=_segment(params.pop("id", "")))
        base, mark, query = route.url.partition("?")
        url = httpx.URL(base.rstrip("/") + path + mark + query)
        method = "GET" if verb == "subscribe" and not is_current else spelling.http_method
        url, body = (url.copy_merge_params(params), None) if method == "GET" else (url, params)
    if body is not None:
        headers["content-type"] = "application/json"
    return Request(name=name, method=method, url=url, headers=headers, body=body)


def read_result(route: Route, document: Any) -> Any:
    """What a response body or an event says, in a spelling that the decoder reads."""
    if route.binding == "JSONRPC":
        if not isinstance(document, dict) or "result" not in document:
            raise InvalidPayload("it has no result")
        return document["result"]
    if not isinstance(document, dict):
        raise InvalidPayload("it is not an object")
    if route.version == "0.3":
        for part in _parts(document):
            _unwrap_0_3_part(part)
    return document


def _params(route: Route, call: Call) -> Json:
    if call.message is None:
        params = present(id=call.task_id) | call.options
        if (call.verb, route.version, params.get("historyLength")) == ("get", "1.0", WHOLE_HISTORY):
            del params["historyLength"]  # there it is the default
        return params
    message = call.message
    messages.check_spelling(message, route.version)
    # With a push config beside the stream, each chunk would come twice.
    push_config = None if route.streams_sends else (call.push_config or {}).get(route.version)
    modes = list(call.accepted_output_modes)
    configuration = present(historyLength=0 if call.omits_history else None)
    if route.version == "1.0":
        configuration |= present(
            returnImmediately=not call.blocks,
            acceptedOutputModes=modes or None,
            taskPushNotificationConfig=push_config,
        )
    else:
        # Some servers require acceptedOutputModes. An empty list rules nothing out.
        configuration |= {"blocking": call.blocks, "acceptedOutputModes": modes}
        if route.binding == "JSONRPC":
            message = messages.in_0_3_jsonrpc(message)
            configuration |= present(pushNotificationConfig=push_config)
        else:
            message = messages.in_0_3_protobuf(message)
            configuration |= present(pushNotification=push_config)
    return {"message": message, "configuration": configuration}


def _segment(text: str) -> str:
    """Text as one segment of a path. Dots are escaped so that ".." cannot leave the route."""
    quoted = quote(text, safe="", errors="surrogatepass")
    return quoted if quoted.strip(".") else quoted.replace(".", "%2E")


def _parts(value: Any) -> Iterator[Json]:
    """The parts of every message and artifact in a response."""
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in ("parts", "content") and isinstance(item, list):
                yield from (part for part in item if isinstance(part, dict))
            elif name != "metadata":
                yield from _parts(item)


def _unwrap_0_3_part(part: Json) -> None:
    data, file = part.get("data"), part.get("file")
    if isinstance(data, dict) and data.keys() == {"data"} and "kind" not in part:
        part["data"] = data["data"]
    if isinstance(file, dict) and isinstance(file.get("fileWithBytes"), str):
        # The Python SDK 0.3 encodes a file's bytes twice on this binding.
        with suppress(ValueError):
            inner = b64decode(file["fileWithBytes"], validate=True)
            b64decode(inner, validate=True)
            file["fileWithBytes"] = inner.decode()
