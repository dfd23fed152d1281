"""Text in a form that every database takes. PostgreSQL refuses NUL, and both lone surrogates."""

import glob
import re
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.statements import Dialect

Text = TypeVar("Text", str, str | None)
R = TypeVar("R", bound=Struct)

_UNSAFE = re.compile("[\x00\ud800-\udfff\\\\]")
_ESCAPED = re.compile(r"\\u([0-9a-f]{4})")
_LONGEST_SEARCH = 2048  # characters. SQLite refuses a pattern of more than 50,000 bytes


def escape(text: Text) -> Text:
    return text and _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def unescape(text: Text) -> Text:
    if text is None or "\\" not in text:
        return text
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def unescape_fields(row: R, *names: str) -> R:
    return replace(row, **{name: unescape(getattr(row, name)) for name in names})


def search_pattern(text: str, dialect: Dialect) -> str:
    """For `column MATCHES :pattern`: any value that contains the text, in either case.

    The pattern lists each letter's forms, as in [Üü], because SQLite's lower() knows only ASCII
    and PostgreSQL's depends on the database's locale.
    """
    pieces = []
    for character in escape(text)[:_LONGEST_SEARCH]:
        upper = character.upper()
        # The last two find both forms of the Greek sigma.
        forms = {character, upper, character.lower(), upper.lower(), f"a{upper}".lower()[1:]}
        if len(letters := sorted(form for form in forms if len(form) == 1)) > 1:
            pieces.append(f"[{''.join(letters)}]")
        else:
            pieces.append(glob.escape(character) if dialect == "sqlite" else re.escape(character))
    return f"*{''.join(pieces)}*" if dialect == "sqlite" else "".join(pieces)
