"""`[forward.NAME]`: a handler that posts each update to a URL, at least once."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import httpx
from msgspec import to_builtins

from receiver.dispatch.executor import RetryAfter
from receiver.dispatch.registry import UPDATE_KINDS, Handler, make_handler
from receiver.dispatch.run import Run
from receiver.errors import ReceiverError, Reject
from receiver.ledger.tasks.notice import Failure, SendFailure
from receiver.protocol.document import task_document
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Json, StatusUpdate, Task, Update, present
from receiver.settings import Forward, Settings
from receiver.util import tracing
from receiver.util.bounded_read import TooLarge, read_bounded
from receiver.util.masking import credentials_in, masked
from receiver.util.retry_after import seconds_to_wait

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
        kinds = ["status"] if forward.states else [] if forward.failures else [*UPDATE_KINDS]
        unused: dict[str, Any] = {} if kinds else {"update": None}
        if forward.failures:
            kinds += ["failure", "send_failure"]
        else:
            unused |= {"failure": None, "send": None}
        handlers.append(
            make_handler(
                partial(endpoint.post, **unused),
                kinds=kinds,
                states=forward.states,
                include_stale=not forward.states,
                name=f"forward.{name}",
                source=forward.source,
                topic=forward.topic,
                concurrency=forward.concurrency,
                rate=forward.rate,
            )
        )
    return handlers


class _Endpoint:
    def __init__(self, name: str, forward: Forward, settings: Settings) -> None:
        self._name = name
        self._forward = forward
        self._settings = settings
        # With a transport of its own, the client ignores HTTP_PROXY but honours SSL_CERT_FILE.
        # Ours close before a server's usual 5 s, so that none is closed under a request.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self.client = httpx.AsyncClient(
            transport=httpx.AsyncHTTPTransport(limits=limits),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
            timeout=_TIMEOUT,
        )

    async def post(
        self,
        update: Update | None,
        failure: Failure | None,
        send: SendFailure | None,
        task: Task | None,
        run: Run,
    ) -> None:
        self._settings.require_secrets(f"forward.{self._name}")
        body: Json = present(update=update and update.to_dict(), failure=failure, send=send)
        labelled = send or task
        body |= {"ref": labelled and labelled.ref, "topic": labelled and labelled.topic}
        if task and (failure or isinstance(update, StatusUpdate)):
            body |= to_builtins(task_document(task))
        if body["topic"] is None:
            del body["topic"]
        headers = httpx.Headers(self._forward.headers)
        headers["Idempotency-Key"] = run.key
        headers.update(tracing.headers())
        try:
            async with self.client.stream(
                "POST", self._forward.url, content=dumps(body).encode(), headers=headers
            ) as response:
                said = await self._excerpt(response)
        except httpx.HTTPError as error:
            # The text of other errors can quote a header.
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
        """The start of the body, or as much of it as arrives. Only the status decides."""
        body = bytearray()
        with suppress(httpx.HTTPError, TimeoutError, TooLarge):
            async with asyncio.timeout(2):
                await read_bounded(response.aiter_raw(), 64 * 1024, into=body)
        text = masked(body.decode(errors="replace"), credentials_in(self._forward.headers))
        return " ".join(text[:_EXCERPT].split())
