"""The processors that turn a log event into a line in which a sender's text stays text."""

import json
import os
import time
from functools import lru_cache
from textwrap import indent

import msgspec
from structlog.dev import ConsoleRenderer, plain_traceback
from structlog.processors import TimeStamper, add_log_level, format_exc_info
from structlog.typing import EventDict, Processor

_encode = msgspec.json.Encoder(enc_hook=repr).encode


def json_processors() -> list[Processor]:
    return [format_exc_info, add_log_level, TimeStamper("iso"), _render_json]


def json_info_line(event: str, fields: EventDict) -> bytes:
    """What `json_processors` make of a plain info event, in a third of the time."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    fields["event"] = event
    fields["level"] = "info"
    fields["timestamp"] = f"{_utc(seconds)}.{microseconds:06}Z"
    return _to_ascii_json(fields) + b"\n"


@lru_cache(maxsize=1)
def _utc(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def terminal_processors() -> list[Processor]:
    renderer = ConsoleRenderer(
        colors=not os.environ.get("NO_COLOR"),
        sort_keys=False,
        exception_formatter=plain_traceback,
    )
    timestamp = TimeStamper("%H:%M:%S", utc=False)
    return [format_exc_info, add_log_level, timestamp, _escape_for_terminal, renderer]


def printable(text: str) -> str:
    """The text with its control characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _render_json(_logger: object, _level: str, event: EventDict) -> str:
    return _to_ascii_json(event).decode()


def _to_ascii_json(event: EventDict) -> bytes:
    """ASCII, so that no control character reaches whoever reads the file."""
    try:
        if (line := _encode(event)).isascii():
            return line
        event = json.loads(line)
    except (TypeError, ValueError, RecursionError):  # lone surrogates, odd keys, cycles
        event = {
            key: value if isinstance(value, str | int | None) else repr(value)
            for key, value in event.items()
        }
    return json.dumps(event, separators=(",", ":")).encode()


def _escape_for_terminal(_logger: object, _level: str, event: EventDict) -> EventDict:
    traceback = str(event.pop("exception", ""))
    escaped = {
        printable(key): printable(str(value)) for key, value in event.items() if value is not None
    }
    if traceback:
        # Indented, so that the text of an exception cannot pass for a log line.
        escaped["exception"] = indent("\n".join(map(printable, traceback.splitlines())), "    ")
    return escaped
