"""Hiding credentials in the error texts of agents and endpoints, which may quote a request."""

import re
from collections.abc import Iterable, Mapping

_SECRET_NAME = re.compile("auth|token|key|secret|pass|cookie|signature|credential", re.IGNORECASE)
_PUBLIC_NAME = re.compile("(accept|content-|user-agent$|a2a-(version|extensions)$)", re.IGNORECASE)
_LONG = 8  # characters, from which a value is unlikely to appear in a text by chance


def is_credential_name(header: str) -> bool:
    return bool(_SECRET_NAME.search(header)) and "idempotency" not in header.lower()


def credentials_in(headers: Mapping[str, str]) -> list[str]:
    """The header values that may be secret: those with a telling name, and other long ones."""
    return [
        value
        for name, value in headers.items()
        if is_credential_name(name) or (len(value) >= _LONG and not _PUBLIC_NAME.match(name))
    ]


def masked(text: str, credentials: Iterable[str]) -> str:
    """Replace each credential by `***`. A short one is replaced only as a whole word."""
    # Of "Bearer abc", only the last word is secret.
    secrets = [word for credential in credentials for word in credential.split()[-1:]]
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = re.escape(secret)
        text = re.sub(pattern if len(secret) >= _LONG else rf"(?<!\w){pattern}(?!\w)", "***", text)
    return text
