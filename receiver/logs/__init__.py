"""Log lines on standard error: readable on a terminal, JSON otherwise.

Only the command configures logging. A program that embeds the receiver keeps its own.
"""

import atexit
import logging
import os
import sys
from contextlib import suppress
from traceback import format_exception
from typing import cast

import structlog
from structlog.typing import FilteringBoundLogger

from receiver.logs.queue import LogQueue
from receiver.logs.rendering import json_info_line, json_processors, printable, terminal_processors

__all__ = ["configure", "dropped_lines", "flush", "log", "printable"]

# Below warning, these log URLs and SQL parameters, which may hold credentials and payloads.
_LIBRARIES = ("aiosqlite", "asyncio", "httpcore", "httpx", "uvicorn", "watchfiles")
_STDERR = 2

_queue: LogQueue | None = None


class _Log:
    """The package's own events, safe under whatever logging a host has or lacks.

    A call never raises. A traceback goes as text, since a renderer that gets the exception may
    show its frames' variables, and those hold credentials.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self, direct: LogQueue | None = None) -> None:
        """Follow a new configuration. structlog keeps a logger as it was at its first use."""
        self._direct = direct
        self._logger = structlog.get_logger()

    def info(self, event: str, **fields: object) -> None:
        if self._direct:
            self._direct.put(json_info_line(event, fields))
        else:
            self._emit("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._emit("warning", event, fields)

    def error(self, event: str, *, cause: BaseException | None = None, **fields: object) -> None:
        if cause is not None:
            fields["exception"] = type(cause).__name__
            with suppress(Exception):  # an exception's own methods may raise
                fields["exception"] = "".join(format_exception(cause)).rstrip()
        self._emit("error", event, fields)

    def bind(self, **fields: object) -> FilteringBoundLogger:
        if structlog.is_configured():
            return cast(FilteringBoundLogger, structlog.get_logger().bind(**fields))
        return _unconfigured_logger(fields)

    def _emit(self, level: str, event: str, fields: dict[str, object]) -> None:
        try:
            if structlog.is_configured():
                getattr(self._logger, level)(event, **fields)
            else:
                getattr(_unconfigured_logger(fields), level)(event)
        except Exception:
            return


log = _Log()


def _unconfigured_logger(fields: dict[str, object]) -> FilteringBoundLogger:
    """Unconfigured, structlog would print a sender's raw text amid the program's own output."""
    escaped = {
        name: printable(value) if isinstance(value, str) and name != "exception" else value
        for name, value in fields.items()
    }
    logger = structlog.wrap_logger(structlog.PrintLogger(sys.stderr))
    return cast(FilteringBoundLogger, logger.bind(**escaped))


def configure(level: str = "info", *, direct: bool = False) -> None:
    """Send structlog's and the standard library's events from `level` up to standard error.

    With `direct`, our own JSON info lines bypass structlog, since each push logs two. It is for a
    process in which no other code adds processors.
    """
    global _queue
    if _queue is None:
        _queue = LogQueue(_STDERR, lambda count: log.warning("log.dropped", lines=count))
        atexit.register(flush)
    output = _QueuedOutput(_queue)
    number = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=terminal_processors() if os.isatty(_STDERR) else json_processors(),
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=lambda *_: output,
        cache_logger_on_first_use=True,
    )
    is_json_info = number <= logging.INFO and not os.isatty(_STDERR)
    log.reset(_queue if direct and is_json_info else None)
    logging.basicConfig(handlers=[_StandardLibraryHandler()], level=number, force=True)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(max(number, logging.WARNING))


def flush() -> None:
    """Write the queued lines. Call it before `os._exit`; an ordinary exit does it by itself."""
    if _queue:
        _queue.flush()


def dropped_lines() -> int:
    """How many lines this process has lost because standard error did not take them."""
    return _queue.dropped if _queue else 0


class _QueuedOutput:
    """What structlog calls with each rendered line."""

    def __init__(self, queue: LogQueue) -> None:
        self._put = queue.put

    def msg(self, line: str) -> None:
        self._put(f"{line}\n".encode())

    debug = info = warning = error = critical = msg


class _StandardLibraryHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._log = structlog.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
            self._log.log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
        except Exception:
            self.handleError(record)
