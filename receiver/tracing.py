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
