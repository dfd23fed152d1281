"""One listening socket with an ASGI app behind it, from binding to a bounded stop."""

import asyncio
import errno
import os
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from receiver.errors import SetupError
from receiver.logs import log
from receiver.server.http.connection import Connections
from receiver.settings import Settings
from receiver.util.background import Jobs, cancel_and_wait
from receiver.util.forks import keep_from_children
from receiver.webhook.limits import Rate
from receiver.webhook.responses import App

_BACKLOG = 2048
_IN_TRANSIT = 0.1  # how long a stop waits for a request already on its way over an idle connection

_out_of_files_logged = Rate(1 / 10, burst=1)


def bind(host: str, port: int, *, flag: str) -> socket.socket:
    """A listening socket. `flag` begins this listener's options in errors: "--" or "--admin-"."""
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


class Certificate:
    """The webhook's certificate. Connections that begin after `reload` get the renewed one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.context = self._current = _tls_context(settings)
        self.context.sni_callback = self._choose  # called also if the client names no server

    def reload(self) -> None:
        """Read the files again. If they are unusable, it raises and the old certificate stays."""
        self._current = _tls_context(self._settings)

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current


def _tls_context(settings: Settings) -> ssl.SSLContext:
    assert settings.tls_cert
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
    app: App,
    sock: socket.socket,
    settings: Settings,
    tls: Certificate | None = None,
    *,
    is_proxy: bool = False,
) -> AsyncIterator["Listener"]:
    """Serve `app` on a bound socket. Whatever is still open at the end is cut off."""
    connections = Connections(app, settings, is_proxy)

    def accept() -> asyncio.Protocol:
        _check_descriptors()
        return connections.new()

    server = await asyncio.get_running_loop().create_server(
        accept,
        sock=sock,
        backlog=_BACKLOG,
        ssl=tls.context if tls else None,
        ssl_handshake_timeout=settings.header_timeout if tls else None,
    )
    listener = Listener(server, connections)
    watching = Jobs()
    watching.start(_watch_descriptors())
    try:
        yield listener
    finally:
        await listener.abort()
        await watching.stop()


class Listener:
    def __init__(self, server: asyncio.Server, connections: Connections) -> None:
        self._server = server
        self._connections = connections

    async def drain(self, seconds: float) -> None:
        """Stop accepting, and answer for up to `seconds` the requests that have begun."""
        self._server.close()
        connections = self._connections
        now = asyncio.get_running_loop().time
        began = now()
        while True:
            for connection in connections.open():
                connection.finish(close_idle=now() - began >= _IN_TRANSIT)
            await asyncio.sleep(0.02)
            if not (connections.open() or connections.requests) or now() - began >= seconds:
                return

    async def abort(self) -> None:
        """Cut off every connection and request."""
        self._server.close()
        requests = self._connections.requests
        for connection in self._connections.open():
            connection.abort()
        # Requests that wait for a body end by themselves, now that their connection is gone.
        if requests:
            await asyncio.wait(requests, timeout=_IN_TRANSIT)
        await cancel_and_wait(*requests)


def _check_descriptors() -> None:
    """Log if file descriptors have run out, since uvloop then drops new connections silently."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE) and _out_of_files_logged.allows():
            log.error(
                "server.out_of_files",
                limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
                reason="new connections are turned away. Raise the limit on open files",
            )


async def _watch_descriptors() -> None:
    while True:
        await asyncio.sleep(1)
        _check_descriptors()
