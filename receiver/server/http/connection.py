"""uvicorn's httptools protocol, adapted to the open internet and to real senders.

It adds bounds on the size and time of a request's head, serves `Upgrade` requests with their
body, lets a sender that is still writing read an early refusal, and keeps a push whose sender has
gone. uvicorn has no public interface for these, so this file subclasses its internals. No other
file may, and pyproject.toml pins uvicorn's minor version.
"""

import asyncio
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from receiver.settings import Settings
from receiver.util.forks import keep_from_children
from receiver.webhook.limits import log_denial
from receiver.webhook.responses import BODY_ARRIVED, App, HttpError, problem

_MAX_PIPELINED = 1024


class Connections:
    """Makes the connections of one listener, and knows those that are open."""

    def __init__(self, app: App, settings: Settings, is_proxy: bool = False) -> None:
        self._settings = settings
        self._is_proxy = is_proxy
        self._state = ServerState()
        self.requests = self._state.tasks
        self._config = Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )

    def new(self) -> "Connection":
        return Connection(self._config, self._state, self._settings, self._is_proxy)

    def open(self) -> list["Connection"]:
        return [each for each in self._state.connections if isinstance(each, Connection)]


class Connection(HttpToolsProtocol):
    def __init__(
        self, config: Config, state: ServerState, settings: Settings, is_proxy: bool
    ) -> None:
        super().__init__(config, state, {})
        self._is_proxy = is_proxy
        self._settings = settings
        self._read_timeout = _Timeout(self._time_out)
        self._write_timeout = _Timeout(self.abort)
        self._running: RequestResponseCycle | None = None  # `cycle` may be a later, pipelined one
        self._bytes_without_progress = 0
        self._in_head = False
        self._in_body = False
        self._last_request = False
        self._head_without_upgrade = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(AttributeError, OSError):  # a TLS peer may be gone already
            keep_from_children(transport.get_extra_info("socket").fileno())
        self.flow = _FlowControl(transport, self.pipeline)
        self._read_timeout.start(self._settings.header_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._read_timeout.close()
        self._write_timeout.close()
        cycle = self._running
        unread_push = (
            cycle
            and cycle.scope["method"] == "POST"
            and not cycle.more_body
            and cycle.message_event.is_set()
        )
        super().connection_lost(exc)
        if cycle:
            # uvicorn would keep a whole body from the app, and its sender will not repeat it.
            cycle.disconnected = not unread_push
            cycle.message_event.set()

    def data_received(self, data: bytes) -> None:
        self._bytes_without_progress += len(data)
        try:
            self._feed(data)
        except httptools.HttpParserError as error:
            denied = error.__context__  # what one of our callbacks raised
            if not isinstance(denied, HttpError):
                denied = HttpError(400, "This is not a valid HTTP/1.1 request.")
            return self._refuse_and_close(denied)
        # The parser holds an unfinished header or trailer in memory, however long it gets.
        if self._bytes_without_progress > self._settings.max_header_bytes:
            self._refuse_and_close(self._head_too_large())
        elif not self._serving and not self._read_timeout.running:
            self._wait_for_sender()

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
        """A sender that closes its side after a whole request is still recorded and answered.

        A proxy takes that for a hang-up, or a quiet stream would outlast its caller.
        """
        if self._is_proxy or not self._serving or self._in_body or self.scheme == "https":
            return False
        self.cycle.keep_alive = False
        return True

    def on_message_begin(self) -> None:
        if self.cycle is not None:
            self._read_timeout.stop()
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._read_timeout.stop()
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
        self.scope[BODY_ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()
        self._read_timeout.stop()
        if self._last_request:
            self._close_after_answer()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        cycle.transport = self._writer = _ResponseWriter(self.transport)
        cycle.default_headers = _date_header(int(time.time()))
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        """As in uvicorn, but without a new keep-alive timer for each request."""
        self._writer.flush()  # the answer to HEAD has no body
        if self.transport.is_closing():
            return
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        else:
            self._wait_for_sender()
            if self._in_body and self._last_request and self.transport.can_write_eof():
                self.transport.write_eof()
        self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timeout.start(self._settings.idle_timeout)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_timeout.stop()

    def abort(self) -> None:
        self.transport.abort()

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

    def _wait_for_sender(self) -> None:
        in_request = self._in_head or self._in_body
        settings = self._settings
        self._read_timeout.start(settings.header_timeout if in_request else settings.idle_timeout)

    def _time_out(self) -> None:
        if self._in_head:
            seconds = self._settings.header_timeout
            self._refuse_and_close(
                HttpError(408, f"The headers were unfinished after {seconds:g} s.")
            )
        elif self._in_body or self.cycle is None:
            self.abort()
        else:
            self.transport.close()  # which still writes out the last answer

    def _head_too_large(self) -> HttpError:
        return HttpError(
            431, f"The headers are larger than {self._settings.max_header_bytes} bytes."
        )

    def _refuse_and_close(self, denied: HttpError) -> None:
        log_denial(denied, source=None, client=self.client)
        # While an earlier request is unanswered, the sender would take this for its answer.
        if not self.transport.is_closing() and not (self._serving and self._in_head):
            status, _, body = problem(denied.status, denied.detail)
            self.transport.write(
                STATUS_LINE[status]
                + b"%s: %s\r\n" % _date_header(int(time.time()))[0]
                + b"content-type: application/problem+json\r\nconnection: close\r\n"
                + b"content-length: %d\r\n\r\n%s" % (len(body), body)
            )
        self.transport.close()


@lru_cache(maxsize=1)
def _date_header(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]


class _ResponseWriter(asyncio.Transport):
    """The transport as one response sees it.

    It sends the head together with the body, which saves a system call and a packet. It also drops
    the answer to a sender that has gone, where uvloop's transport would raise.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None  # None until it is written, and empty once it is sent

    def write(self, data: bytes) -> None:  # type: ignore[override]
        if self._head is None and not data.startswith(STATUS_LINE[100]):
            self._head = data
            return
        if self._head:
            data, self._head = self._head + data, b""
        if not self._transport.is_closing():
            self._transport.write(data)

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()


class _FlowControl(FlowControl):
    """Keeps reading paused while pipelined requests wait. uvicorn resumes after each answer."""

    def __init__(self, transport: asyncio.Transport, queued: Sized) -> None:
        super().__init__(transport)
        self._queued = queued

    def resume_reading(self) -> None:
        if not self._queued:
            super().resume_reading()


class _Timeout:
    """Calls `on_expiry` at its deadline, and is cheap to start and stop for each request.

    Moving the deadline later only changes a number. The loop's timer is kept, and is set again if
    it fires too early.
    """

    def __init__(self, on_expiry: Callable[[], None]) -> None:
        self.running = False
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0

    def start(self, seconds: float) -> None:
        self.running = True
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._set_timer()

    def stop(self) -> None:
        self.running = False

    def close(self) -> None:
        self.running = False
        if self._timer:
            self._timer.cancel()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self.running and self._deadline > self._timer_due:
            self._set_timer()
        elif self.running:
            self.running = False
            self._on_expiry()
