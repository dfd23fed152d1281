"""libpq's connection parameters, which asyncpg reads only in part.

Each is taken from the URL, else from its service's file, else from its variable, and is either
honoured or refused by name. No message quotes the URL, since it may hold a password.
"""

import configparser
import os
import random
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode

from receiver.errors import SetupError

_CONNECT_TIMEOUT = 4.0
_VERIFYING = ("verify-ca", "verify-full")
_ENCRYPTED = ("require", *_VERIFYING)
_TLS_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")

# The values that can be honoured. With none, the parameter is always refused.
_CHOICES = {
    "channel_binding": ("disable", "prefer"),
    "client_encoding": ("UTF8", "utf8", "UTF-8", "utf-8", "auto"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable", "random"),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "ssl_max_protocol_version": _TLS_VERSIONS,
    "ssl_min_protocol_version": _TLS_VERSIONS,
    "sslcertmode": ("allow",),
    "sslcompression": ("0", "1"),  # servers have refused compression since PostgreSQL 14
    "sslmode": ("disable", "allow", "prefer", *_ENCRYPTED),
    "sslnegotiation": ("postgres", "direct"),
    "sslsni": ("0", "1"),
    **dict.fromkeys(["oauth_client_id", "oauth_client_secret", "oauth_issuer", "oauth_scope"], ()),
    **dict.fromkeys(["require_auth", "requirepeer", "scram_client_key", "scram_server_key"], ()),
    "sslkeylogfile": (),
}
_SOCKET_OPTIONS = {
    "keepalives_count": ["TCP_KEEPCNT"],
    "keepalives_idle": ["TCP_KEEPIDLE", "TCP_KEEPALIVE"],  # the second on macOS
    "keepalives_interval": ["TCP_KEEPINTVL"],
    "tcp_user_timeout": ["TCP_USER_TIMEOUT"],
}
_NUMBERS = ("connect_timeout", "keepalives", *_SOCKET_OPTIONS)
# asyncpg reads these as libpq does.
_FOR_DRIVER = (
    *("dbname", "gsslib", "krbsrvname", "passfile", "password", "target_session_attrs", "user"),
    *("sslcert", "sslkey", "sslmode", "sslnegotiation", "sslpassword"),
    *("ssl_max_protocol_version", "ssl_min_protocol_version"),
)
_READ_HERE = (
    *("fallback_application_name", "host", "hostaddr", "port", "service"),
    *("sslcrl", "sslcrldir", "sslrootcert"),
)
_KNOWN = {*_CHOICES, *_NUMBERS, *_FOR_DRIVER, *_READ_HERE}  # any other is the server's to judge
_WITHOUT_VARIABLE = re.compile("fallback|keepalives|oauth|replication|scram|sslkeylog|sslpass|tcp")
_VARIABLES = {
    name: f"PG{name.replace('_', '').upper()}"
    for name in (*_KNOWN, "datestyle", "geqo", "options")
    if not _WITHOUT_VARIABLE.match(name)
} | {
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "dbname": "PGDATABASE",
    "timezone": "PGTZ",
}
_URL = re.compile(
    r"\w+://(?:([^@/?:]*)(?::([^@/?]*))?@)?([^/?]*)(?:/([^?]*))?(?:\?(.*))?", re.DOTALL
)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]@]*))(?::(\d*))?")
_MALFORMED = "the ledger's PostgreSQL URL is malformed. Percent-encode @ / ? & % in a password"


class Host(NamedTuple):
    address: str  # or a socket's folder. Empty: the usual folders, and then localhost
    name: str  # which its certificate must have
    port: int


class PostgresUrl:
    def __init__(self, url: str, program: str) -> None:
        """`program` is the `application_name` if none is given."""
        self._given = given = _gather(url)
        self.hosts = _hosts(given)
        self.connect_timeout = max(0, int(given.get("connect_timeout", 0))) or _CONNECT_TIMEOUT
        given.setdefault("application_name", given.get("fallback_application_name", program))
        if given.get("sslrootcert") == "system":
            if given.setdefault("sslmode", "verify-full") != "verify-full":
                raise SetupError("PostgreSQL's sslrootcert=system needs sslmode=verify-full")
        elif given.get("sslmode") == "verify-full" and any(
            host.address and not host.name for host in self.hosts
        ):
            raise SetupError("PostgreSQL's sslmode=verify-full needs a host beside each hostaddr")
        if given.get("sslsni") == "0" and given.get("sslmode") not in ("require", "verify-ca"):
            raise SetupError("PostgreSQL's sslsni=0 needs sslmode=require or verify-ca here")
        # One host may be a standby, for commands that only read. Of several, the primary is meant.
        if self.hosts[1:]:
            wanted = given.get("target_session_attrs", "any")
            if wanted == "prefer-standby":
                raise SetupError("target_session_attrs=prefer-standby cannot find the primary")
            given["target_session_attrs"] = "read-write" if wanted == "any" else wanted

    def arguments(self, host: Host) -> dict[str, Any]:
        """For `asyncpg.connect`. Certificates are read anew each time."""
        given = self._given
        query = urlencode({name: given[name] for name in _FOR_DRIVER if name in given})
        mode = "disable" if host.address.startswith("/") else given.get("sslmode", "prefer")
        # A mode that may do without TLS is left to asyncpg. The context still shows a wrong file.
        tls = mode != "disable" and _tls(given, host, mode)
        return {
            "dsn": f"postgresql://?{query}",
            "host": host.address or None,
            "port": host.port,
            "ssl": tls if mode in _ENCRYPTED else mode,
            "server_settings": {name: given[name] for name in given.keys() - _KNOWN},
        }

    def configure(self, connected: socket.socket) -> None:
        if connected.family == socket.AF_UNIX:
            return
        keeps_alive = int(self._given.get("keepalives", 1)) != 0
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, keeps_alive)
        for name, options in _SOCKET_OPTIONS.items():
            known = [getattr(socket, each) for each in options if hasattr(socket, each)]
            if known and (value := int(self._given.get(name, 0))) > 0:
                with _naming(name):
                    connected.setsockopt(socket.IPPROTO_TCP, known[0], value)


def _gather(url: str) -> dict[str, str]:
    variables = {name: os.environ[each] for name, each in _VARIABLES.items() if each in os.environ}
    if os.environ.get("PGREQUIRESSL", "").startswith("1"):
        variables.setdefault("sslmode", "require")
    given = _parse(url)
    if service := (variables | given).get("service"):
        given = _read_service(service) | given
    found = {name: value for name, value in (variables | given).items() if value}
    for name, value in found.items():
        where = name if name in given else f"{name} ({_VARIABLES.get(name)})"
        if name in _NUMBERS and not re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value):
            raise SetupError(f"PostgreSQL's {where} must be a whole number")
        if value not in (choices := _CHOICES.get(name, [value])):
            can = f"can only be {', '.join(choices)}" if choices else "is not supported"
            advice = ". To authenticate the server, use sslmode=verify-full with sslrootcert"
            is_for_that = name in ("channel_binding", "gssencmode", "require_auth")
            raise SetupError(f"PostgreSQL's {where} {can} here{advice if is_for_that else ''}")
    return found


def _parse(url: str) -> dict[str, str]:
    if not (match := _URL.fullmatch(url)) or re.search("%(?![0-9A-Fa-f]{2})|%00", url):
        raise SetupError(_MALFORMED)
    user, password, host_list, dbname, query = match.groups("")
    hosts = [found for each in host_list.split(",") if (found := _HOST.fullmatch(each))]
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if len(hosts) <= host_list.count(",") or "@" in dbname or not all(each[1] for each in pairs):
        raise SetupError(_MALFORMED)
    host = ",".join(each[1] or each[2] for each in hosts)
    port = ",".join(each[3] or "" for each in hosts)
    parts = {"user": user, "password": password, "host": host, "port": port, "dbname": dbname}
    given = {name: unquote(value) for name, value in parts.items() if value.strip(",")}
    for name, _, value in pairs:  # not parse_qsl, which takes + for a space
        if (name, value) in (("ssl", "true"), ("requiressl", "1")):
            given["sslmode"] = "require"
        elif (name, value) != ("requiressl", "0"):
            given[unquote(name)] = unquote(value)
    return given


def _read_service(name: str) -> dict[str, str]:
    paths = [os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")]
    if folder := os.environ.get("PGSYSCONFDIR"):
        paths.append(f"{folder}/pg_service.conf")
    for path in paths:
        services = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
        try:
            text = Path(path).read_text("utf-8-sig") if os.path.exists(path) else ""
            services.read_file(map(str.strip, text.splitlines()))
        except (OSError, ValueError, configparser.Error):
            raise SetupError(f"cannot read the PostgreSQL service file {path}") from None
        if services.has_section(name):
            return dict(services[name])
    raise SetupError(f"the PostgreSQL service {name!r} is not defined in {' or '.join(paths)}")


def _hosts(given: dict[str, str]) -> list[Host]:
    lists = [given.get(name, "").split(",") for name in ("hostaddr", "host", "port")]
    count = max(map(len, lists[:2]))
    addresses, names, ports = lists
    if any(len(each) != count for each in (addresses, names) if each != [""]) or (
        len(ports) not in (1, count)
    ):
        raise SetupError("PostgreSQL's host, hostaddr and port must be lists of one length")
    if not all(re.fullmatch("[0-9]{0,5}", port) and int(port or 1) < 2**16 for port in ports):
        raise SetupError("PostgreSQL's port must be a number below 65536")
    if any(name.startswith("@") for name in names):
        raise SetupError("PostgreSQL's host cannot be an abstract socket here")
    hosts = [
        Host(address or name, name, int(port or 5432))
        for address, name, port in zip(*((each * count)[:count] for each in lists), strict=True)
    ]
    if given.get("load_balance_hosts") == "random":
        random.shuffle(hosts)
    return hosts


class _Context(ssl.SSLContext):
    """Asks for the certificate of `name`, whichever address it is connected to."""

    name: str | None

    def wrap_bio(self, *buffers: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = self.name
        return super().wrap_bio(*buffers, **options)


def _tls(given: dict[str, str], host: Host, mode: str) -> ssl.SSLContext:
    def file(name: str, default: str) -> str | None:
        path = os.path.expanduser(f"~/.postgresql/{default}")
        return given.get(name) or (path if os.path.exists(path) else None)

    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    context.name = None if given.get("sslsni") == "0" else host.name or host.address or "localhost"
    context.check_hostname = mode == "verify-full"
    context.set_alpn_protocols(["postgresql"])
    for end in ("min", "max"):
        if version := given.get(f"ssl_{end}_protocol_version"):
            setattr(context, f"{end}imum_version", ssl.TLSVersion[version.replace(".", "_")])
    with _naming("sslrootcert"):
        if (root := file("sslrootcert", "root.crt")) == "system":
            context.load_default_certs()
        elif root and mode in _ENCRYPTED:
            context.load_verify_locations(root)
        elif mode in _VERIFYING:
            raise FileNotFoundError("name a file of certificates, or give sslrootcert=system")
        else:
            context.verify_mode = ssl.CERT_NONE
    folder = given.get("sslcrldir")
    if (revoked := given.get("sslcrl") if folder else file("sslcrl", "root.crl")) or folder:
        with _naming("sslcrl"):
            context.load_verify_locations(revoked, folder)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if certificate := file("sslcert", "postgresql.crt"):
        with _naming("sslcert, sslkey or sslpassword"):
            key = file("sslkey", "postgresql.key")
            context.load_cert_chain(certificate, key, given.get("sslpassword", ""))
    return context


@contextmanager
def _naming(parameter: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot use {parameter}: {error}") from None
