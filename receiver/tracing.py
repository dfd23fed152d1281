"""OpenTelemetry spans. Without the extra `otel`, each call here does nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

SpanKind = Literal["SERVER", "CLIENT", "CONSUMER"]


def span(
    name: str, kind: SpanKind, parent: str | None = None, **attributes: str | int | None
) -> AbstractContextManager[object]:
    """A span around a block. `parent` is a W3C `traceparent`; without it, the current span."""
    return nullcontext()


def traceparent() -> str | None:
    """The current span as a W3C `traceparent`, or None if there is none."""
    return None


def mark_failed(error_type: str) -> None:
    """Give the current span the status "error". An error's text may hold a payload."""


def configure() -> None:
    """Export spans as the `OTEL_*` variables say. Only the `receiver` command calls this."""
