"""Turns what one origin says into checked values, as the annotations of the model direct."""

import difflib
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from msgspec import Struct, structs

from receiver.errors import SetupError
from receiver.settings import values
from receiver.settings.model import Command, Mark, Settings

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


class TableReader:
    """Its errors begin with `origin`, and name the key."""

    def __init__(self, origin: str, environ: Mapping[str, str], folder: Path | None = None) -> None:
        self._origin = origin
        self._environ = environ
        self._folder = folder or Path()
        self.unset: dict[str, str] = {}

    def fields(self, kind: type[Struct], table: object, key: str = "") -> dict[str, Any]:
        """The fields of `kind` that `table` gives, without the defaults of the others."""
        found = {}
        for name, value in self._table(table, key).items():
            inner = f"{key}.{name}" if key else name
            if name not in kind.__struct_fields__ or name == "unset":
                raise self._error(f"unknown key {inner!r}. {_advice(name, kind)}")
            found[name] = self._field(kind.__annotations__[name], value, inner)
        for field in structs.fields(kind) if key else ():
            if field.required and field.name not in found:
                raise self._error(f"{key} needs the key {field.name}")
        return found

    def _field(self, annotation: Any, value: object, key: str) -> object:
        if type(None) in get_args(annotation):
            annotation = get_args(annotation)[0]
        if get_origin(annotation) is dict:
            return self._named_tables(get_args(annotation)[1], value, key)
        if get_origin(annotation) is not Annotated:
            return annotation(**self.fields(annotation, value, key))
        kind, read, *marks = get_args(annotation)
        if get_origin(kind) is dict:
            if not isinstance(value, Mapping):
                raise self._error(
                    f'{key} must be a table, such as {{ Authorization = "env:NAME" }}'
                )
            if not all(map(values.is_header_name, value)):
                raise self._error(f"{key} has a key that is not an HTTP header name")
            return {name: self._value(read, marks, value[name], f"{key}.{name}") for name in value}
        if kind is Command:
            return Command(self._value(read, marks, value, key), str(self._folder.absolute()))
        if get_origin(kind) is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            if not items and Mark.NOT_EMPTY in marks:
                raise self._error(f"{key} is empty. Give it a value, or leave it out")
            return tuple(self._value(read, marks, item, key) for item in items)
        return self._value(read, marks, value, key)

    def _named_tables(self, kind: type[Struct], tables: object, group: str) -> dict[str, Struct]:
        found = {}
        for name, table in self._table(tables, group).items():
            if not _NAME.fullmatch(name):
                raise self._error(
                    f"the name {name!r} in [{group}] must be up to 64 letters, digits, '-' and "
                    "'_', beginning with a letter or digit"
                )
            found[name] = kind(**self.fields(kind, table, f"{group}.{name}"))
        return found

    def _table(self, value: object, key: str) -> Mapping[str, object]:
        if not isinstance(value, Mapping):
            heading = key if key.count(".") > 1 else f"{key.partition('.')[0]}.NAME"
            raise self._error(f"{key} must be a table: write [{heading}] and its keys below")
        return value

    def _value(self, read: values.Reader, marks: list[Mark], value: object, key: str) -> Any:
        if Mark.SECRET in marks and isinstance(value, str) and value.startswith("env:"):
            variable = value.removeprefix("env:")
            value = self._environ.get(variable, "")
            if not value.strip():
                problem = f"{key} needs the variable {variable}, which is not set"
                self.unset[key] = f"{self._origin}: {problem}"
                return secrets.token_hex(32)  # a stand-in that nobody can present as a credential
            key += f" (from the variable {variable})"
        try:
            value = read(value)
        except ValueError as error:
            raise self._error(f"{key} must be {error}") from None
        if Mark.PATH in marks and "://" not in str(value):
            return str(self._path(str(value)))
        if Mark.FROM_FILE in marks and str(value).startswith("file:"):
            return f"file:{self._path(str(value).removeprefix('file:')).absolute()}"
        return value

    def _path(self, text: str) -> Path:
        return self._folder / os.path.expanduser(text)

    def _error(self, problem: str) -> SetupError:
        return SetupError(f"{self._origin}: {problem}")


def _advice(unknown: str, kind: type[Struct]) -> str:
    known = [name for name in kind.__struct_fields__ if name not in ("no_auth", "unset")]
    if kind is not Settings and unknown in Settings.__struct_fields__:
        return "Move it above the first [table]"
    if kind is Settings and unknown in ("token", "tokens"):
        return "Set RECEIVER_TOKEN, or put tokens = [...] under [sources.default]"
    if close := difflib.get_close_matches(unknown.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The keys are {', '.join(known)}"
