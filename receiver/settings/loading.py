"""Reads each origin of settings as the model's annotations direct, and lays one over another."""

import difflib
import os
import re
import secrets
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from msgspec import Struct, structs

from receiver.errors import SetupError
from receiver.protocol.text_files import open_text
from receiver.settings import values
from receiver.settings.model import DEFAULT_SOURCE, Command, Mark, Settings, Source

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_NOT_VARIABLES = {"sources", "forward", "no_auth", "unset"}


def load_settings(
    *,
    flags: Mapping[str, object] = {},
    arguments: Mapping[str, object] = {},
    config: str | Path | None = None,
    environ: Mapping[str, str] | None = None,
) -> Settings:
    """Flags win over RECEIVER_* variables, then `Receiver(...)` arguments, then the file.

    None counts as absent. The file is named by the flag `config`, else by RECEIVER_CONFIG, else
    by `config`; failing those it is receiver.toml, if there is one.
    """
    environ = os.environ if environ is None else environ
    named = flags.get("config") or environ.get("RECEIVER_CONFIG") or config
    path = Path(str(named or "receiver.toml")).expanduser()
    in_file = _read_file(path) if named or path.exists() else {}

    layers = [
        (TableReader(str(path), environ, path.parent), in_file),
        (TableReader("Receiver(...)", environ), _given(arguments)),
        *(
            (TableReader(variable, environ), {name: value})
            for variable, name, value in _variables(environ)
        ),
        (TableReader("command line", environ), _given(flags)),
    ]
    found: dict[str, Any] = {}
    unset: dict[str, str] = {}
    for reader, table in layers:
        found |= reader.fields(Settings, table)
        unset = {key: why for key, why in unset.items() if key.split(".")[0] not in table}
        unset |= reader.unset

    sources = found["sources"] = {DEFAULT_SOURCE: Source()} | found.get("sources", {})
    if token := environ.get("RECEIVER_TOKEN", "").strip():
        reader = TableReader("RECEIVER_TOKEN", environ)
        tokens = reader.fields(Source, {"tokens": token}, f"sources.{DEFAULT_SOURCE}")
        sources[DEFAULT_SOURCE] = structs.replace(sources[DEFAULT_SOURCE], **tokens)
        unset.pop(f"sources.{DEFAULT_SOURCE}.tokens", None)
        unset |= reader.unset

    settings = Settings(**found, unset=unset)
    settings.require_secrets("ledger")
    _check_together(settings, path)
    return settings


def _given(table: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in table.items() if value is not None and name != "config"}


def _variables(environ: Mapping[str, str]) -> list[tuple[str, str, str]]:
    found = []
    for name in Settings.__struct_fields__:
        variable = f"RECEIVER_{name.upper()}"
        value = environ.get(variable, "").strip()
        # Kubernetes sets RECEIVER_PORT=tcp://... in every pod beside a service named receiver.
        injected = name.endswith("port") and value.startswith("tcp://")
        if value and not injected and name not in _NOT_VARIABLES:
            found.append((variable, name, value))
    return found


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, open_text(file) as text:
            table = tomllib.loads(text.read())
    except OSError as error:
        raise SetupError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, "
            "and single ones if it has backslashes. Pasted lines may hide no-break spaces"
        ) from None
    if "no_auth" in table:
        raise SetupError(f"{path}: no_auth cannot be set in a file. Use serve --no-auth")
    return table


def _check_together(settings: Settings, path: Path) -> None:
    if settings.keep_keys < settings.keep_payloads:
        raise SetupError(
            "keep_keys must be at least keep_payloads: a task's keys outlive its payloads"
        )
    if settings.max_waiting_bytes < settings.max_body_bytes:
        raise SetupError("max_waiting_bytes must be at least max_body_bytes")
    if settings.tls_key and not settings.tls_cert:
        raise SetupError("tls_key needs tls_cert, the certificate that belongs to it")
    for ending in ("/push", *(f"/push/{name}" for name in settings.sources)):
        if settings.public_url and urlsplit(settings.public_url).path.endswith(ending):
            raise SetupError(f"public_url must not end in {ending}, which is added to it")
    for name, source in settings.sources.items():
        if source.agent_key and not source.agent_cert:
            raise SetupError(
                f"sources.{name}.agent_key needs agent_cert, the certificate that belongs to it"
            )
    for name, forward in settings.forward.items():
        if forward.source is not None and forward.source not in settings.sources:
            raise SetupError(
                f"{path}: forward.{name}.source must be one of {', '.join(settings.sources)}"
            )


class TableReader:
    """Checks what one origin says. Its errors begin with `origin`, and name the key."""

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
        if get_origin(annotation) is Literal:
            return self._value(values.one_of(*get_args(annotation)), [], value, key)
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
