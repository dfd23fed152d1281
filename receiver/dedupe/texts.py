"""Comparing a text with earlier ones of which only digests are kept."""

from collections.abc import Iterable
from hashlib import blake2b

from receiver.dedupe.state import TextDigest
from receiver.protocol.model import Part


def text_bytes(parts: Iterable[Part]) -> bytes:
    """The joined text, as `TextDigest` measures it."""
    return "".join([part.text for part in parts if part.text]).encode("utf-16-le", "surrogatepass")


def text_digest(text: bytes) -> TextDigest:
    return TextDigest(size=len(text), digest=blake2b(text, digest_size=8).hexdigest())


def size_beyond(text: bytes, pieces: Iterable[TextDigest | None]) -> int | None:
    """How much longer the text is than the joined pieces, or None if they differ before that.

    The result is negative if the text ends where a piece begins.
    """
    position = 0
    for piece in pieces:
        if piece is None:
            return None
        end = position + piece.size
        if position < len(text) and text_digest(text[position:end]) != piece:
            return None
        position = end
    return len(text) - position


def is_text(part: Part) -> bool:
    """Whether the part's content is text and nothing else."""
    return part.text is not None and part.raw is None and part.url is None and part.data is None
