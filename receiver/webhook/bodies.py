"""Reading request bodies within the limits on their size, their time and their total."""

import asyncio

from receiver.settings import Settings
from receiver.util.bounded_read import TooLarge, gunzip_bounded
from receiver.webhook.responses import BODY_ARRIVED, Headers, HttpError, Receive, Scope

_PLAIN = (b"", b"identity")
_GZIP = (b"gzip", b"x-gzip")
_LOST_BODY = "The web server dropped the body of this Upgrade request. Run uvicorn with --http h11."


class BodyReader:
    """Reads bodies, and counts their bytes until `release`.

    Bytes count when they arrive and not when they are announced, so a silent sender reserves none.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._held = 0

    async def read(
        self, scope: Scope, receive: Receive, headers: Headers, *, verified: bool
    ) -> bytes:
        """The body as it was sent. `verified` is false while anyone could be its sender."""
        if b"content-encoding" in headers and _encoding(headers) not in _PLAIN + _GZIP:
            raise HttpError(415, "The only Content-Encoding that is accepted is gzip.")
        announced = headers.get(b"content-length", b"")
        if announced.isdigit() and float(announced) > self.settings.max_body_bytes:
            raise self._too_large()
        if BODY_ARRIVED in scope:  # so it needs no timer
            body = await self._collect(receive, verified)
        else:
            seconds = self.settings.body_timeout
            try:
                async with asyncio.timeout(seconds):
                    body = await self._collect(receive, verified)
            except TimeoutError:
                raise HttpError(408, f"The body was unfinished after {seconds:g} s.") from None
        if not body and b"upgrade" in headers and announced != b"0":
            raise HttpError(400, _LOST_BODY)
        return body

    def decompress(self, body: bytes, headers: Headers, *, verified: bool) -> bytes:
        """The content of a body from `read`. Release what this returns, or `body` if it raises."""
        if b"content-encoding" not in headers or _encoding(headers) in _PLAIN:
            return body
        try:
            content = gunzip_bounded(body, self.settings.max_body_bytes)
        except TooLarge:
            raise self._too_large() from None
        except ValueError:
            return body  # the intake refuses it and keeps it, like any other malformed body
        self._hold(len(content) - len(body), verified)
        return content

    def release(self, body: bytes) -> None:
        self._held -= len(body)

    async def _collect(self, receive: Receive, verified: bool) -> bytes:
        # Not a list of pieces: one byte at a time would cost many times the bytes counted.
        body = bytearray()
        try:
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise HttpError(400, "The connection closed before the body's end.")
                piece: bytes = message.get("body", b"")
                last = not message.get("more_body")
                if len(body) + len(piece) > self.settings.max_body_bytes:
                    raise self._too_large()
                # After its last piece a body is checked at once, so it cannot hold room for long.
                self._hold(len(piece), verified or last)
                if last and not body:
                    return piece
                body += piece
                if last:
                    return bytes(body)
        except BaseException:
            self._held -= len(body)
            raise

    def _hold(self, size: int, verified: bool) -> None:
        room = self.settings.max_waiting_bytes
        if not verified:  # strangers must leave room for known senders
            room = max(room // 2, self.settings.max_body_bytes)
        if self._held + size > room:
            raise HttpError(503, "Too many bodies are waiting to be committed.")
        self._held += size

    def _too_large(self) -> HttpError:
        return HttpError(413, f"The body is larger than {self.settings.max_body_bytes} bytes.")


def _encoding(headers: Headers) -> bytes:
    return headers[b"content-encoding"].strip().lower()
