"""Every setting, with its default.

`Annotated[float, values.period]` gives a setting's type and the function that reads its value. For
a tuple the function reads each item, and for a dict each value of a table of HTTP headers.
"""

from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct, field

from receiver.errors import SetupError
from receiver.protocol.model import State
from receiver.settings import values
from receiver.settings.ledger_name import ledger_name

DEFAULT_SOURCE = "default"
MIB = 2**20


class Mark(Enum):
    """What may follow the function in an annotation."""

    SECRET = auto()  # may be written "env:NAME"
    PATH = auto()  # in receiver.toml, relative to that file
    FROM_FILE = auto()  # may be written "file:PATH", which is kept with an absolute path
    NOT_EMPTY = auto()  # a list that needs an item


Count = Annotated[int, values.whole(1)]
Port = Annotated[int, values.whole(0, 65535)]
Size = Annotated[int, values.size]
Period = Annotated[float, values.period]
Timeout = Annotated[float, values.positive_period]
Text = Annotated[str, values.text]
File = Annotated[str, values.text, Mark.PATH]
Url = Annotated[str, values.url]
Rate = Annotated[str, values.rate_text]
Flag = Annotated[bool, values.flag]
Credential = Annotated[str, values.header_value, Mark.SECRET]


class _Table(Struct, frozen=True, kw_only=True):
    def __repr__(self) -> str:
        """Without values, so that no traceback or log line shows a credential."""
        return f"{type(self).__name__}(...)"


class Jwt(_Table, frozen=True, kw_only=True):
    """How to verify the JWTs that a source's pushes carry."""

    jwks_url: Url
    audience: Text | None = None
    issuer: Text | None = None
    max_age: Timeout = 300.0
    leeway: Period = 60.0
    keep_keys: Timeout = 300.0
    refetch_after: Timeout = 10.0


class OAuth(_Table, frozen=True, kw_only=True):
    """How to get a token for an agent, with OAuth's client credentials grant."""

    token_url: Url
    client_id: Annotated[str, values.text, Mark.SECRET]
    client_secret: Credential
    scopes: Annotated[tuple[str, ...], values.text] = ()
    audience: Text | None = None
    resource: Text | None = None


class Command(_Table, frozen=True):
    """A program with its arguments, and the folder of the file that names it, where it runs."""

    arguments: tuple[str, ...]
    folder: str = "."


class Source(_Table, frozen=True, kw_only=True):
    """A named sender, with its own credentials and key space."""

    tokens: Annotated[tuple[str, ...], values.header_value, Mark.SECRET] = ()
    signing_secrets: Annotated[tuple[str, ...], values.signing_secret, Mark.SECRET] = ()
    jwt: Jwt | None = None
    expected_only: Flag = False
    rate_limit: Count | None = None
    repeated_chunks: Literal["keep", "collapse"] = "keep"
    agent: Url | None = None
    agent_protocol: Literal["1.0", "0.3"] | None = None
    # A value "file:PATH" is kept, with an absolute path, and is read when a call is made.
    agent_headers: Annotated[
        dict[str, str], values.header_or_file, Mark.SECRET, Mark.FROM_FILE
    ] = {}
    agent_origins: Annotated[tuple[str, ...], values.origin] = ()
    agent_oauth: OAuth | None = None
    agent_credentials: Annotated[Command, values.command] | None = None
    agent_extensions: Annotated[tuple[str, ...], values.extension] = ()
    agent_cert: File | None = None
    agent_key: File | None = None
    agent_ca: File | None = None
    updates: Literal["auto", "push", "stream", "poll"] = "auto"
    max_tasks: Count | None = None
    send_rate: Rate | None = None
    if_unsure: Literal["hold", "resend"] = "hold"


class Forward(_Table, frozen=True, kw_only=True):
    """A handler that posts updates to a URL."""

    url: Url
    headers: Annotated[dict[str, str], values.header_value, Mark.SECRET] = {}
    states: Annotated[tuple[str, ...], values.one_of(*State), Mark.NOT_EMPTY] = ()
    source: Text | None = None
    topic: Text | None = None
    failures: Flag = False
    concurrency: Count | None = None
    rate: Rate | None = None


class Settings(_Table, frozen=True, kw_only=True):
    """Periods are in seconds, sizes in bytes. docs/settings.md describes each."""

    ledger: Annotated[str, values.ledger, Mark.SECRET, Mark.PATH] = "receiver.db"
    log_level: Annotated[str, values.one_of("debug", "info", "warning", "error")] = "info"

    host: Text = "127.0.0.1"
    port: Port = 8080
    public_url: Annotated[str, values.base_url] | None = None
    tls_cert: File | None = None
    tls_key: File | None = None
    no_auth: Flag = False
    admin_host: Text = "127.0.0.1"
    admin_port: Port = 8081
    admin_token: Credential | None = None

    max_body_bytes: Size = 16 * MIB
    max_waiting_bytes: Size = 256 * MIB
    max_header_bytes: Size = 64 * 1024
    # Deeper values would exhaust Python's stack wherever they are walked.
    max_depth: Annotated[int, values.whole(8, 200)] = 100
    max_id_length: Count = 1024
    rate_limit: Count = 10_000
    header_timeout: Timeout = 10.0
    body_timeout: Timeout = 30.0
    idle_timeout: Timeout = 75.0
    key_wait: Period = 2.0
    signature_tolerance: Timeout = 300.0
    max_refused: Annotated[int, values.whole(0)] = 1000
    max_refused_bytes: Size = 256 * MIB

    spool: File | None = None
    max_spool_bytes: Size = 1024 * MIB

    workers: Annotated[int, values.whole(0)] = 1
    concurrency: Count = 64
    ending_grace: Period = 0.5
    shutdown_grace: Period = 20.0
    request_grace: Period = 5.0
    keep_payloads: Period = 7 * 86400.0
    keep_keys: Period = 90 * 86400.0

    reconcile_after: Timeout = 60.0
    reconcile_max: Timeout = 3600.0
    reconcile_hold: Period = 5.0
    reconcile_concurrency: Count = 8
    agent_timeout: Timeout = 30.0
    send_timeout: Timeout = 900.0
    max_streams: Annotated[int, values.whole(0)] = 1000
    send_wait: Period = 10.0

    sources: dict[str, Source] = field(default_factory=lambda: {DEFAULT_SOURCE: Source()})
    forward: dict[str, Forward] = {}

    # Secrets whose variable is not set: their key, and what to tell whoever needs them.
    unset: dict[str, str] = {}

    @property
    def first_check(self) -> float:
        """After how many seconds without an update a task's agent is first asked about it."""
        return max(min(self.reconcile_after, 5), self.reconcile_after / 12)

    @property
    def max_task_bytes(self) -> int:
        """How much of one task is stored."""
        return 16 * max(self.max_body_bytes, 16 * MIB)

    @property
    def ledger_name(self) -> str:
        return ledger_name(self.ledger)

    @property
    def spool_path(self) -> Path:
        """Where pushes are kept while the ledger cannot commit."""
        return Path(self.spool or f"{self.ledger_name}.spool")

    def source(self, name: str) -> Source:
        try:
            return self.sources[name]
        except KeyError:
            raise SetupError(
                f"there is no source {name!r}; the sources are {', '.join(self.sources)}. "
                "Add one as [sources.NAME] in receiver.toml"
            ) from None

    def require_secrets(self, *keys: str) -> None:
        """Raise SetupError if a secret under one of `keys`, or any at all, lacks its variable.

        Loading does not, so that commands which only read the ledger need no secrets.
        """
        for key, problem in self.unset.items():
            if not keys or any(f"{key}.".startswith(f"{wanted}.") for wanted in keys):
                raise SetupError(problem)

    def push_url(self, source: str = DEFAULT_SOURCE) -> str:
        """Where an agent reaches this source."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        base = self.public_url or http_url(host, self.port, tls=self.tls_cert is not None)
        return f"{base}/push" if source == DEFAULT_SOURCE else f"{base}/push/{source}"


def http_url(host: str, port: int, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
