"""What proves to an agent who is calling: headers, an OAuth token, and a client certificate."""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx
import msgspec
from msgspec import Struct

from receiver.client.errors import AgentUnreachable, read_error
from receiver.errors import InvalidPayload, SetupError
from receiver.protocol import jsontext
from receiver.protocol.text_files import open_text
from receiver.settings import OAuth, Source, values
from receiver.util.clock import Clock
from receiver.util.masking import credentials_in, masked

# Posts a form to the token URL with these headers, and returns the status and the body.
PostForm = Callable[[str, dict[str, str], str], Awaitable[tuple[int, bytes]]]

_FILE_PREFIX = "file:"
_LONGEST_HEADER = 65536
_RENEW_EARLY = 60.0  # seconds before a token expires, or half of its life if that is less


class _Token(Struct):
    access_token: str
    expires_in: float | None = None


class Credentials:
    def __init__(self, name: str, source: Source, clock: Clock, post_form: PostForm) -> None:
        self._name = name
        self._source = source
        self._clock = clock
        self._post_form = post_form
        self._headers: dict[str, str] = {}  # as they were last sent
        self._token: str | None = None
        self._renew_at = 0.0
        self._renewing = asyncio.Lock()

    async def headers(self) -> dict[str, str]:
        headers = {
            name: self._read_file(name, value) if value.startswith(_FILE_PREFIX) else value
            for name, value in self._source.agent_headers.items()
        }
        url = httpx.URL(self._source.agent or "")
        if self._source.agent_oauth:
            headers["Authorization"] = f"Bearer {await self._valid_token(self._source.agent_oauth)}"
        elif url.userinfo:
            basic = b64encode(f"{url.username}:{url.password}".encode()).decode()
            headers["Authorization"] = f"Basic {basic}"
        self._headers = headers
        return headers

    def discard_token(self, sent: dict[str, str]) -> bool:
        """The agent has answered these headers with 401. Returns whether new ones can be had."""
        if sent.get("Authorization") == f"Bearer {self._token}":
            self._token = None
        return self._source.agent_oauth is not None

    def secrets(self) -> list[str]:
        """What must not be repeated from an agent's error text."""
        url, oauth = httpx.URL(self._source.agent or ""), self._source.agent_oauth
        secrets = [*credentials_in(self._headers), *credentials_in(url.params), url.password]
        return [*secrets, oauth.client_secret] if oauth else secrets

    def _read_file(self, header: str, value: str) -> str:
        """Read for each call, so that a rotated file is used at once."""
        path = Path(value.removeprefix(_FILE_PREFIX))
        try:
            with path.open("rb") as file, open_text(file) as text:
                return values.header_value(text.read(_LONGEST_HEADER).strip())
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        except ValueError:
            problem = "must hold one line of ASCII text"
        raise AgentUnreachable(
            f"sources.{self._name}.agent_headers.{header}: the file {path} {problem}"
        )

    async def _valid_token(self, oauth: OAuth) -> str:
        async with self._renewing:
            if self._token is None or self._clock.now() >= self._renew_at:
                token = await self._fetch_token(oauth)
                life = token.expires_in or float("inf")
                self._renew_at = self._clock.now() + max(life - _RENEW_EARLY, life / 2)
                self._token = token.access_token
            return self._token

    async def _fetch_token(self, oauth: OAuth) -> _Token:
        # Authlib's own HTTP client reads without a limit, so only its encoding is used.
        from authlib.oauth2.auth import ClientAuth
        from authlib.oauth2.rfc6749.parameters import prepare_token_request

        who = f"the token endpoint of source {self._name!r} (agent_oauth)"
        form = prepare_token_request("client_credentials", scope=list(oauth.scopes) or None)
        for method in ("client_secret_basic", "client_secret_post"):  # servers take either
            client = ClientAuth(oauth.client_id, oauth.client_secret, method)
            _, headers, body = client.prepare("POST", oauth.token_url, {}, form)
            status, answer = await self._post_form(who, dict(headers), body)
            if status not in (400, 401):
                break
        try:
            document = jsontext.loads(answer)
        except InvalidPayload:
            document = None
        if status != 200:
            words = masked(read_error(document, status)[1], self.secrets())[:300]
            raise AgentUnreachable(f"{who} answered with HTTP {status}: {words!r}")
        try:
            token = msgspec.convert(document, _Token, strict=False)
            values.header_value(token.access_token)
        except ValueError:
            raise AgentUnreachable(f"{who} gave no usable access_token") from None
        return token


def tls_context(name: str, source: Source) -> ssl.SSLContext:
    """Trusts the usual authorities and `agent_ca`, and presents `agent_cert`."""
    urls = [
        source.agent,
        *source.agent_origins,
        source.agent_oauth and source.agent_oauth.token_url,
    ]
    uses_tls = any(str(url).lower().startswith("https:") for url in urls)
    # Loading the authorities takes longer than a whole call. Without them, nothing is trusted.
    context = httpx.create_ssl_context() if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    setting = "agent_ca"
    try:
        if source.agent_ca:
            context.load_verify_locations(source.agent_ca)
        setting = "agent_cert and agent_key"
        if source.agent_cert:
            context.load_cert_chain(source.agent_cert, source.agent_key, password="")
    except OSError as error:
        raise SetupError(
            f"sources.{name}: cannot load {setting}, which must be in PEM and unencrypted: {error}"
        ) from None
    return context
