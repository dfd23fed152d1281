"""HTTP to one source's agent: with its credentials, bounded in size, and with plain errors.

Errors name the source and never a URL, which may hold a credential. Redirects are not followed.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import cached_property

import httpx

from receiver.client.bindings import Request
from receiver.client.card import origin
from receiver.client.credentials import Credentials, tls_context
from receiver.client.errors import AgentSilent, AgentUnreachable
from receiver.client.event_stream import is_event_stream, read_events
from receiver.errors import AgentError, SetupError
from receiver.protocol import jsontext
from receiver.settings import Settings
from receiver.util import tracing
from receiver.util.bounded_read import TooLarge, read_bounded
from receiver.util.clock import Clock

# These come before the request is written, so the agent cannot have acted on it.
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


class Connection:
    def __init__(
        self,
        settings: Settings,
        source: str,
        clock: Clock,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self._settings = settings
        self._source = settings.source(source)
        self._agent_url = httpx.URL(self._source.agent or "")
        self._transport = transport
        self._tls = tls_context(source, self._source)
        self._calls = self._new_client()
        self.credentials = Credentials(source, self._source, clock, self._post_form)

    @cached_property
    def _streams(self) -> httpx.AsyncClient:
        """A pool of its own, since every request looks through all connections of its pool."""
        return self._new_client()

    def _new_client(self) -> httpx.AsyncClient:
        try:
            return httpx.AsyncClient(
                headers={"Accept-Encoding": "identity"},
                transport=self._transport,
                verify=self._tls,
                # Connecting gives up before the call does, so it is not taken for a lost answer.
                timeout=httpx.Timeout(None, connect=self._settings.agent_timeout / 2),
                # Servers close idle connections after as little as 5 s. A request that crosses
                # such a close would also look like a lost answer.
                limits=httpx.Limits(
                    max_connections=None, max_keepalive_connections=None, keepalive_expiry=2
                ),
            )
        except (ValueError, httpx.InvalidURL):
            raise SetupError(
                "ALL_PROXY, HTTPS_PROXY and HTTP_PROXY must be http://, https:// or socks5:// URLs"
            ) from None

    async def aclose(self) -> None:
        await self._calls.aclose()
        if "_streams" in vars(self):
            await self._streams.aclose()

    @asynccontextmanager
    async def open(self, who: str, request: Request) -> AsyncIterator[httpx.Response]:
        """Send a request. After a 401 it is sent once more, if a new token can be had."""
        client = self._streams if request.is_stream else self._calls
        url = request.url
        if origin(url) == origin(self._agent_url) and self._agent_url.query:
            url = url.copy_merge_params(self._agent_url.params)
        content = None if request.body is None else jsontext.dumps(request.body).encode()
        with self._translated(who):
            for is_last_try in (False, True):
                credentials = await self.credentials.headers()
                headers = httpx.Headers(request.headers)
                if content is not None:
                    headers["Content-Type"] = "application/json"
                if traceparent := tracing.traceparent():
                    headers["traceparent"] = traceparent
                for name, value in credentials.items():
                    headers[name] = value
                async with client.stream(
                    request.method,
                    url,
                    headers=headers,
                    content=content,
                ) as response:
                    expired = response.status_code == 401 and not is_last_try
                    if not (expired and self.credentials.discard_token(credentials)):
                        yield response
                        return

    async def read(self, response: httpx.Response) -> bytes:
        return await read_bounded(response.aiter_bytes(), self._settings.max_body_bytes)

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

    async def _post_form(self, who: str, headers: dict[str, str], form: str) -> tuple[int, bytes]:
        assert self._source.agent_oauth
        headers |= {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
        }
        url = self._source.agent_oauth.token_url
        try:
            with self._translated(who):
                async with (
                    within(self._settings.agent_timeout / 2, "half of agent_timeout", who),
                    self._calls.stream("POST", url, headers=headers, content=form) as response,
                ):
                    return response.status_code, await self.read(response)
        except AgentError as error:
            raise AgentUnreachable(str(error)) from None  # not `lost`: the agent was not called

    @contextmanager
    def _translated(self, who: str) -> Iterator[None]:
        try:
            yield
        except TooLarge:
            limit = f"{self._settings.max_body_bytes} bytes (max_body_bytes)"
            raise AgentError(f"{who} answered with over {limit}", lost=True) from None
        except TimeoutError:
            limit = f"{self._settings.agent_timeout:g} s (agent_timeout)"
            raise AgentError(f"{who} did not finish an event within {limit}", lost=True) from None
        except _NOT_SENT as error:
            # The text of a LocalProtocolError quotes the offending header.
            cause = "" if isinstance(error, httpx.LocalProtocolError) else str(error)
            message = f"{who} cannot be reached: {cause or type(error).__name__}"
            raise AgentUnreachable(message) from None
        except (httpx.HTTPError, OSError) as error:  # an alert of TLS comes as an OSError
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
