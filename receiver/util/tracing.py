"""OpenTelemetry spans.

Spans are made only once a tracer provider is set, by `configure` or by a host program. Until
then nothing here imports OpenTelemetry, and each call returns at once.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from receiver.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry.propagators.textmap import TextMapPropagator
    from opentelemetry.trace import Tracer, TracerProvider

SpanKind = Literal["SERVER", "CLIENT", "CONSUMER"]

HEADERS = ("traceparent", "tracestate", "baggage")

_NO_SPAN = nullcontext()
_EXPORT_VARIABLES = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)


def span(
    name: str, kind: SpanKind, parent: str | None = None, **attributes: str | int | None
) -> AbstractContextManager[object]:
    """A span around a block. `parent` is a stored `context()`; without it, the current span."""
    if (provider := _provider()) is None:
        return _NO_SPAN
    return _span(provider, name, kind, parent, attributes)


@contextmanager
def _span(
    provider: "TracerProvider",
    name: str,
    kind: SpanKind,
    parent: str | None,
    attributes: Mapping[str, str | int | None],
) -> Iterator[None]:
    from opentelemetry import trace

    with (
        continuing(parent),
        _tracer(provider).start_as_current_span(
            name,
            kind=trace.SpanKind[kind],
            attributes={
                "a2a.task.id" if key == "task" else f"a2a.{key}": _attribute(value)
                for key, value in attributes.items()
                if value is not None
            },
            # Either would export the exception's text, which may hold a payload.
            record_exception=False,
            set_status_on_exception=False,
        ),
    ):
        try:
            yield
        except Exception as error:
            mark_failed(type(error).__name__)
            raise


@contextmanager
def continuing(stored: str | None) -> Iterator[None]:
    """Run a block in the trace, and with the baggage, that `context()` gave earlier."""
    if not stored or _provider() is None:
        yield
        return
    from opentelemetry.context import Context, attach, detach

    carrier = dict(zip(HEADERS, stored.split("\n"), strict=False))
    token = attach(_propagator().extract(carrier, Context()))
    try:
        yield
    finally:
        detach(token)


def headers() -> dict[str, str]:
    """The W3C headers that pass the current trace and its baggage on."""
    carrier: dict[str, str] = {}
    if _provider() is not None:
        _propagator().inject(carrier)
    return carrier


def context(given: Mapping[str, str] | None = None) -> str | None:
    """The current trace, or that of the `given` headers, as text with a line for each header."""
    if not (found := headers() if given is None else given):
        return None
    return "\n".join(found.get(name, "") for name in HEADERS).rstrip() or None


def mark_failed(error_type: str) -> None:
    """Give the current span the status "error"."""
    if _provider() is not None:
        from opentelemetry import trace

        trace.get_current_span().set_status(trace.StatusCode.ERROR)
        trace.get_current_span().set_attribute("error.type", error_type)


def configure() -> None:
    """Export spans if the extra `otel` is installed and an `OTEL_*` variable says where to."""
    is_wanted = any(map(os.environ.get, _EXPORT_VARIABLES))
    if not is_wanted or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")) or _provider():
        return
    from importlib.metadata import entry_points

    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    is_named = os.environ.get("OTEL_SERVICE_NAME") or "service.name=" in os.environ.get(
        "OTEL_RESOURCE_ATTRIBUTES", ""
    )
    resource = Resource.create({} if is_named else {"service.name": "a2a-receiver"})
    provider = TracerProvider(resource=resource)
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in _exporter_names():
        if name not in installed.names:
            raise SetupError(
                f"the OTEL_* variables ask for the trace exporter {name}, which is not installed. "
                f"There are: {', '.join(sorted(installed.names))}"
            )
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    trace.set_tracer_provider(provider)


def flush() -> None:
    """Export the spans that are waiting, before the process ends."""
    if force_flush := getattr(_provider(), "force_flush", None):
        force_flush(2000)


def _exporter_names() -> list[str]:
    """As OpenTelemetry's entry points name them."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    names = map(str.strip, (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","))
    return [otlp if name == "otlp" else name for name in names if name != "none"]


def _provider() -> "TracerProvider | None":
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider: TracerProvider = trace.get_tracer_provider()
    is_unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_unset else provider


@cache
def _tracer(provider: "TracerProvider") -> "Tracer":
    return provider.get_tracer("a2a-receiver")


@cache
def _propagator() -> "TextMapPropagator":
    from opentelemetry.baggage.propagation import W3CBaggagePropagator
    from opentelemetry.propagators.composite import CompositePropagator
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])


def _attribute(value: str | int) -> str | int:
    """A sender's lone surrogate would fail the export of every span in its batch."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
