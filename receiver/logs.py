"""Log lines on standard error: readable on a terminal, JSON otherwise.

Only the command configures logging. A program that embeds the receiver keeps its own.
"""

import json
import logging
import os
import sys
import time
from functools import lru_cache
from traceback import format_exception
from typing import cast

import msgspec
import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

# Below warning, these log URLs and SQL parameters, which may hold credentials and payloads.
_LIBRARIES = ("aiosqlite", "asyncio", "httpcore", "httpx", "uvicorn", "watchfiles")
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "31", "critical": "1;31"}

_encode = msgspec.json.Encoder(enc_hook=repr).encode


class _Log:
    """The package's own events, safe under whatever logging a host has or lacks.

    A call never raises. A traceback goes as text, since a renderer that gets the exception may
    show its frames' variables, and those hold credentials.
    """

    def __init__(self) -> None:
        self._logger = structlog.get_logger()

    def info(self, event: str, **fields: object) -> None:
        self._emit("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._emit("warning", event, fields)

    def error(self, event: str, *, cause: BaseException | None = None, **fields: object) -> None:
        if cause is not None:
            fields["exception"] = "".join(format_exception(cause)).rstrip()
        self._emit("error", event, fields)

    def bind(self, **fields: object) -> FilteringBoundLogger:
        return cast(FilteringBoundLogger, structlog.get_logger().bind(**_fit_to_print(fields)))

    def _emit(self, level: str, event: str, fields: dict[str, object]) -> None:
        try:
            getattr(self._logger, level)(event, **_fit_to_print(fields))
        except Exception:
            return


log = _Log()


def _fit_to_print(fields: dict[str, object]) -> dict[str, object]:
    """Unconfigured, structlog prints a sender's text as it is."""
    if structlog.is_configured():
        return fields
    return {
        name: printable(value) if isinstance(value, str) and name != "exception" else value
        for name, value in fields.items()
    }


def configure(level: str = "info") -> None:
    """Send structlog's and the standard library's events from `level` up to standard error."""
    number = logging.getLevelNamesMapping()[level.upper()]
    render: Processor = _json_line
    if sys.stderr.isatty():
        render = _TerminalLine(colour=not os.environ.get("NO_COLOR"))
    structlog.configure(
        processors=[structlog.processors.format_exc_info, render],
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Bridge()], level=number, force=True)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(max(number, logging.WARNING))


class _Stderr:
    def msg(self, line: str) -> None:
        # A full disk or a closed pipe must not fail the delivery that is being logged.
        try:
            sys.stderr.write(line)
        except (OSError, ValueError):
            return

    debug = info = warning = error = critical = msg


class _Bridge(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._log = structlog.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
            self._log.log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
        except Exception:
            self.handleError(record)


def _json_line(_: object, level: str, event: EventDict) -> str:
    second, fraction = divmod(time.time_ns() // 1_000_000, 1000)
    event["level"] = level
    event["timestamp"] = f"{_utc(second)}.{fraction:03}Z"
    try:
        line = _encode(event).decode()
    except (TypeError, ValueError, RecursionError):  # lone surrogates, odd keys, cycles
        plain = {
            key: value if isinstance(value, str | int | None) else repr(value)
            for key, value in event.items()
        }
        return json.dumps(plain, separators=(",", ":")) + "\n"
    if not line.isascii():  # escaped, so that no control character reaches whoever reads the file
        line = json.dumps(json.loads(line), separators=(",", ":"))
    return line + "\n"


@lru_cache(maxsize=1)
def _utc(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class _TerminalLine:
    def __init__(self, *, colour: bool) -> None:
        self._colour = colour

    def __call__(self, _: object, level: str, event: EventDict) -> str:
        traceback = str(event.pop("exception", ""))
        words = [
            self._paint("2", time.strftime("%H:%M:%S")),
            self._paint(_COLOURS[level], f"{level:7}"),
            self._paint("1", f"{printable(str(event.pop('event', ''))):20}"),
        ]
        for key, value in event.items():
            if value is not None:
                shown = str(value)
                if not shown or " " in shown:
                    shown = repr(shown)
                words.append(self._paint("36", f"{printable(key)}=") + printable(shown))
        # Indented, so that the text of an exception cannot pass for a log line.
        lines = [f"    {printable(line)}\n" for line in traceback.splitlines()]
        return " ".join(words) + "\n" + "".join(lines)

    def _paint(self, code: str, text: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour else text


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
