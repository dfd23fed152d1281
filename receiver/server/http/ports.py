"""The sidecar's two listening sockets: inherited through socket activation, or bound."""

import asyncio
import http.client
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from msgspec import Struct
from msgspec.structs import replace

from receiver.errors import SetupError
from receiver.logs import log
from receiver.server.checks import check_settings
from receiver.server.http.listener import Certificate, bind
from receiver.settings import Settings

_BIND_INTERVAL = 0.005  # pushes are refused from the predecessor's close until our bind
_PROBE_INTERVAL = 0.5
_PROBE_TIMEOUT = 3.0


class Ports(Struct, frozen=True, kw_only=True):
    webhook: socket.socket
    admin: socket.socket
    tls: Certificate | None
    configured: Settings  # as they were read
    settings: Settings  # with the addresses that the sockets really have


@asynccontextmanager
async def open_ports(configured: Settings, inherited: list[socket.socket]) -> AsyncIterator[Ports]:
    """Bind the sockets that were not inherited. Pushes wait in the kernel from then on."""
    settings = configured
    for name, sock in zip(("host", "admin_host"), inherited, strict=False):
        settings = replace(settings, **{name: sock.getsockname()[0]})
    check_settings(settings)
    tls = Certificate(settings) if settings.tls_cert else None
    with ExitStack() as stack:
        sockets = list(inherited) or [stack.enter_context(await _bind_webhook(settings))]
        if len(sockets) == 1:
            private = bind(settings.admin_host, settings.admin_port, flag="--admin-")
            sockets.append(stack.enter_context(private))
        port, admin_port = (sock.getsockname()[1] for sock in sockets)
        yield Ports(
            webhook=sockets[0],
            admin=sockets[1],
            tls=tls,
            configured=configured,
            settings=replace(settings, port=port, admin_port=admin_port),
        )


async def _bind_webhook(settings: Settings) -> socket.socket:
    """Bind the webhook's port. If a sidecar that is stopping holds it, wait until it is free."""
    next_probe = 0.0
    while True:
        try:
            return bind(settings.host, settings.port, flag="--")
        except SetupError:
            pass
        if time.monotonic() >= next_probe:
            if not await asyncio.to_thread(_holder_is_stopping, settings):
                return bind(settings.host, settings.port, flag="--")  # it may just have closed
            if not next_probe:
                log.info("server.waiting_for_port", port=settings.port)
            next_probe = time.monotonic() + _PROBE_INTERVAL
        await asyncio.sleep(_BIND_INTERVAL)


def _holder_is_stopping(settings: Settings) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    connection = http.client.HTTPConnection(host, settings.port, timeout=_PROBE_TIMEOUT)
    if settings.tls_cert:
        # The certificate is for the public name, and nothing secret is sent.
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(
            host, settings.port, timeout=_PROBE_TIMEOUT, context=unverified
        )
    try:
        connection.request("GET", "/readyz")
        answer = connection.getresponse()
        return answer.status == 503 and b"is stopping" in answer.read(1024)
    except (OSError, ValueError, http.client.HTTPException):
        return False
    finally:
        connection.close()
