"""What keeps senders within bounds: a rate, and the size and time of bodies."""

import asyncio
import time
from collections.abc import Sequence

from receiver.logs import log
from receiver.settings import Settings
from receiver.webhook.responses import WHOLE_REQUEST, Headers, HttpError, Receive, Scope


class Rate:
    """A token bucket: `burst` at once, and `per_second` in the long run."""

    def __init__(self, per_second: float, *, burst: float) -> None:
        self._per_second = per_second
        self._burst = self._left = burst
        self._counted_at = time.monotonic()

    def allows(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


_denials_logged = Rate(10, burst=100)  # strangers must not fill the disk


def log_denial(denied: HttpError, *, source: str | None, client: Sequence[object] | None) -> None:
    if _denials_logged.allows():
        log.warning(
            "delivery.denied",
            source=source,
            status=denied.status,
            reason=denied.cause or denied.detail,
            client=client[0] if client else None,
        )


class Bodies:
    """Reads bodies, and counts the bytes held until `release`.

    Bytes count as they come, not as they are announced, so that silence reserves nothing.
    """

    def __init__(self, settings: Settings) -> None:
        self._largest = settings.max_body_bytes
        self._timeout = settings.body_timeout
        self._room = settings.max_waiting_bytes
        # Anyone can send a body whose signature is yet to be checked. Those must leave room.
        self._room_unproven = max(self._room // 2, self._largest)
        self._held = 0

    async def read(self, scope: Scope, receive: Receive, headers: Headers, proven: bool) -> bytes:
        announced = headers.get("content-length", "")
        if announced.isdecimal() and float(announced) > self._largest:
            raise self._too_large()
        if WHOLE_REQUEST in scope:  # so it needs no timer
            return await self._collect(scope, receive, proven)
        try:
            async with asyncio.timeout(self._timeout):
                return await self._collect(scope, receive, proven)
        except TimeoutError:
            raise HttpError(408, f"The body was unfinished after {self._timeout:g} s.") from None

    def release(self, body: bytes) -> None:
        self._held -= len(body)

    async def _collect(self, scope: Scope, receive: Receive, proven: bool) -> bytes:
        # Not a list of pieces: one byte at a time would cost many times the bytes counted.
        body = bytearray()
        try:
            while True:
                piece, last = await _next_piece(scope, receive)
                # After its last piece a body is proven or refused at once, so it cannot linger.
                room = self._room if proven or last else self._room_unproven
                if len(body) + len(piece) > self._largest:
                    raise self._too_large()
                if self._held + len(piece) > room:
                    raise HttpError(503, "Too many bodies are waiting to be committed.")
                self._held += len(piece)
                body += piece
                if last:
                    return bytes(body)
        except BaseException:
            self._held -= len(body)
            raise

    def _too_large(self) -> HttpError:
        return HttpError(413, f"The body is larger than {self._largest} bytes.")


async def _next_piece(scope: Scope, receive: Receive) -> tuple[bytes, bool]:
    """And whether it is the last. A body that has arrived counts even if its sender has gone."""
    if WHOLE_REQUEST not in scope:
        message = await receive()
        if message["type"] == "http.request":
            return message.get("body", b""), not message.get("more_body")
        if WHOLE_REQUEST not in scope:
            raise HttpError(400, "The connection closed before the body's end.")
    return scope[WHOLE_REQUEST].unread(), True
