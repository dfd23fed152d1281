"""One listening socket with an ASGI app behind it, from binding to a bounded stop."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from uvicorn import Config
from uvicorn.server import ServerState

from receiver.errors import SetupError
from receiver.forks import keep_from_children
from receiver.server.connection import Connection
from receiver.settings import Settings
from receiver.webhook.responses import App

_BACKLOG = 2048
_IN_TRANSIT = 0.1  # how long a stop waits for a request already on its way over an idle connection


def bind(host: str, port: int, *, flag: str) -> socket.socket:
    """`flag` is what the two options for this listener begin with."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        sock = socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (socket.gaierror, UnicodeError):
        raise SetupError(f"cannot listen on {host!r}: no such address. Check {flag}host") from None
    except OSError as error:
        option = "port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "host"
        raise SetupError(
            f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0).lower()}. "
            f"Choose another with {flag}{option}"
        ) from None
    keep_from_children(sock.fileno())
    return sock


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # The empty password keeps OpenSSL from asking for one on the terminal.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = f"tls_cert {settings.tls_cert}"
        reason = error.strerror
        if settings.tls_key:
            files += f" with tls_key {settings.tls_key}"
        if isinstance(error, ssl.SSLError):
            subject = "they must be" if settings.tls_key else "without tls_key, it must hold"
            reason = f"{subject} a PEM certificate and its own, unencrypted key"
        raise SetupError(f"cannot use {files}: {reason}") from None
    return context


@asynccontextmanager
async def listening(
    app: App, sock: socket.socket, settings: Settings, tls: ssl.SSLContext | None = None
) -> AsyncIterator["Listener"]:
    """Serve `app` on a bound socket. Whatever is still open at the end is cut off."""
    config = Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=settings.idle_timeout,  # type: ignore[arg-type]
    )
    state = ServerState()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(config, state, settings),
        sock=sock,
        backlog=_BACKLOG,
        ssl=tls,
        ssl_handshake_timeout=settings.header_timeout if tls else None,
    )
    listener = Listener(server, state)
    try:
        yield listener
    finally:
        await listener.abort()


class Listener:
    def __init__(self, server: asyncio.Server, state: ServerState) -> None:
        self._server = server
        self._state = state

    async def drain(self, seconds: float) -> None:
        """Stop accepting, and answer for up to `seconds` the requests that have begun."""
        self._server.close()
        now = asyncio.get_running_loop().time
        began = now()
        while True:
            for connection in self._connections():
                connection.finish(close_idle=now() - began >= _IN_TRANSIT)
            await asyncio.sleep(0.02)
            if not (self._state.connections or self._state.tasks) or now() - began >= seconds:
                return

    async def abort(self) -> None:
        self._server.close()
        for connection in self._connections():
            connection.transport.abort()
        # Requests that wait for a body end by themselves, now that their connection is gone.
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=_IN_TRANSIT)
        for task in self._state.tasks:
            task.cancel()
        await asyncio.gather(*self._state.tasks, return_exceptions=True)

    def _connections(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]
