"""Reading what a peer sends, in bounded memory."""

import gzip
import io
import zlib
from collections.abc import AsyncIterable


class TooLarge(ValueError):
    """A body has more bytes than its reader allows."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"the body is larger than {limit} bytes")


async def read_bounded(
    pieces: AsyncIterable[bytes], limit: int, *, into: bytearray | None = None
) -> bytes:
    """Join `pieces`, or raise `TooLarge` as soon as they exceed `limit` bytes.

    Pass `into` to keep what had arrived when the read failed or was cancelled.
    """
    body = bytearray() if into is None else into
    async for piece in pieces:
        body += piece
        if len(body) > limit:
            raise TooLarge(limit)
    return bytes(body)


def gunzip_bounded(compressed: bytes, limit: int) -> bytes:
    """Decompress no more than `limit` bytes. Raises `TooLarge`, or `ValueError` if it is broken."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
            body = file.read(limit + 1)
    except (OSError, EOFError, zlib.error):
        raise ValueError("the body is not valid gzip") from None
    if len(body) > limit:
        raise TooLarge(limit)
    return body
