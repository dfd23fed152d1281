"""Turns what one origin says into checked values, led by the annotations in model.py."""

import difflib
import re
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from msgspec import Struct, structs

from receiver.errors import SetupError
from receiver.settings import values
from receiver.settings.model import FILE_PREFIX, PATH, SECRET, Settings

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


class TableReader:
    """Its errors begin with `origin`, and name the key."""

    def __init__(self, origin: str, environ: Mapping[str, str], folder: Path | None = None) -> None:
        self._origin = origin
        self._environ = environ
        self._folder = folder
        self.unset: dict[str, str] = {}

    def settings(self, table: Mapping[str, object]) -> dict[str, Any]:
        return self._fields(Settings, table, "")

    def _fields(self, kind: type[Struct], table: object, key: str) -> dict[str, Any]:
        fields = {field.name: field for field in structs.fields(kind) if field.name != "unset"}
        keys = [name for name in fields if name != "no_auth"]  # which is only a flag
        prefix = f"{key}." if key else ""
        found = {}
        for name, value in self._table(table, key).items():
            if name not in fields:
                raise self._error(f"unknown key {prefix + name!r}. {_advice(name, keys, key)}")
            found[name] = self._value(fields[name].type, value, prefix + name)
        for name, field in fields.items():
            if field.required and name not in found:
                raise self._error(f"{key} needs the key {name}")
        return found

    def _value(self, kind: Any, value: object, key: str) -> object:
        arguments = get_args(kind)
        if NoneType in arguments:
            return self._value(arguments[0], value, key)
        if get_origin(kind) is Annotated:
            return self._single(arguments[1], arguments[2:], value, key)
        if get_origin(kind) is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            if not items and key.endswith(".states"):
                raise self._error(f"{key} is empty. Leave it out to forward every update")
            return tuple(self._value(arguments[0], item, key) for item in items)
        if get_origin(kind) is dict:
            return {
                self._name(name, key): self._value(arguments[1], item, f"{key}.{name}")
                for name, item in self._table(value, key).items()
            }
        return kind(**self._fields(kind, value, key))

    def _single(
        self, read: values.Reader, marks: tuple[str, ...], value: object, key: str
    ) -> object:
        subject = key
        if SECRET in marks and isinstance(value, str) and value.startswith("env:"):
            variable = value.removeprefix("env:")
            subject = f"{key} (from the variable {variable})"
            value = self._environ.get(variable, "")
            if not value.strip():
                self.unset[key] = (
                    f"{self._origin}: {key} needs the variable {variable}, which is not set"
                )
                # Should a check be reached all the same, nobody can present this.
                return secrets.token_hex(32)
        try:
            value = read(value)
        except ValueError as error:
            raise self._error(f"{subject} must be {error}") from None
        if FILE_PREFIX in marks and isinstance(value, str) and value.startswith(FILE_PREFIX):
            path = Path(value.removeprefix(FILE_PREFIX)).expanduser()
            return f"{FILE_PREFIX}{((self._folder or Path()) / path).absolute()}"
        if PATH in marks and isinstance(value, str) and "://" not in value:
            path = Path(value).expanduser()
            return str(self._folder / path if self._folder else path)
        return value

    def _table(self, value: object, key: str) -> Mapping[str, object]:
        if not isinstance(value, Mapping):
            group, *rest = key.split(".")
            heading = f"{group}.NAME" if len(rest) < 2 else key
            raise self._error(f"{key} must be a table: write [{heading}] and its keys below")
        return value

    def _name(self, name: str, key: str) -> str:
        if key.endswith("headers") and key.count(".") == 2:
            if not values.is_header_name(name):
                raise self._error(f"{key} has a key that is not an HTTP header name")
        elif not _NAME.fullmatch(name):
            raise self._error(
                f"the name {name!r} in [{key}] must be up to 64 letters, digits, '-' and '_', "
                "beginning with a letter or digit"
            )
        return name

    def _error(self, problem: str) -> SetupError:
        return SetupError(f"{self._origin}: {problem}")


def _advice(name: str, known: Collection[str], table: str) -> str:
    if table and name in Settings.__struct_fields__:
        return "Move it above the first [table]"
    if not table and name in ("token", "tokens"):
        return "Set RECEIVER_TOKEN, or put tokens = [...] under [sources.default]"
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The keys are {', '.join(known)}"
