"""The sidecar: both listeners around an open receiver, until a signal ends it."""

import asyncio
import gc
import resource
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from receiver import admin
from receiver.app import Receiver
from receiver.errors import SetupError
from receiver.logs import log
from receiver.server.listener import bind, listening, tls_context
from receiver.server.signals import Signals
from receiver.settings import Settings, source_tokens
from receiver.settings.model import http_url
from receiver.settings.values import is_loopback
from receiver.webhook import app as webhook
from receiver.wiring import Components


async def serve(
    app: Receiver,
    settings: Settings,
    signals: Signals,
    announce: Callable[[Components, str, str], None],
) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` gets the webhook's and the admin's base URL."""
    settings.require_secrets()
    if settings.admin_token is None and not is_loopback(settings.admin_host):
        raise SetupError(
            f"admin_host {settings.admin_host} is not loopback, so the dashboard needs a token. "
            "Set RECEIVER_ADMIN_TOKEN, or admin_token in receiver.toml"
        )
    tls = tls_context(settings)
    _allow_many_connections()
    signals.grace = settings.request_grace + settings.shutdown_grace
    # Bound first: a taken port stops us before a handler has run, and pushes queue meanwhile.
    with (
        bind(settings.host, settings.port, flag="--") as public,
        bind(settings.admin_host, settings.admin_port, flag="--admin-") as private,
    ):
        settings = replace(
            settings, port=public.getsockname()[1], admin_port=private.getsockname()[1]
        )
        async with app.open(settings, dispatch=True, background=True) as components:
            _check_credentials(settings)
            async with (
                listening(
                    webhook.create_app(lambda: components.push_route), public, settings, tls
                ) as first,
                listening(
                    admin.create_app(components.admin_context()), private, settings
                ) as second,
            ):
                _collect_less_often()
                announce(
                    components,
                    http_url(settings.host, settings.port, tls=tls is not None),
                    http_url(settings.admin_host, settings.admin_port),
                )
                stop = asyncio.Event()
                signals.on_stop = stop.set
                await stop.wait()
                log.info("server.stopping")
                grace = settings.request_grace
                await asyncio.gather(first.drain(grace), second.drain(grace))


def _check_credentials(settings: Settings) -> None:
    """Find at the start what would otherwise cost the first push."""
    if settings.no_auth:
        log.warning("server.no_auth", reason="anyone who reaches the webhook can run handlers")
        return
    for name, source in settings.sources.items():
        other_use = source.jwt or source.signing_secrets or source.expected_only or source.agent
        if not source_tokens(settings, name) and not other_use:
            log.warning("source.no_credentials", source=name, reason="only one-task tokens pass")


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would let a few idle sockets shut senders out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _collect_less_often() -> None:
    """A batch keeps thousands of young objects alive, and the collector would walk them in vain."""
    gc.freeze()
    gc.set_threshold(20_000)
