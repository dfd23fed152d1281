"""Finding the JSON objects in a text: JSON Lines, an array, an event stream, a log or a capture.

All of these are JSON objects with something between them, so one scanner reads them all. It holds
one object in memory, or one line if that is more.
"""

import json
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

# Where an object begins within other text. `{name}` and `{}` are not taken for one.
_OBJECT_START = r"""\{[ \t]*(?:["'\\]|$)"""
_NEXT_OBJECT = re.compile(_OBJECT_START, re.MULTILINE)
_TAG = re.compile(rf"\{{[\w .:-]+\}}.*?(?={_OBJECT_START})", re.MULTILINE)  # "{main} got {..."
_ARRAY_START = re.compile(r"\[[\[ \t]*(?:[{\]]|$)", re.MULTILINE)
_QUOTED_KEY = re.compile(r'\{\s*"')
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# What may begin a line, even inside an object: the byte-order mark of a concatenated file, an event
# stream's fields, a comment, a Markdown fence.
_FRAMING = re.compile(
    r"\ufeff*(?:data: ?(?:\[DONE\]|\{\}$)?|:.*|(?:event|id|retry):[^{\n]*$|[ \t]*(?:#|//|```).*)?"
)
_PING_EVENT = re.compile(r"event: ?(?:ping|heartbeat|keep-?alive)\s*$", re.IGNORECASE)
_DECODER = json.JSONDecoder()


class Found(Struct, frozen=True, kw_only=True):
    """A JSON value, as text and parsed."""

    line: int
    text: str
    value: object


class Broken(Struct, frozen=True, kw_only=True):
    line: int | None
    problem: str
    is_json: bool = True  # False: it may be other text that happens to have a brace


def without_framing(lines: Iterable[str]) -> Iterator[str]:
    """The lines without colours, comments, and an event stream's field names and pings."""
    in_ping = False
    for line in lines:
        in_ping = bool(_PING_EVENT.match(line)) or (in_ping and line.startswith(("data:", "id:")))
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        yield "\n" if in_ping else _FRAMING.sub("", line, count=1)


class Scanner:
    """A position in a text that is read by whole lines, as far as the next value needs."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._line = 1
        self._text = ""
        self._at = 0

    def __iter__(self) -> Iterator[Found | Broken]:
        open_arrays = 0
        damaged = False  # Skipping a broken value may skip brackets too, so they no longer add up.
        while character := self._next_character():
            if _ARRAY_START.match(self._text, self._at) or (character == "]" and open_arrays):
                open_arrays += 1 if character == "[" else -1
                self._skip_to(self._at + 1)
            elif character == "{" and (tag := _TAG.match(self._text, self._at)):
                self._skip_to(tag.end())
            elif character == "{" or (open_arrays and not damaged):
                found = self._take_value()
                damaged = damaged or isinstance(found, Broken)
                yield found
            else:
                end = self._text.find("\n", self._at) + 1 or len(self._text)
                start = _NEXT_OBJECT.search(self._text, self._at, end)
                self._skip_to(start.start() if start else end)
        if open_arrays and not damaged:
            yield Broken(line=None, problem="ends inside an array; the file may be cut short")

    def _skip_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _next_character(self) -> str:
        """Moves to the first character that is no separator. Empty at the end."""
        while True:
            if between := _BETWEEN.match(self._text, self._at):
                self._skip_to(between.end())
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_on():
                return ""

    def _take_value(self) -> Found | Broken:
        line = self._line
        try:
            value, end = self._parse()
        except (ValueError, RecursionError) as error:
            is_json = bool(_QUOTED_KEY.match(self._text, self._at))
            broken = Broken(line=line, problem=self._explain(error), is_json=is_json)
            self._skip_broken_value()
            return broken
        text = self._text[self._at : end]
        self._skip_to(end)
        return Found(line=line, text=text, value=value)

    def _parse(self) -> tuple[object, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an unfinished value fails at the very end.
                if error.pos < len(self._text) or not self._read_on():
                    raise

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, json.JSONDecodeError):
            return "not usable JSON: it is nested too deeply, or a number is too long"
        if error.pos >= len(self._text):
            return "not valid JSON: the file ends inside it"
        line = self._line + self._text.count("\n", self._at, error.pos)
        what = error.msg.removesuffix(" at")
        found = self._text[error.pos]
        hint = ". If Python printed it, log json.dumps(body) instead" if found == "'" else ""
        return f"not valid JSON: {what} at line {line}, column {error.colno}, found {found!a}{hint}"

    def _skip_broken_value(self) -> None:
        """Moves to the next line that opens an object, indented no further than this one."""
        start = self._text[self._line_start() : self._at]
        indent = len(start) - len(start.lstrip(" \t["))
        after_text = rf"""[^\s"'\]{{}}][^\n]*?{_OBJECT_START}"""
        opening = re.compile(rf"^[ \t\[,]{{0,{indent}}}(?=\{{|{after_text})", re.MULTILINE)
        found = opening.search(self._text, self._at + 1)
        while not found:
            self._skip_to(len(self._text))
            if not self._read_on():
                return
            found = opening.search(self._text)
        self._skip_to(found.end())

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
