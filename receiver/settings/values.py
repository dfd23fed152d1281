"""Readers of single values, as TOML or a variable gives them.

Each returns the value in its working form, or raises a ValueError that completes the sentence
"KEY must be ...". None repeats the value, which may be a credential in the wrong place.
"""

import base64
import math
import os
import re
from collections.abc import Callable
from urllib.parse import urlsplit

Reader = Callable[[object], object]

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}
_BYTES = {"gib": 2**30, "mib": 2**20, "kib": 2**10, "gb": 10**9, "mb": 10**6, "kb": 10**3}
_BYTES |= {"b": 1, "": 1}
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]*)")
_RATE = re.compile(r"(\d+(?:\.\d+)?) ?/ ?([smh])")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("text in quotes, and not empty")
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def whole(least: int, most: int = 2**53) -> Reader:
    def read(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"\d{1,20}", value.strip()):
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            span = f"of at least {least}" if most == 2**53 else f"from {least} to {most}"
            raise ValueError(f"a whole number {span}")
        return value

    return read


def one_of(*choices: str) -> Reader:
    def read(value: object) -> str:
        # str() lets `agent_protocol = 0.3` pass without its quotes.
        if (choice := str(value).lower()) not in choices:
            raise ValueError("one of " + ", ".join(f'"{each}"' for each in choices))
        return choice

    return read


def period(value: object) -> float:
    seconds = _quantity(value, _SECONDS)
    if seconds is None:
        raise ValueError('a period such as "30s", "5m", "12h" or "7d"')
    return seconds


def positive_period(value: object) -> float:
    if (seconds := period(value)) == 0:
        raise ValueError("longer than 0 s")
    return seconds


def size(value: object) -> int:
    count = _quantity(value, _BYTES)
    if count is None or count < 1:
        raise ValueError('a number of bytes, or a size such as "64KiB" or "16MiB"')
    return int(count)


def _quantity(value: object, units: dict[str, float] | dict[str, int]) -> float | None:
    if isinstance(value, str) and (match := _QUANTITY.fullmatch(value.strip().lower())):
        value = float(match[1]) * units.get(match[2], math.nan)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 2**53:
        return float(value)
    return None


def rate(value: object) -> float:
    """Attempts a second, from text such as "5/s", "30/m" or "100/h"."""
    match = _RATE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError('a rate above zero, such as "5/s", "30/m" or "100/h"')
    return float(match[1]) / _SECONDS[match[2]]


def rate_text(value: object) -> str:
    rate(value)
    return str(value).strip()


def url(value: object) -> str:
    address = text(value).strip()
    try:
        parts = urlsplit(address)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not address.isprintable() or " " in address:
        raise ValueError("a URL that starts with http:// or https://")
    return address


def base_url(value: object) -> str:
    address = url(value).rstrip("/")
    if "?" in address or "#" in address:
        raise ValueError("a URL without a query or fragment, since /push is added to it")
    return address


def origin(value: object) -> str:
    parts = urlsplit(url(value))
    if parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError('an origin such as "https://agent.example.com:8443", without a path')
    return f"{parts.scheme}://{parts.netloc.lower()}"


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def ledger(value: object) -> str:
    location = text(value)
    if "://" in location and not is_postgres(location):
        raise ValueError("the path of a SQLite file, or a postgresql:// URL")
    if location == ":memory:":
        raise ValueError("a file: a ledger in memory would forget what it has answered")
    return location


def header_value(value: object) -> str:
    # Secrets read from a file often end in a newline, which no header could carry.
    content = text(value).strip()
    if not (content.isascii() and content.isprintable()):
        raise ValueError("printable ASCII on one line, since it travels in an HTTP header")
    return content


def header_or_file(value: object) -> str:
    content = text(value).strip()
    if content == "file:":
        raise ValueError('a header\'s value, or "file:" followed by a path')
    return content if content.startswith("file:") else header_value(content)


def extension(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-+\--~]+", value.strip()):
        raise ValueError("a list of URIs, each in ASCII and without a space or a comma")
    return value.strip()


def command(value: object) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else ()
    if not (words and words[0] and all(type(word) is str and "\0" not in word for word in words)):
        raise ValueError('a list of a program and its arguments, such as ["python", "keys.py"]')
    return tuple(words)


def is_header_name(name: str) -> bool:
    return _HEADER_NAME.fullmatch(name) is not None


def signing_key(secret: str) -> bytes:
    """The HMAC key that a Standard Webhooks secret stands for."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


def signing_secret(value: object) -> str:
    secret = text(value).strip()
    try:
        key = signing_key(secret)
    except ValueError:
        key = b""
    if not key:
        raise ValueError("a Standard Webhooks secret: whsec_ followed by base64")
    return secret
