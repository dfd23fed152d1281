"""The guard as a reverse proxy: the middleware around an app that forwards to one agent."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import unquote

import httpx

from receiver.guard.asgi import Event, Receive, Refused, Scope, Send, header, piece, with_headers
from receiver.guard.middleware import Guard
from receiver.logs import log
from receiver.util.background import cancel_and_wait

_HOP_BY_HOP = (
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade http2-settings expect"
).split()
_CONNECT_TIMEOUT = 5.0


class Proxy(Guard):
    _IF_LOST = "unknown"  # the agent outlives the proxy

    def __init__(self, agent: str, *, ledger: str, keep: str) -> None:
        super().__init__(self._forward, ledger=ledger, keep=keep)
        self._agent = httpx.URL(agent)
        self._prefix = self._agent.raw_path.decode().rstrip("/")
        # A bare transport follows no redirect, keeps no cookie and reads no proxy variable. An idle
        # connection is dropped before a server would, since a send that crosses such a close looks
        # like a lost answer.
        self._transport = httpx.AsyncHTTPTransport(
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1)
        )

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()
        await self._transport.aclose()

    def _public_url(self, scope: Scope, url: str) -> str:
        def forwarded(name: bytes) -> str:
            return header(scope, b"x-forwarded-" + name).split(",")[0].strip()

        host = forwarded(b"host") or header(scope, b"host") or "{}:{}".format(*scope["server"])
        path = re.sub("^[^/?#]*//[^/?#]*", "", url)
        return url if path == url else f"{forwarded(b'proto') or scope['scheme']}://{host}{path}"

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Put the path below the agent's own, unless it is there already, as the card's are."""
        path = scope["raw_path"].decode("latin-1")
        if not path.startswith("/") or ".." in scope["path"].replace("\\", "/").split("/"):
            return await Refused(400, "The path must begin with /, and have no '..'.").respond(send)
        if not f"{path}/".startswith(f"{self._prefix}/"):
            path = self._agent.raw_path.decode() if path == "/" else self._prefix + path
        # The guard must not see a credential that the agent will not. `_forward` reads the framing.
        framing = {b"transfer-encoding": b"chunked"} if header(scope, b"transfer-encoding") else {}
        scope = _end_to_end(scope, framing)
        scope |= {"path": unquote(path), "raw_path": path.encode("latin-1")}
        await super().__call__(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_read_body = asyncio.Event()

        async def body() -> AsyncIterator[bytes]:
            while not has_read_body.is_set():
                event = await receive()
                if event["type"] == "http.disconnect":
                    raise httpx.WriteError("the caller hung up")
                if not event.get("more_body"):
                    has_read_body.set()
                yield event.get("body", b"")

        async def hang_up() -> None:
            await has_read_body.wait()
            while (await receive())["type"] != "http.disconnect":
                pass

        has_body = header(scope, b"content-length") or header(scope, b"transfer-encoding")
        if not has_body:
            has_read_body.set()
        query = scope["query_string"]
        request = httpx.Request(
            scope["method"],
            self._agent,
            headers=with_headers(scope, self._own_headers(scope))["headers"],
            content=body() if has_body else None,
            extensions={
                "target": scope["raw_path"] + (b"?" + query if query else b""),
                "timeout": {"connect": _CONNECT_TIMEOUT},
            },
        )
        exchange = asyncio.create_task(self._exchange(scope, request, send))
        tasks = [exchange, asyncio.create_task(hang_up())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(*tasks)
        if not exchange.cancelled():
            exchange.result()

    def _own_headers(self, scope: Scope) -> dict[bytes, bytes]:
        hops = [header(scope, b"x-forwarded-for"), (scope.get("client") or [""])[0]]
        forwarded_for = ", ".join(filter(None, hops)).encode("latin-1")
        return {b"host": self._agent.netloc, b"x-forwarded-for": forwarded_for}

    async def _exchange(self, scope: Scope, request: httpx.Request, send: Send) -> None:
        try:
            response = await self._transport.handle_async_request(request)
        except httpx.TransportError as error:
            log.warning("guard.agent_unreachable", error=type(error).__name__)
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                return await Refused(503, "The guard cannot reach the agent.").respond(send)
            return await Refused(502, "The agent broke off without an answer.").respond(send)
        start = {"status": response.status_code, "headers": response.headers.raw}
        # A caller that followed a redirect to the agent's own address would pass the guard by.
        location, moved = header(start, b"location"), {}
        if f"{location}/".startswith(f"{self._agent.scheme}://{self._agent.netloc.decode()}/"):
            moved[b"location"] = self._public_url(scope, location).encode("latin-1")
        try:
            await send(_end_to_end(start, moved, b"date") | {"type": "http.response.start"})
            async for chunk in response.aiter_raw():
                await send(piece(chunk))
            await send(piece(b"", more=False))
        except httpx.TransportError as error:
            # The answer stays unfinished, so the server breaks the caller's connection too.
            log.warning("guard.agent_unreachable", error=type(error).__name__)
        finally:
            await response.aclose()


def _end_to_end(message: Event, new: dict[bytes, bytes], *without: bytes) -> Event:
    named = header(message, b"connection").lower().replace(" ", "").encode("latin-1").split(b",")
    return with_headers(message, new, {*_HOP_BY_HOP, *named, *without} - {b"content-length"})
