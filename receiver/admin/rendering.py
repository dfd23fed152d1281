"""Templates, and the filters that turn the ledger's values into text for people."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby
from typing import Any
from urllib.parse import urlencode, urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined

from receiver.ledger.reports.rows import TASK_PROBLEMS
from receiver.ledger.runs.model import DISCARDABLE, RETRIABLE
from receiver.ledger.tasks.notice import NOTICES
from receiver.protocol.model import TERMINAL, Part, join_text

# Control characters are invisible, direction overrides mislead, and lone surrogates cannot be
# encoded. A page shows them as escapes.
_UNPRINTABLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def render(template: str, **context: Any) -> str:
    page = _templates.get_template(template).render(context)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", page)


def link(address: str, /, **query: object) -> str:
    """`address`, with those query parameters added that have a value."""
    if not (given := {name: value for name, value in query.items() if value}):
        return address
    path, hash_sign, fragment = address.partition("#")
    separator = "&" if "?" in path else "?"
    return f"{path}{separator}{urlencode(given, doseq=True, errors='replace')}{hash_sign}{fragment}"


def join_chunks(parts: Iterable[Part]) -> Iterator[Part | str]:
    """The parts, with consecutive text parts joined into one string."""
    for is_text, group in groupby(parts, lambda part: part.text is not None):
        if is_text:
            yield join_text(group)
        else:
            yield from group


def _period(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _rate(per_second: float) -> str:
    """As a handler's `rate` is written, in the shortest unit that gives a whole number."""
    for unit, seconds in (("s", 1), ("m", 60)):
        if (attempts := round(per_second * seconds, 6)) >= 1 and attempts.is_integer():
            return f"{attempts:g}/{unit}"
    return f"{per_second * 3600:g}/h"


def _utc(moment: float, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(moment, UTC).strftime(pattern)


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _origin(url: str) -> str:
    """A URL without its user, path and query, any of which may hold a credential."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _pretty(value: object, length: int) -> str:
    """A value as indented JSON, up to the first piece beyond `length` characters.

    Encoding all of a large value would hold up pushes, which share this event loop.
    """
    text = ""
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > length:
            break
    return text


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    retriable=RETRIABLE,
    discardable=DISCARDABLE,
    resendable=("refused", "unsure", "discarded"),
    terminal=TERMINAL,
    notices=NOTICES,
    task_problems=TASK_PROBLEMS,
)
_templates.filters.update(
    clip=_clip,
    join_chunks=join_chunks,
    number="{:,}".format,
    origin=_origin,
    period=_period,
    pretty=_pretty,
    rate=_rate,
    utc=_utc,
)
_templates.tests["web_url"] = lambda url: url.lower().startswith(("http://", "https://"))
