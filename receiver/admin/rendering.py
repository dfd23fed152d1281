"""Templates, and the filters that turn the ledger's values into text for people."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from receiver.ledger.runs.model import DISCARDABLE, RETRIABLE
from receiver.protocol.model import Part

# Controls, direction overrides and lone surrogates: invisible, misleading, or not encodable.
_UNPRINTABLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def render(template: str, **context: Any) -> str:
    page = _templates.get_template(template).render(context)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", page)


def link(path: str, **query: object) -> str:
    """A path with those query parameters that have a value."""
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def _period(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _utc(moment: float, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(moment, UTC).strftime(pattern)


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}… ({len(text) - length:,} more)"


def _pretty(value: object, length: int = 5000) -> str:
    """The start of a value as JSON. The rest is not encoded: pushes share this event loop."""
    text = ""
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > length:
            return f"{text[:length]}…"
    return text


def _joined(parts: Iterable[Part]) -> Iterator[Part | str]:
    """Parts, with each stretch of streamed text as one string."""
    for is_text, stretch in groupby(parts, lambda part: part.text is not None):
        if is_text:
            yield "".join(part.text or "" for part in stretch)
        else:
            yield from stretch


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, retriable=RETRIABLE, discardable=DISCARDABLE)
_templates.filters.update(
    clip=_clip,
    joined=_joined,
    number="{:,}".format,
    period=_period,
    pretty=_pretty,
    utc=_utc,
)
_templates.tests["web_url"] = lambda url: url.lower().startswith(("http://", "https://"))
