"""Reading payload files: one body, an array, JSON Lines, bodies in a row, or an event stream.

All of these are JSON values with something between them, so one scanner reads them all, and a
file's name decides nothing. It holds one entry in memory, or one line if that is more.
"""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from receiver.errors import SetupError

STANDARD_INPUT = Path("-")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse", ".txt")

# What may begin a line and is not JSON: the byte-order mark of a concatenated file, an event
# stream's fields, a comment, a Markdown fence.
_FRAMING = re.compile(
    r"\ufeff*(?:data: ?(?:\[DONE\])?|(?:event|id|retry|):.*|[ \t]*(?:#|//|```).*)?"
)
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder()


class FileEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One delivery of a file. With a `problem`, it could not be read and has no body."""

    place: str
    body: bytes = b""
    headers: dict[str, str] = {}
    source: str | None = None
    ref: str | None = None
    problem: str | None = None


class _Recording(msgspec.Struct):
    body: str | dict[str, Any]
    headers: dict[str, Any] | None = None
    source: str | None = None
    ref: str | None = None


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
            if file.suffix.lower() in SUFFIXES:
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
    """The entries of files, folders and `-`. `on_read` is told roughly how many bytes passed."""
    for path in find_files(paths):
        piped = path == STANDARD_INPUT
        name = "<stdin>" if piped else str(path)
        try:
            with open(0 if piped else path, "rb", closefd=not piped) as file:
                yield from _entries(name, _lines(file, on_read))
        except OSError as error:
            yield FileEntry(place=name, problem=f"cannot be read: {error.strerror}")
        except UnicodeError:
            yield FileEntry(place=name, problem="is damaged UTF-16 or not text; save it as UTF-8")


def _lines(file: io.BufferedReader, on_read: Callable[[int], None]) -> Iterator[str]:
    encoding = json.detect_encoding(file.peek(4)[:4])
    width = len("  ".encode(encoding)) - len(" ".encode(encoding))
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        for line in text:
            on_read(len(line) * width)
            yield _FRAMING.sub("", line, count=1)


def _entries(name: str, lines: Iterator[str]) -> Iterator[FileEntry]:
    scanner = _Scanner(lines)
    open_arrays = 0
    damaged = False  # Skipping a broken value may skip brackets too, so they no longer add up.
    while character := scanner.next_character():
        place = f"{name}:{scanner.line}"
        if character == "[" or (character == "]" and (open_arrays or damaged)):
            open_arrays += 1 if character == "[" else -1
            scanner.skip(1)
            continue
        try:
            text, value = scanner.value()
        except (ValueError, RecursionError) as error:
            yield FileEntry(place=place, problem=scanner.explain(error))
            scanner.skip_broken_value()
            damaged = True
        else:
            yield _entry(place, text, value)
    if open_arrays and not damaged:
        yield FileEntry(place=name, problem="ends inside an array; the file may be cut short")


def _entry(place: str, text: str, value: object) -> FileEntry:
    try:
        body = text.encode()
    except UnicodeEncodeError:
        return FileEntry(place=place, problem="not UTF-8; save the file as UTF-8")
    if not (isinstance(value, dict) and "body" in value):
        return FileEntry(place=place, body=body)
    try:
        recording = msgspec.convert(value, _Recording)
    except (msgspec.ValidationError, UnicodeError) as error:
        return FileEntry(place=place, problem=f"not a recording: {error}")
    sent = recording.body if isinstance(recording.body, str) else json.dumps(recording.body)
    headers = {
        name.lower(): ", ".join(map(str, header)) if isinstance(header, list) else str(header)
        for name, header in (recording.headers or {}).items()
        if header is not None
    }
    # For a lone surrogate, backslashreplace writes exactly its JSON escape.
    body = sent.encode(errors="backslashreplace")
    return FileEntry(
        place=place, body=body, headers=headers, source=recording.source, ref=recording.ref
    )


class _Scanner:
    """A position in a text that is read by whole lines, as far as the next value needs."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.line = 1
        self._lines = lines
        self._text = ""
        self._at = 0

    def skip(self, length: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + length)
        self._at += length

    def next_character(self) -> str:
        """Moves to the first character that is no separator. Empty at the end."""
        while True:
            if between := _BETWEEN.match(self._text, self._at):
                self.skip(between.end() - self._at)
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_on():
                return ""

    def value(self) -> tuple[str, object]:
        """Takes the JSON value that starts here, as text and parsed."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an unfinished value fails at the very end.
                if error.pos < len(self._text) or not self._read_on():
                    raise
            else:
                text = self._text[self._at : end]
                self.skip(len(text))
                return text, value

    def explain(self, error: Exception) -> str:
        if not isinstance(error, json.JSONDecodeError):
            return "not usable JSON: it is nested too deeply, or a number is too long"
        if error.pos >= len(self._text):
            return "not valid JSON: the file ends inside it"
        line = self.line + self._text.count("\n", self._at, error.pos)
        what = error.msg.removesuffix(" at")
        found = self._text[error.pos]
        return f"not valid JSON: {what} at line {line}, column {error.colno}, found {found!a}"

    def skip_broken_value(self) -> None:
        """Moves to the next line that opens an object, indented no further than this one."""
        start = self._text[self._line_start() : self._at]
        indent = len(start) - len(start.lstrip(" \t["))
        opening = re.compile(rf"^[ \t\[,]{{0,{indent}}}(?=\{{)", re.MULTILINE)
        found = opening.search(self._text, self._at + 1)
        while not found:
            self.skip(len(self._text) - self._at)
            if not self._read_on():
                return
            found = opening.search(self._text)
        self.skip(found.end() - self._at)

    def _line_start(self) -> int:
        return self._text.rfind("\n", 0, self._at) + 1

    def _read_on(self) -> bool:
        """Drops the lines that are done with and reads more. False at the end."""
        start = self._line_start()
        kept = self._text[start:]
        more: list[str] = []
        size = 0
        # Doubling keeps the repeated parsing of a long value linear. A brace in the margin ends
        # a pretty-printed body, which should not wait for the next one to come down a pipe.
        for line in self._lines:
            more.append(line)
            size += len(line)
            if size >= len(kept) or line.startswith("}"):
                break
        if more:
            self._text = kept + "".join(more)
            self._at -= start
        return bool(more)
