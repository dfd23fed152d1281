"""`receiver guard`."""

import asyncio
from urllib.parse import urlsplit

import click

from receiver import logs
from receiver.cli import output, process
from receiver.settings import Settings, values
from receiver.settings.model import http_url


def _agent_url(context: click.Context, option: click.Parameter, value: str) -> str:
    try:
        parts = urlsplit(url := values.url(value))
    except ValueError as error:
        raise click.BadParameter(f"it must be {error}") from None
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise click.BadParameter(
            "it must have no user, query or fragment: callers bring their own credentials"
        )
    return url


@process.receiver.command()
@click.option("--agent", required=True, metavar="URL", callback=_agent_url, help="The agent.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=9000, show_default=True, type=click.IntRange(0, 65535))
@click.option(
    "--ledger",
    default="guard.db",
    show_default=True,
    metavar="PATH|URL",
    help="Where the keys are kept: a SQLite file, or PostgreSQL for replicas.",
)
@click.option(
    "--keep", default="7d", show_default=True, metavar="PERIOD", help="How long keys are kept."
)
@process.asynchronous
async def guard(agent: str, host: str, port: int, ledger: str, keep: str) -> None:
    """Run a proxy that makes an agent recognise a repeated send."""
    from receiver.guard.proxy import Proxy
    from receiver.server.http.listener import bind, listening
    from receiver.server.workers.spawning import allow_many_files

    logs.configure()
    allow_many_files()
    settings, signals, stop = Settings(), process.current(), asyncio.Event()
    with bind(host, port, flag="--") as sock:
        async with (
            Proxy(agent, ledger=ledger, keep=keep) as proxy,
            listening(proxy, sock, settings, is_proxy=True) as listener,
        ):
            signals.on_stop, signals.grace = stop.set, settings.shutdown_grace
            click.echo(f"Guard  {http_url(host, sock.getsockname()[1])}")
            click.echo(f"Agent  {agent}")
            click.echo(f"Keys   {output.ledger_name(ledger)}")
            await stop.wait()
            await listener.drain(settings.shutdown_grace)
