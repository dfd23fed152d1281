"""Text in a form that every database takes. PostgreSQL refuses NUL, and both lone surrogates."""

import re
from typing import TypeVar

Text = TypeVar("Text", str, str | None)

_UNSAFE = re.compile("[\x00\ud800-\udfff\\\\]")
_ESCAPED = re.compile(r"\\u([0-9a-f]{4})")


def escape(text: Text) -> Text:
    return text and _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def unescape(text: Text) -> Text:
    return text and _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)
