"""Requests and answers as ASGI messages: reading them on their way, and writing the guard's own."""

import asyncio
import re
import zlib
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from receiver.client.event_stream import KEEP_ALIVES
from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.model import Json
from receiver.util.bounded_read import TooLarge, gunzip_bounded

# Frameworks disagree on ASGI's types, and the guard wraps any of them.
App = Callable[[Any, Any, Any], Awaitable[None]]
Scope = dict[str, Any]
Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

MAX_BODY_BYTES = 16 * 2**20
UNCOMPRESSED = {b"accept-encoding": b"identity"}
_MAX_DEPTH = 500
_END_OF_EVENT = re.compile(rb"(?>\r\n|\r|\n){2}")


def header(message: Scope | Event, name: bytes) -> str:
    """The value in a request's scope or in the start of an answer, or ""."""
    values = [value for each, value in message.get("headers", ()) if each.lower() == name]
    return b", ".join(values).decode("latin-1")


def headers_and_query(scope: Scope) -> dict[str, str]:
    """A name that comes twice gets the list of its values, since agents differ on which counts."""
    found = defaultdict(list)
    for name, value in scope["headers"]:
        found[name.decode("latin-1").lower()].append(value.decode("latin-1"))
    for name, value in parse_qsl(scope.get("query_string", b"").decode("latin-1")):
        found[f"?{name}"].append(value)
    return {name: repr(each) if each[1:] else each[0] for name, each in found.items()}


def with_headers(message: Event, new: dict[bytes, bytes], without: Iterable[bytes] = ()) -> Event:
    """A copy of a request's scope or of the start of an answer."""
    dropped = {*new, *without}
    kept = [pair for pair in message.get("headers", ()) if pair[0].lower() not in dropped]
    return message | {"headers": [*kept, *new.items()]}


async def read_json(scope: Scope, receive: Receive, events: list[Event]) -> Json | None:
    """The body if it is a JSON object. `events` has its first event, and gains the others.

    Raises `TooLarge`. A body that shows at once that it is no JSON is not read further.
    """
    size, begin = 0, b""
    while True:
        chunk = events[-1].get("body", b"")
        if not begin and (begin := chunk.lstrip(BOM_UTF8 + b" \t\r\n")[:1]) not in b"{":
            is_gzip = header(scope, b"content-encoding").lower() == "gzip"
            if not (is_gzip or "json" in header(scope, b"content-type")):
                return None
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            raise TooLarge(MAX_BODY_BYTES)
        if not events[-1].get("more_body"):
            break
        events.append(await receive())
    body = b"".join([each.get("body", b"") for each in events])
    try:
        body = gunzip_bounded(body, MAX_BODY_BYTES) if begin == b"\x1f" else body
        document = jsontext.loads(body, _MAX_DEPTH)
    except TooLarge:
        raise
    except (ValueError, InvalidPayload):
        return None
    return document if type(document) is dict else None


def replaying(events: list[Event], then: Receive) -> Receive:
    """A `receive` that first gives the events which the guard has already taken."""
    unread = events[::-1]

    async def receive() -> Event:
        return unread.pop() if unread else await then()

    return receive


def receiving(body: bytes) -> Receive:
    """The `receive` of a caller that sends this body, and stays."""
    return replaying([{"type": "http.request", "body": body}], asyncio.Future[Event])


def start_of(status: int, *, streams: bool = False) -> Event:
    content_type = b"text/event-stream" if streams else b"application/json"
    headers = [(b"content-type", content_type), (b"cache-control", b"no-store")]
    return {"type": "http.response.start", "status": status, "headers": headers}


def piece(body: bytes, *, more: bool = True) -> Event:
    return {"type": "http.response.body", "body": body, "more_body": more}


async def respond(send: Send, start: Event, body: bytes) -> None:
    length = {b"content-length": b"%d" % len(body)}
    await send(with_headers(start, length, [b"content-encoding", b"transfer-encoding"]))
    await send(piece(body, more=False))


class Answer:
    """An answer as far as it has come: up to its end or, for a stream, its first event."""

    def __init__(self) -> None:
        self.start: Event = start_of(500)
        self.is_stream = False
        self.is_complete = False
        self.body = bytearray()  # of a stream, the data of its first event
        self._inflater: zlib._Decompress | None = None
        self._unfinished = bytearray()  # the start of an event

    @property
    def status(self) -> int:
        return int(self.start["status"])

    def document(self) -> Any:
        """None if it is not JSON."""
        with suppress(InvalidPayload):
            return jsontext.loads(bytes(self.body), _MAX_DEPTH)
        return None

    async def add(self, event: Event) -> None:
        """An ASGI `send`."""
        if event["type"] == "http.response.start":
            self.start = event
            is_sse = "text/event-stream" in header(event, b"content-type").lower()
            self.is_stream = is_sse and self.status < 300
            # The guard asks for no compression, but some servers compress whatever is asked.
            if header(event, b"content-encoding").lower() in ("gzip", "deflate"):
                self._inflater = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
        elif event["type"] == "http.response.body" and not self.is_complete:
            chunk = event.get("body", b"")
            with suppress(zlib.error):
                chunk = self._inflater.decompress(chunk) if self._inflater else chunk
            if not self.is_stream:
                self.body += chunk
                self.is_complete = not event.get("more_body")
                return
            self._unfinished += chunk
            if b"\n" in chunk or b"\r" in chunk:
                *events, rest = _END_OF_EVENT.split(self._unfinished)
                self._unfinished = bytearray(rest)
                self.body += next(filter(None, map(_data_of, events)), b"")
                self.is_complete = bool(self.body)


def _data_of(event: bytes) -> bytes:
    """Empty for a keep-alive."""
    fields = [line.partition(b":") for line in event.removeprefix(BOM_UTF8).splitlines()]
    kind = b"".join(value for name, _, value in fields if name == b"event")
    data = b"\n".join(value for name, _, value in fields if name == b"data")
    return b"" if kind.decode("latin-1").strip().lower() in KEEP_ALIVES else data.strip()


class Refused(Exception):
    """Ends a request with the guard's words, or with the agent's answer to its credentials."""

    def __init__(self, status: int, reason: str | Answer) -> None:
        self._status, self._reason = status, reason

    async def respond(self, send: Send, envelope: Json | None = None) -> None:
        if isinstance(self._reason, Answer):
            return await respond(send, self._reason.start, bytes(self._reason.body))
        # A2A has no codes for the guard's errors, so the code repeats the HTTP status.
        error = {"error": {"code": self._status, "message": self._reason}}
        body = jsontext.dumps((envelope or {}) | error)
        retry = {b"retry-after": b"1"} if self._status in (409, 503) else {}
        await respond(send, with_headers(start_of(self._status), retry), body.encode())
