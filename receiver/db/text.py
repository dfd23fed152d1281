"""Text in a form that every database takes. PostgreSQL refuses NUL, and both lone surrogates.

Those characters, and the backslash, are stored as \\uXXXX. A transaction converts each parameter
and each column, so no other code sees that form.
"""

import glob
import re
from collections.abc import Sequence
from typing import Any, Literal

Dialect = Literal["sqlite", "postgresql"]

# Parameters and columns with these names are not converted. They hold JSON, which has escapes of
# its own, or a search pattern.
VERBATIM = frozenset(
    {"answer", "memory", "pattern", "payload", "profile", "request", "subscriptions", "value"}
)

_UNSAFE = re.compile("[\x00\ud800-\udfff\\\\]")
_ESCAPED = re.compile(r"\\u([0-9a-f]{4})")
_LONGEST_SEARCH = 2048  # characters. SQLite refuses a pattern of more than 50,000 bytes


def to_stored(name: str, value: Any) -> Any:
    """A parameter's value as the database gets it."""
    if isinstance(value, str) and name not in VERBATIM:
        return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", value)
    return value


def from_stored(names: Sequence[str], rows: list[Any]) -> list[Any]:
    """Rows as they were before they were stored. It changes the list."""
    if not [value for row in rows for value in row if type(value) is str and "\\" in value]:
        return rows
    for position, name in enumerate(names):
        if name in VERBATIM:
            continue
        for index, row in enumerate(rows):
            if type(value := row[position]) is str and "\\" in value:
                text = _ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
                rows[index] = (*row[:position], text, *row[position + 1 :])
    return rows


def search_pattern(text: str, dialect: Dialect) -> str:
    """For `column MATCHES :pattern`: any value that contains the text, in either case.

    The pattern lists each letter's forms, as in [Üü], because SQLite's lower() knows only ASCII
    and PostgreSQL's depends on the database's locale.
    """
    pieces = []
    for character in to_stored("text", text)[:_LONGEST_SEARCH]:
        upper = character.upper()
        # The last two find both forms of the Greek sigma.
        forms = {character, upper, character.lower(), upper.lower(), f"a{upper}".lower()[1:]}
        if len(letters := sorted(form for form in forms if len(form) == 1)) > 1:
            pieces.append(f"[{''.join(letters)}]")
        else:
            pieces.append(glob.escape(character) if dialect == "sqlite" else re.escape(character))
    return f"*{''.join(pieces)}*" if dialect == "sqlite" else "".join(pieces)
