"""uvicorn's httptools protocol, made fit for the open internet and for real senders.

It adds bounds on the size and time of a request's head, serves `Upgrade` requests with their
body, and lets a sender that is still writing read an early refusal.
"""

import asyncio
from collections.abc import Sized
from contextlib import suppress

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from receiver.forks import keep_from_children
from receiver.settings import Settings
from receiver.webhook.limits import log_denial
from receiver.webhook.responses import WHOLE_REQUEST, HttpError, HttpResponse, problem

_MAX_PIPELINED = 1024


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, settings: Settings) -> None:
        super().__init__(config, state, {})
        self._settings = settings
        self._timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None
        self._bytes_without_progress = 0
        self._in_head = False
        self._in_body = False
        self._last_request = False
        self._head_without_upgrade = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(AttributeError, OSError):  # a TLS peer may be gone already
            keep_from_children(transport.get_extra_info("socket").fileno())
        self.flow = _Flow(transport, self.pipeline)
        self._start_timer(self._settings.header_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._unset_keepalive_if_required()
        if self._unread_timer is not None:
            self._unread_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._bytes_without_progress += len(data)
        try:
            self._feed(data)
        except httptools.HttpParserError as error:
            denied = error.__context__  # what one of our callbacks raised
            if not isinstance(denied, HttpError):
                denied = HttpError(400, "This is not a valid HTTP/1.1 request.")
            return self._hang_up(denied)
        # The parser holds an unfinished header or trailer in memory, however long it gets.
        if self._bytes_without_progress > self._settings.max_header_bytes:
            self._hang_up(self._head_too_large())
        elif self._timer is None and not self._serving:
            between_requests = not (self._in_head or self._in_body)
            settings = self._settings
            self._start_timer(
                settings.idle_timeout if between_requests else settings.header_timeout
            )

    def _feed(self, data: bytes) -> None:
        """httptools stops at an Upgrade request's head, so give it the request again without."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def eof_received(self) -> bool:  # type: ignore[override]
        """A sender that closes its side after a whole request is still recorded and answered."""
        if not self._serving or self._in_body or self.scheme == "https":
            return False
        self.cycle.keep_alive = False
        return True

    def on_message_begin(self) -> None:
        if self.cycle is not None:
            self._stop_timer()
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._bytes_without_progress = 0
        size = len(self.url)
        for name, value in self.headers:
            size += len(name) + len(value) + 4
        if size > self._settings.max_header_bytes:
            raise self._head_too_large()
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise HttpError(429, "Too many requests are pipelined.")
        if self.parser.should_upgrade():
            return self._keep_head_without_upgrade()
        super().on_headers_complete()
        self._in_head, self._in_body = False, True
        # Closing on unread bytes resets the connection, and the sender would never see a 401 or
        # 413. So the connection stays until the body has ended.
        self._last_request |= not self.cycle.keep_alive
        self.cycle.keep_alive = True

    def _keep_head_without_upgrade(self) -> None:
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            raise HttpError(400, "This is not a proxy.")
        lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._head_without_upgrade = b"\r\n".join([*lines, b"", b""])

    def on_body(self, body: bytes) -> None:
        self._bytes_without_progress = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_body:  # an Upgrade request, which is about to be fed again
            return
        self._in_body = False
        self._bytes_without_progress = 0
        self.scope[WHOLE_REQUEST] = _WholeRequest(self.cycle)  # type: ignore[literal-required]
        super().on_message_complete()
        self._stop_timer()
        if self._last_request:
            self._close_after_answer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._in_body and not self._serving and not self.transport.is_closing():
            self._start_timer(self._settings.header_timeout)
            if self._last_request and self.transport.can_write_eof():
                self.transport.write_eof()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(self._settings.idle_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer is not None:
            self._unread_timer.cancel()

    def finish(self, *, close_idle: bool) -> None:
        """Serve the request that has begun, and no further one."""
        self._last_request = True
        if not self._in_head and not self._in_body and (self._serving or close_idle):
            self._close_after_answer()

    @property
    def _serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _close_after_answer(self) -> None:
        if self._serving:
            self.cycle.keep_alive = False
        else:
            self.transport.close()

    def _start_timer(self, seconds: float) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        if self._in_head:
            seconds = self._settings.header_timeout
            self._hang_up(HttpError(408, f"The headers were unfinished after {seconds:g} s."))
        else:
            self.transport.abort()

    def _head_too_large(self) -> HttpError:
        return HttpError(
            431, f"The headers are larger than {self._settings.max_header_bytes} bytes."
        )

    def _hang_up(self, denied: HttpError) -> None:
        log_denial(denied, source=None, client=self.client)
        # Behind an unanswered request, ours would be taken for the answer to that one.
        if not self.transport.is_closing() and not (self._serving and self._in_head):
            status, _, body = problem(denied.status, denied.detail)
            self.transport.write(
                STATUS_LINE[status]
                + b"content-type: application/problem+json\r\nconnection: close\r\n"
                + b"content-length: %d\r\n\r\n%s" % (len(body), body)
            )
        self.transport.close()


class _WholeRequest:
    """A short cut past ASGI's messages, for a request whose last byte has come."""

    __slots__ = ("_cycle",)

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle

    def unread(self) -> bytes:
        rest, self._cycle.body = self._cycle.body, bytearray()
        return bytes(rest)

    def answer(self, answer: HttpResponse) -> bool:
        """Write the answer in one piece. False if it needs uvicorn's own care."""
        cycle = self._cycle
        del cycle.scope[WHOLE_REQUEST]  # type: ignore[misc]
        if cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
            return False
        status, headers, body = answer
        lines = b"".join([b"%s: %s\r\n" % header for header in headers])
        cycle.transport.write(
            b"%s%scontent-length: %d\r\n\r\n%s" % (STATUS_LINE[status], lines, len(body), body)
        )
        cycle.response_started = cycle.response_complete = True
        cycle.on_response()
        return True


class _Flow(FlowControl):
    """Reads no more while requests are queued. uvicorn would, after each answer."""

    def __init__(self, transport: asyncio.Transport, queued: Sized) -> None:
        super().__init__(transport)
        self._queued = queued

    def resume_reading(self) -> None:
        if not self._queued:
            super().resume_reading()
