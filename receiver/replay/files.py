"""Reading payload files and folders. A file's content decides how it is read, and not its name."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from receiver.errors import InvalidPayload, SetupError
from receiver.protocol.decode import NotAnUpdate, decode
from receiver.protocol.text_files import open_text
from receiver.replay.scanner import Broken, Scanner, without_framing

STANDARD_INPUT = Path("-")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse", ".txt", ".log")

_GZIP_MAGIC = b"\x1f\x8b"
_BLANK = re.compile(r"[\s\ufeff\[\]]*|\s*(?:#|//).*\s*")  # an empty array or a comment is no text
_MAX_HELD = 10_000  # problems that wait for the file's first update
_BAD_HEADERS = "$.headers must be an object, or a list of names and values"
_EXPECTED = 'expected JSON objects such as {"statusUpdate": ...} or {"kind": "task", ...}'


class FileEntry(Struct, frozen=True, kw_only=True):
    """One delivery of a file. With a `problem`, it could not be read and has no body."""

    place: str
    body: bytes = b""
    headers: dict[str, str] = {}  # names in lower case
    source: str | None = None
    ref: str | None = None
    topic: str | None = None
    problem: str | None = None


def find_files(
    paths: Iterable[Path], on_other: Callable[[Path], None] = lambda file: None
) -> list[Path]:
    """`paths`, with each folder replaced by the payload files below it in natural order.

    `on_other` is told of the folders' other files, apart from hidden ones.
    """
    files: list[Path] = []
    for path in paths:
        if path == STANDARD_INPUT or not path.is_dir():
            files.append(path)
            continue
        found = []
        for file in path.rglob("*"):
            if file.is_dir() or any(name.startswith(".") for name in file.relative_to(path).parts):
                continue
            if file.name.lower().removesuffix(".gz").endswith(SUFFIXES):
                found.append(file)
            else:
                on_other(file)
        if not found:
            raise SetupError(f"{path} holds no payload files ({', '.join(SUFFIXES)})")
        files += sorted(found, key=_natural_order)
    return files


def _natural_order(path: Path) -> list[list[str | int]]:
    names = (*path.parent.parts, path.stem)
    pieces = [re.split(r"(\d+)", name.casefold()) for name in names]
    order = [[int(text) if n % 2 else text for n, text in enumerate(name)] for name in pieces]
    return [*order, [path.name]]


def read_paths(
    paths: Iterable[Path], on_read: Callable[[int], None] = lambda size: None
) -> Iterator[FileEntry]:
    """The entries of files, folders and `-`. `on_read` is told how many bytes were read."""
    for path in find_files(paths):
        piped = path == STANDARD_INPUT
        name = "<stdin>" if piped else str(path)
        try:
            with open(0 if piped else path, "rb", closefd=not piped) as file:
                yield from _FileReader(name, file, on_read).entries()
        except (gzip.BadGzipFile, zlib.error, EOFError):
            yield FileEntry(place=name, problem="is a gzip file that is damaged or cut short")
        except OSError as error:
            yield FileEntry(place=name, problem=f"cannot be read: {error.strerror}")
        except UnicodeError:
            yield FileEntry(place=name, problem="is damaged UTF-16 or not text; save it as UTF-8")


class _FileReader:
    def __init__(self, name: str, file: io.BufferedReader, on_read: Callable[[int], None]) -> None:
        self._name = name
        self._file = file
        self._on_read = on_read
        self._lines_of_text = 0

    def entries(self) -> Iterator[FileEntry]:
        """Each entry, or one problem for the whole file if nothing in it is like an update."""
        scanned = self._scan()
        held: list[FileEntry] = []
        count = 0
        for entry, may_be_update in scanned:
            if may_be_update and (problem := _why_no_update(entry)):
                entry, may_be_update = FileEntry(place=entry.place, problem=problem), False
            if may_be_update:
                yield from held
                if count > len(held):
                    more = f"{count - len(held):,} further entries are no A2A updates either"
                    yield FileEntry(place=self._name, problem=more)
                yield entry
                yield from (entry for entry, _ in scanned)
                return
            count += 1
            if count <= _MAX_HELD:
                held.append(entry)
        if held:
            found = "one entry, which" if count == 1 else f"{count:,} entries, of which the first"
            problem = f"no A2A update in the file: {_EXPECTED}, but found {found}"
            yield FileEntry(place=held[0].place, problem=f"{problem} is {held[0].problem}")
        elif self._lines_of_text:
            found = f"{self._lines_of_text:,} line{'s' * (self._lines_of_text > 1)} of other text"
            problem = f"no A2A update in the file: {_EXPECTED}, but found only {found}"
            yield FileEntry(place=self._name, problem=problem)

    def _scan(self) -> Iterator[tuple[FileEntry, bool]]:
        """Each entry, and whether it is JSON or was meant to be."""
        for found in Scanner(without_framing(self._lines())):
            place = self._name if found.line is None else f"{self._name}:{found.line}"
            if isinstance(found, Broken):
                yield FileEntry(place=place, problem=found.problem), found.is_json
            elif not _is_ping(found.value):
                yield _read_entry(place, found.text, found.value), True

    def _lines(self) -> Iterator[str]:
        file = content = self._file
        if file.peek(2).startswith(_GZIP_MAGIC):
            content = io.BufferedReader(gzip.GzipFile(fileobj=file))
        has_size, position = file.seekable(), 0
        with open_text(content, errors="surrogateescape") as text:
            for line in text:
                if has_size and (read := file.tell() - position):
                    self._on_read(read)
                    position += read
                self._lines_of_text += not _BLANK.fullmatch(line)
                yield line


def _is_ping(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") == "ping" and len(value) <= 2


def _why_no_update(entry: FileEntry) -> str | None:
    """What the entry is, if it is JSON with nothing of an update. The intake judges the rest."""
    try:
        if entry.problem is None:
            decode(entry.body, max_id_length=sys.maxsize)
    except NotAnUpdate as error:
        return f"not an A2A update but {error.found}"
    except InvalidPayload:
        pass
    return None


def _read_entry(place: str, text: str, value: object) -> FileEntry:
    """A body by itself, or a recording that has it in `body`. `value` is `text`, parsed."""
    try:
        body = text.encode()
    except UnicodeEncodeError:
        return FileEntry(place=place, problem="not UTF-8; save the file as UTF-8")
    if not (isinstance(value, dict) and "body" in value):
        return FileEntry(place=place, body=body)
    try:
        return _read_recording(place, value)
    except InvalidPayload as error:
        return FileEntry(place=place, problem=f"not a recording: {error}")


def _read_recording(place: str, recording: dict[str, Any]) -> FileEntry:
    # By hand, since msgspec refuses the lone surrogates that a refused body may have.
    body = recording["body"]
    if isinstance(body, dict):  # compact, so that it is no larger than it was when it was sent
        body = json.dumps(body, separators=(",", ":"), ensure_ascii=False)
    if not isinstance(body, str):
        raise InvalidPayload("$.body must be an object, or its JSON as a string")
    for name in ("source", "ref", "topic"):
        if not isinstance(recording.get(name), str | None):
            raise InvalidPayload(f"$.{name} must be a string")
    return FileEntry(
        place=place,
        body=body.encode(errors="backslashreplace"),  # which is a lone surrogate's JSON escape
        headers=_read_headers(recording.get("headers")),
        source=recording.get("source"),
        ref=recording.get("ref"),
        topic=recording.get("topic"),
    )


def _read_headers(headers: object) -> dict[str, str]:
    """An object, or a list as browsers and proxies save it."""
    if isinstance(headers, dict):
        headers = list(headers.items())
    if not isinstance(headers, list | None):
        raise InvalidPayload(_BAD_HEADERS)
    read = {}
    for header in headers or ():
        if isinstance(header, dict):
            header = header.get("name", header.get("key")), header.get("value")
        if not (isinstance(header, list | tuple) and len(header) == 2 and type(header[0]) is str):
            raise InvalidPayload(_BAD_HEADERS)
        name, value = header
        if value is not None:
            values = value if isinstance(value, list) else [value]
            read[name.lower()] = ", ".join(map(str, values))
    return read
