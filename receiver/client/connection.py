"""HTTP to one source's agent: within its origins, bounded in size, and with plain errors.

Errors name the source and not its URL, which may hold a credential.
"""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress

import httpx
from msgspec import Struct

from receiver.client.bindings import Request
from receiver.client.errors import AgentSilent, AgentUnreachable, AnswerTooLarge
from receiver.client.event_stream import is_event_stream, read_events
from receiver.client.routes import is_allowed, origin, public_part
from receiver.errors import AgentError, SetupError
from receiver.protocol import jsontext
from receiver.settings import Settings, Source
from receiver.util import tracing
from receiver.util.bounded_read import TooLarge, read_bounded

# These come before the request is written, so the agent cannot have acted on it.
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)
_HEADERS = {"accept-encoding": "identity", "user-agent": f"python-httpx/{httpx.__version__}"}
_MAX_REDIRECTS = 5
_MAX_ERROR_BYTES = 65536
# Servers close idle connections after as little as 5 s. A request that crosses such a close would
# look like a lost answer.
_KEEP_ALIVE = 2.0


class Credential(Struct, frozen=True):
    """What one account's calls carry."""

    account: str | None
    headers: dict[str, str]  # by names in lower case
    secrets: list[str]  # what must not be repeated from an agent's words

    def __repr__(self) -> str:
        return "Credential(...)"


class Connection:
    """Each call has an httpx client to itself, and hands it on to the next call.

    A shared client would look through all of its connections for each request. Requests are built
    without the client, so they carry no cookies, which could be another account's.
    """

    def __init__(
        self, settings: Settings, source: str, transport: httpx.AsyncBaseTransport | None
    ) -> None:
        self._settings = settings
        self._source = settings.source(source)
        self._agent_url = httpx.URL(self._source.agent or "")
        self._transport = transport
        self._tls = _tls_context(source, self._source)
        self._idle = deque([(time.monotonic(), self._new_client())])  # the latest used is last
        self._is_closed = False

    def _new_client(self) -> httpx.AsyncClient:
        # Connecting gives up before the call does, so it is not taken for a lost answer.
        connect = min(self._settings.agent_timeout, self._settings.send_timeout) / 2
        try:
            return httpx.AsyncClient(
                transport=self._transport,
                verify=self._tls,
                timeout=httpx.Timeout(None, connect=connect),
                limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE),
            )
        except (ValueError, httpx.InvalidURL):
            raise SetupError(
                "ALL_PROXY, HTTPS_PROXY and HTTP_PROXY must be http://, https:// or socks5:// URLs"
            ) from None

    async def aclose(self) -> None:
        self._is_closed = True
        while self._idle:
            await self._idle.pop()[1].aclose()

    @asynccontextmanager
    async def _send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        while len(self._idle) > 1 and self._idle[0][0] < time.monotonic() - _KEEP_ALIVE:
            await self._idle.popleft()[1].aclose()
        client = self._idle.pop()[1] if self._idle else self._new_client()
        try:
            async with aclosing(await client.send(request, stream=True)) as response:
                yield response
        finally:
            self._idle.append((time.monotonic(), client))
            if self._is_closed:
                await self.aclose()

    @asynccontextmanager
    async def open(
        self, who: str, request: Request, credential: Credential
    ) -> AsyncIterator[httpx.Response]:
        """Send a request, and follow the redirects that keep its method and an allowed origin."""
        url = request.url
        headers = _HEADERS | tracing.headers() | request.headers | credential.headers
        for name in headers.keys() & {"a2a-extensions", "x-a2a-extensions"}:
            given = (each.get(name) for each in (request.headers, credential.headers))
            headers[name] = ",".join(filter(None, given))
        content = None if request.body is None else jsontext.dumps(request.body).encode()
        with self._translated(who):
            for redirects_left in range(_MAX_REDIRECTS, -1, -1):
                if self._agent_url.query and origin(url) == origin(self._agent_url):
                    url = url.copy_merge_params(self._agent_url.params)
                sent = httpx.Request(request.method, url, headers=headers, content=content)
                async with self._send(sent) as response:
                    target = response.next_request
                    is_followed = target and target.method == request.method and redirects_left
                    if not (target and is_followed and is_allowed(target.url, self._source)):
                        yield response
                        return
                    await self.read(response)  # so that its connection can be used again
                url = target.url.copy_with(userinfo=b"")

    def about_redirect(self, response: httpx.Response) -> str:
        """The end of a sentence about an answer, if that is a redirect which was not followed."""
        if (target := response.next_request) is None:
            return ""
        if not is_allowed(target.url, self._source):
            advice = "Set `agent` to it, or add its origin to agent_origins"
        elif target.method != response.request.method:
            advice = "A POST follows only 307 and 308, so set `agent` to the exact URL"
        else:
            advice = f"That is more than {_MAX_REDIRECTS} redirects in a row"
        return f", a redirect to {str(public_part(target.url))[:200]!r}. {advice}"

    async def read(self, response: httpx.Response) -> bytes:
        """The body. Of an error, the beginning is enough."""
        limit, body = self._settings.max_body_bytes, bytearray()
        if response.is_success:
            return await read_bounded(response.aiter_bytes(), limit)
        with suppress(TooLarge, httpx.HTTPError):
            await read_bounded(response.aiter_bytes(), max(limit, _MAX_ERROR_BYTES), into=body)
        return bytes(body)

    async def bodies(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        """The data of each event of a stream, or else the one body."""
        if not (response.is_success and is_event_stream(response)):
            yield await self.read(response)
            return
        limits = self._settings
        async with aclosing(
            read_events(response, max_bytes=limits.max_body_bytes, max_seconds=limits.agent_timeout)
        ) as events:
            async for data in events:
                yield data

    async def post(
        self, who: str, url: str, form: dict[str, str], headers: dict[str, str]
    ) -> tuple[int, bytes]:
        """Post a form to a URL that the settings name. Returns the status and the body."""
        headers = _HEADERS | {"accept": "application/json"} | headers
        async with within(self._settings.agent_timeout, "agent_timeout", who):
            with self._translated(who):
                request = httpx.Request("POST", url, headers=headers, data=form)
                async with self._send(request) as response:
                    return response.status_code, await self.read(response)

    @contextmanager
    def _translated(self, who: str) -> Iterator[None]:
        try:
            yield
        except TooLarge:
            limit = f"{self._settings.max_body_bytes} bytes (max_body_bytes)"
            message = f"{who} answered with over {limit}"
            raise AnswerTooLarge(message, status=200, lost=True) from None
        except TimeoutError:
            limit = f"{self._settings.agent_timeout:g} s (agent_timeout)"
            raise AgentError(f"{who} did not finish an event within {limit}", lost=True) from None
        except _NOT_SENT as error:
            # The text of a LocalProtocolError quotes the offending header.
            cause = "" if isinstance(error, httpx.LocalProtocolError) else str(error)
            message = f"{who} cannot be reached: {cause or type(error).__name__}"
            raise AgentUnreachable(message) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:  # TLS alerts are OSErrors
            cause = str(error) if isinstance(error, httpx.NetworkError | OSError) else ""
            message = f"{who} broke off: {cause or type(error).__name__}"
            raise AgentUnreachable(message, lost=True) from None


@asynccontextmanager
async def within(seconds: float, setting: str, who: str) -> AsyncIterator[None]:
    """Raise `AgentSilent` if the block takes longer than `seconds`, the value of `setting`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"{who} did not answer within {seconds:g} s ({setting})"
        raise AgentSilent(message, lost=True) from None


def _tls_context(name: str, source: Source) -> ssl.SSLContext:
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
