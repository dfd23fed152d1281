"""Lays the origins of settings over one another, and checks what concerns several keys."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from receiver.errors import SetupError
from receiver.protocol.text_files import open_text
from receiver.settings.model import DEFAULT_SOURCE, Settings, Source
from receiver.settings.tables import TableReader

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
        sources[DEFAULT_SOURCE] = replace(sources[DEFAULT_SOURCE], **tokens)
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
