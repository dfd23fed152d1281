"""Reading server-sent events, each bounded in size and in the time that it may take to arrive."""

import asyncio
import codecs
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import httpx
from httpx_sse import EventSource, ServerSentEvent

from receiver.util.bounded_read import TooLarge

_UP_TO_LAST_BLANK_LINE = re.compile(rb".*(?:\n\r?\n|\r\r)", re.DOTALL)
KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "heartbeat")
_OVERLAP = len("data:")  # bytes kept from the last piece, for what is split between two


def is_event_stream(response: httpx.Response) -> bool:
    return "text/event-stream" in response.headers.get("Content-Type", "").lower()


async def read_events(
    response: httpx.Response, *, max_bytes: int, max_seconds: float
) -> AsyncGenerator[bytes, None]:
    """The data of each event.

    Raises `TooLarge`, or `TimeoutError` if an event begins and does not end.
    """
    # Latin-1 keeps the bytes as they are, so that broken UTF-8 is reported and not replaced.
    headers = {"Content-Type": "text/event-stream; charset=latin-1"}
    async with aclosing(_bounded(response.aiter_bytes(), max_bytes, max_seconds)) as pieces:
        source = EventSource(httpx.Response(200, headers=headers, content=pieces))
        async with aclosing(source.aiter_sse()) as events:
            async for event in events:
                if _has_content(event):
                    yield event.data.encode("latin-1")


def _has_content(event: ServerSentEvent) -> bool:
    return event.event.lower() not in KEEP_ALIVES and event.data.strip() not in ("", "[DONE]")


async def _bounded(
    pieces: AsyncIterator[bytes], max_bytes: int, max_seconds: float
) -> AsyncGenerator[bytes, None]:
    """Pass pieces on while the unfinished event stays within the limits. The parser has none."""
    overlap, size = b"", 0
    give_up_at: float | None = None
    while True:
        async with asyncio.timeout(give_up_at and give_up_at - time.monotonic()):
            piece = await anext(pieces, None)
        if piece is None:
            return
        unfinished = overlap + piece
        size += len(piece)
        if finished := _UP_TO_LAST_BLANK_LINE.match(unfinished):
            unfinished = unfinished[finished.end() :]
            size, give_up_at = len(unfinished), None
        if size > max_bytes:
            raise TooLarge(max_bytes)
        if give_up_at is None and b"data:" in unfinished:
            give_up_at = time.monotonic() + max_seconds
        yield piece if overlap else piece.removeprefix(codecs.BOM_UTF8)
        overlap = (overlap + piece)[-_OVERLAP:] if unfinished else b"\n"
