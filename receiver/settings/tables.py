"""Turns what one origin says into checked values, and words msgspec's errors for people."""

import difflib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from receiver.errors import SetupError
from receiver.settings import values
from receiver.settings.kinds import Kind, Mark
from receiver.settings.model import Forward, Jwt, OAuth, Settings, Source

T = TypeVar("T", bound=msgspec.Struct)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_NAMED_TABLES: dict[str, type[msgspec.Struct]] = {"sources": Source, "forward": Forward}
_INNER_TABLES: dict[str, type[msgspec.Struct]] = {".jwt": Jwt, ".agent_oauth": OAuth}
_ERROR = re.compile(r"(?P<problem>.*?)(?: - at `\$(?P<path>[\w.]*)`)?", re.DOTALL)
_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


class TableReader:
    """Its errors begin with `origin`, and name the key."""

    def __init__(self, origin: str, environ: Mapping[str, str], folder: Path | None = None) -> None:
        self._origin = origin
        self._environ = environ
        self._folder = folder or Path()
        self._missing_variables: set[str] = set()
        self.unset: dict[str, str] = {}

    def settings(self, table: Mapping[str, object]) -> dict[str, Any]:
        """The settings that `table` gives, without the defaults of the others."""
        if "unset" in table:
            raise self._error(_unknown_key("unset", Settings, ""))
        plain = {name: value for name, value in table.items() if name not in _NAMED_TABLES}
        settings = self._convert(plain, Settings, "")
        found = {name: getattr(settings, name) for name in plain}
        for group in _NAMED_TABLES.keys() & table.keys():
            found[group] = self._named_tables(group, table[group])
        for key, variable in _variables_named(table):
            if variable in self._missing_variables:
                problem = f"{key} needs the variable {variable}, which is not set"
                self.unset[key] = f"{self._origin}: {problem}"
        return found

    def _named_tables(self, group: str, tables: object) -> dict[str, msgspec.Struct]:
        """Each is converted by itself, because msgspec's errors leave out a dict's keys."""
        if not isinstance(tables, Mapping):
            raise self._error(_not_a_table(group))
        for name in tables:
            if not _NAME.fullmatch(name):
                raise self._error(
                    f"the name {name!r} in [{group}] must be up to 64 letters, digits, '-' and "
                    "'_', beginning with a letter or digit"
                )
        kind = _NAMED_TABLES[group]
        return {name: self._convert(each, kind, f"{group}.{name}") for name, each in tables.items()}

    def _convert(self, table: object, kind: type[T], key: str) -> T:
        try:
            return msgspec.convert(table, kind, dec_hook=self._read)
        except msgspec.ValidationError as error:
            raise self._error(_reword(str(error), kind, key)) from None

    def _read(self, kind: Any, value: object) -> object:
        if Mark.HEADERS in kind.marks:
            if not isinstance(value, Mapping):
                raise ValueError('must be a table, such as { Authorization = "env:NAME" }')
            if not all(map(values.is_header_name, value)):
                raise ValueError("has a key that is not an HTTP header name")
            return {name: self._read_one(kind, each) for name, each in value.items()}
        if Mark.LIST not in kind.marks:
            return self._read_one(kind, value)
        items = value if isinstance(value, list | tuple) else [value]
        if not items and Mark.NOT_EMPTY in kind.marks:
            raise ValueError("is empty. Leave it out to select everything")
        return tuple(self._read_one(kind, item) for item in items)

    def _read_one(self, kind: Kind, value: object) -> object:
        taken_from = ""
        if Mark.SECRET in kind.marks and (variable := _variable_named(value)) is not None:
            taken_from = f"(from the variable {variable}) "
            value = self._environ.get(variable, "")
            if not value.strip():
                self._missing_variables.add(variable)
                return secrets.token_hex(32)  # a stand-in that nobody can present as a credential
        try:
            value = kind.read(value)
        except ValueError as error:
            raise ValueError(f"{taken_from}must be {error}") from None
        if Mark.PATH in kind.marks and "://" not in str(value):
            return str(self._path(str(value)))
        if Mark.FROM_FILE in kind.marks and str(value).startswith("file:"):
            return f"file:{self._path(str(value).removeprefix('file:')).absolute()}"
        return value

    def _path(self, text: str) -> Path:
        return self._folder / os.path.expanduser(text)

    def _error(self, problem: str) -> SetupError:
        return SetupError(f"{self._origin}: {problem}")


def _variable_named(value: object) -> str | None:
    return value[4:] if isinstance(value, str) and value.startswith("env:") else None


def _variables_named(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each value "env:NAME" in the table, as its dotted key and NAME."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _variables_named(value, f"{prefix}{name}.")
        for item in value if isinstance(value, list | tuple) else [value]:
            if (variable := _variable_named(item)) is not None:
                yield prefix + name, variable


def _reword(message: str, kind: type[msgspec.Struct], table_key: str) -> str:
    parts = _ERROR.fullmatch(message)
    assert parts  # the pattern takes any text
    problem, path = parts["problem"], parts["path"] or ""
    key = (table_key + path).lstrip(".")
    if field := _FIELD.fullmatch(problem):
        if field[1] == "missing required":
            return f"{key} needs the key {field[2]}"
        return _unknown_key(field[2], _INNER_TABLES.get(path, kind), key)
    return _not_a_table(key) if problem.startswith("Expected `object") else f"{key} {problem}"


def _not_a_table(key: str) -> str:
    group, *rest = key.split(".")
    heading = f"{group}.NAME" if len(rest) < 2 else key
    return f"{key} must be a table: write [{heading}] and its keys below"


def _unknown_key(name: str, kind: type[msgspec.Struct], table: str) -> str:
    known = [each for each in kind.__struct_fields__ if each not in ("no_auth", "unset")]
    if table and name in Settings.__struct_fields__:
        advice = "Move it above the first [table]"
    elif not table and name in ("token", "tokens"):
        advice = "Set RECEIVER_TOKEN, or put tokens = [...] under [sources.default]"
    elif close := difflib.get_close_matches(name.lower(), known, n=1):
        advice = f"Did you mean {close[0]!r}?"
    else:
        advice = f"The keys are {', '.join(known)}"
    return f"unknown key {f'{table}.{name}' if table else name!r}. {advice}"
