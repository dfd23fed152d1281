"""The parts that messages and artifacts are made of."""

import mimetypes
import os
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, ClassVar, Protocol

from msgspec import Struct

from receiver.errors import InvalidPayload

Json = dict[str, Any]


class Part(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    """A piece of content: `text`, a file's bytes (`raw`), a file's `url`, or JSON `data`.

    A part in a form that the receiver does not know is kept whole in `data`.
    """

    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = None
    filename: str | None = None
    media_type: str | None = None
    metadata: Json = {}

    @classmethod
    def from_file(cls, file: str | os.PathLike[str] | IO[bytes], /) -> "Part":
        """A part to send, from a path or a file opened with "rb". Its name gives the media type."""
        if isinstance(file, str | os.PathLike):
            with open(file, "rb") as opened:
                return cls.from_file(opened)
        if not (hasattr(file, "read") and isinstance(file.read(0), bytes)):
            raise InvalidPayload(
                'from_file takes a path or a file opened with "rb". For bytes, use Part(raw=...)'
            )
        path = getattr(file, "name", None)  # a number, if it was opened from a descriptor
        name = os.path.basename(path) if isinstance(path, str) else ""
        media_type, compression = mimetypes.guess_type(f"./{name}")
        if compression or not media_type:
            media_type = "application/octet-stream"
        return cls(raw=file.read(), filename=name or None, media_type=media_type)

    def to_dict(self) -> Json:
        """The part as A2A 1.0 JSON."""
        part: Json = {}
        if self.text is not None:
            part["text"] = self.text
        if self.raw is not None:
            part["raw"] = b64encode(self.raw).decode()
        if self.url is not None:
            part["url"] = self.url
        if self.data is not None or not part:
            part["data"] = self.data
        if self.filename is not None:
            part["filename"] = self.filename
        if self.media_type is not None:
            part["mediaType"] = self.media_type
        if self.metadata:
            part["metadata"] = self.metadata
        return part


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump(self) -> Json: ...


# One part of a message: text, a `Part`, a part as A2A JSON, or an object to send as a data part.
PartContent = str | Part | Mapping[str, Any] | Struct | _Dataclass | _PydanticModel
# What can be sent to an agent: one part or several.
Content = PartContent | Sequence[PartContent]


def join_text(parts: Iterable[Part], start: str = "") -> str:
    """`start` and the text parts, pairing the halves of a character that was split between two."""
    text = "".join([part.text for part in parts if part.text])
    if text.isascii():
        return start + text
    seam = (start[-1:] + text).encode("utf-16-le", "surrogatepass")
    return start[:-1] + seam.decode("utf-16-le", "surrogatepass")
