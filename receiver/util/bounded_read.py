"""Reading what a peer sends, in bounded memory."""

import zlib
from collections.abc import AsyncIterable

# The module gzip has no such bound, and takes seconds over a body made of empty members.
_MAX_GZIP_MEMBERS = 16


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
    body = b""
    for _ in range(_MAX_GZIP_MEMBERS):
        member = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        try:
            body += member.decompress(compressed, max_length=limit + 1 - len(body))
        except zlib.error:
            break
        if len(body) > limit:
            raise TooLarge(limit)
        if not member.eof:
            break
        if not (compressed := member.unused_data):
            return body
    raise ValueError("the body is not valid gzip")
