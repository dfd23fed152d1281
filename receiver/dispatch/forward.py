"""`[forward.NAME]`: a handler that posts each update to a URL, at least once."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress

import httpx

from receiver.dispatch.outcomes import RetryAfter
from receiver.dispatch.registry import Handler, make_handler
from receiver.dispatch.run import Run
from receiver.errors import ReceiverError, Reject
from receiver.masking import masked
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import StatusUpdate, Task, Update
from receiver.retry_after import seconds_to_wait
from receiver.settings import Forward, Settings

_TIMEOUT = 30.0
_LONGEST_WAIT = 86400.0
_EXCERPT = 200


class ForwardFailed(ReceiverError):
    """The endpoint did not take an update. The text never has the URL, which may hold a secret."""


def forward_handlers(settings: Settings, stack: AsyncExitStack) -> list[Handler]:
    """A handler for each forward. Their connections close with `stack`."""
    handlers = []
    for name, forward in settings.forward.items():
        endpoint = _Endpoint(name, forward, settings)
        stack.push_async_callback(endpoint.client.aclose)
        handlers.append(
            make_handler(
                endpoint.post,
                kinds=("status",) if forward.states else ("status", "artifact", "message"),
                states=forward.states or None,
                include_stale=not forward.states,
                name=f"forward.{name}",
                source=forward.source,
            )
        )
    return handlers


class _Endpoint:
    def __init__(self, name: str, forward: Forward, settings: Settings) -> None:
        self._name = name
        self._forward = forward
        self._settings = settings
        # With a transport of its own, the client ignores HTTP_PROXY but honours SSL_CERT_FILE.
        # Idle connections go before a server's usual 5 s, so that no request crosses their close.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self.client = httpx.AsyncClient(
            transport=httpx.AsyncHTTPTransport(limits=limits),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
            timeout=_TIMEOUT,
        )

    async def post(self, update: Update, task: Task | None, run: Run) -> None:
        self._settings.require_secrets(f"forward.{self._name}")
        body = {"update": update.to_dict(), "ref": task.ref if task else None}
        if task and isinstance(update, StatusUpdate):
            body["task"] = task.to_dict()
        headers = httpx.Headers(self._forward.headers)
        headers["Idempotency-Key"] = run.key
        try:
            async with self.client.stream(
                "POST", self._forward.url, content=dumps(body).encode(), headers=headers
            ) as response:
                said = await self._excerpt(response)
        except httpx.HTTPError as error:
            # Other errors can quote a header.
            cause = f": {error}" if isinstance(error, httpx.NetworkError) and str(error) else ""
            raise ForwardFailed(f"no answer ({type(error).__name__}{cause})") from None

        if response.is_success:
            return
        problem = f"answered {response.status_code}" + (f": {said}" if said else "")
        if response.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
            raise Reject(problem)
        if wait := seconds_to_wait(response.headers.get("Retry-After", ""), time.time()):
            raise RetryAfter(problem, min(wait, _LONGEST_WAIT))
        raise ForwardFailed(problem)

    async def _excerpt(self, response: httpx.Response) -> str:
        """The start of the body. The status has decided, whether or not the body arrives."""
        body = b""
        with suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(2):
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > 64 * 1024:
                        break
        text = masked(body.decode(errors="replace"), self._forward.headers.values())
        return " ".join(text[:_EXCERPT].split())
