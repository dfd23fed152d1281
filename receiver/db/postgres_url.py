"""Reading a PostgreSQL URL as libpq does, where asyncpg would not."""

import os
import re
from urllib.parse import parse_qsl, urlencode, urlsplit

from msgspec import Struct

from receiver.errors import SetupError
from receiver.logs import log

MALFORMED = "the ledger's PostgreSQL URL is malformed"

_CONNECT_TIMEOUT = 4.0
# libpq reads these itself. asyncpg would pass them to the server, which refuses them.
# No keepalives are needed, since every statement has a timeout and listeners send pings.
_WITHOUT_EFFECT = (
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "sslcompression",
    "sslsni",
)


class PostgresUrl(Struct, frozen=True, kw_only=True):
    hosts: tuple[str, ...]  # a URL for each host, in the order given
    connect_timeout: float  # seconds for each of them

    def __repr__(self) -> str:
        """Without the URLs, which may hold a password."""
        return "PostgresUrl(...)"


def read_url(url: str) -> PostgresUrl:
    """Raises SetupError, which never quotes the URL."""
    match = re.fullmatch(r"(\w+://(?:[^/?]*@)?)([^/?]*)([^?]*)\??(.*)", url, re.DOTALL)
    try:
        if match is None:
            raise ValueError
        start, host_list, path, query = match.groups()
        parameters = dict(parse_qsl(query, strict_parsing=bool(query)))
        for host in host_list.split(","):
            urlsplit(f"//{host}").port  # noqa: B018 - raises unless it is a number
    except ValueError:
        raise SetupError(MALFORMED) from None

    timeout = parameters.pop("connect_timeout", "0").strip()
    if not re.fullmatch(r"-?\d{1,6}", timeout):
        raise SetupError("connect_timeout in the ledger's URL must be a whole number of seconds")
    if parameters.pop("gssencmode", "") == "require":
        raise SetupError("the driver has no GSSAPI encryption. Use sslmode in the ledger's URL")
    if parameters.pop("channel_binding", "") == "require":
        parameters.setdefault("sslmode", "require")
        if parameters["sslmode"] != "verify-full":
            log.warning(
                "ledger.no_channel_binding",
                reason="the driver has none. Use sslmode=verify-full to authenticate the server",
            )
    for name in _WITHOUT_EFFECT:
        parameters.pop(name, None)
    # One host may be a standby, for commands that only read. Among several, the primary is meant.
    if "," in (host_list or parameters.get("host") or os.environ.get("PGHOST", "")):
        parameters["target_session_attrs"] = "read-write"

    ending = f"{path}?{urlencode(parameters)}"
    return PostgresUrl(
        hosts=tuple(f"{start}{host}{ending}" for host in host_list.split(",")),
        connect_timeout=float(timeout) if int(timeout) > 0 else _CONNECT_TIMEOUT,
    )
