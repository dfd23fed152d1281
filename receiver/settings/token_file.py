"""The default source's generated token."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from receiver.errors import SetupError
from receiver.settings import values
from receiver.settings.file_errors import file_error
from receiver.settings.model import DEFAULT_SOURCE, Settings

_BYTES = 24
looks_generated = re.compile(f"[0-9a-f]{{{2 * _BYTES}}}").fullmatch


def source_tokens(settings: Settings, source: str) -> tuple[str, ...]:
    """A source's standing tokens. The default source gets one if it has no other credential."""
    configured = settings.source(source)
    settings.require_secrets(f"sources.{source}.tokens")
    if has_generated_token(settings, source):
        return (_kept_token(token_path(settings)),)
    return () if configured.expected_only else configured.tokens


def has_generated_token(settings: Settings, source: str) -> bool:
    given = settings.source(source)
    other = given.tokens or given.jwt or given.signing_secrets or given.expected_only
    return source == DEFAULT_SOURCE and not other


def token_path(settings: Settings) -> Path:
    """Beside a SQLite ledger. With PostgreSQL, in the current folder."""
    return Path(f"{settings.ledger_name}.token")


def take_over_token(settings: Settings, former_names: list[str]) -> None:
    """Keep the token that was generated while the ledger had another name. Agents hold it."""
    if DEFAULT_SOURCE in settings.sources and has_generated_token(settings, DEFAULT_SOURCE):
        for name in former_names:
            if (former := Path(f"{name}.token")).exists():
                _kept_token(token_path(settings), former)


def _kept_token(path: Path, former: Path | None = None) -> str:
    try:
        if not path.exists():
            _create(path, _kept_token(former) if former else secrets.token_hex(_BYTES))
        return values.header_value(path.read_text("utf-8-sig"))
    except OSError as error:
        raise file_error(
            error, f"cannot use the token file {path}: {error.strerror}. Set RECEIVER_TOKEN instead"
        ) from None
    except ValueError:
        raise SetupError(f"{path} holds no token. Delete it, and a new one is made") from None


def _create(path: Path, token: str) -> None:
    """Link a finished file into place, so that processes that start together agree on one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=path.name) as draft:  # mode 600
        draft.write(token + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
