"""`receiver serve`."""

import functools
import gc
import os
import shlex
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from receiver import logs
from receiver.cli import output, process
from receiver.cli.target import TARGET_OPTIONS, Target
from receiver.errors import ReceiverError, SetupError
from receiver.server.http.activation import inherited_sockets
from receiver.server.loading import is_outage
from receiver.server.signals import Stopped
from receiver.server.workers.spawning import Spawner, allow_many_files
from receiver.settings import DEFAULT_SOURCE, Settings, load_settings, source_tokens, token_path
from receiver.settings.model import http_url

if TYPE_CHECKING:
    from receiver.admin.context import AdminContext

_FIRST_PUSH = '{"statusUpdate": {"taskId": "t1", "status": {"state": "TASK_STATE_COMPLETED"}}}'


@process.receiver.command(params=[*TARGET_OPTIONS])
@click.option("--host", help="The webhook's address.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="The webhook's port.  [default: 8080]")
@click.option("--admin-host", help="The dashboard's address.  [default: 127.0.0.1]")
@click.option("--admin-port", type=int, help="The dashboard's port.  [default: 8081]")
@click.option("--tls-cert", metavar="PATH", help="Serve HTTPS with this certificate.")
@click.option("--tls-key", metavar="PATH", help="The certificate's private key.")
@click.option("--no-auth", is_flag=True, default=None, help="Accept pushes from anyone.")
@click.option("--workers", type=int, help="Processes that run handlers. 0: this one.  [default: 1]")
@click.option("--reload", is_flag=True, help="Reload when a .py or .toml file here changes.")
def serve(app: str | None, reload: bool, **flags: object) -> None:
    """Run the sidecar: receive pushes and run handlers. SIGHUP reloads code and settings."""
    try:
        with suppress(Stopped):  # a signal during the start is an ordinary stop too
            _serve(app, flags, reload)
    except SetupError as error:
        if is_outage(error):
            raise ReceiverError(str(error)) from None
        raise


def _serve(app: str | None, flags: dict[str, object], reload: bool) -> None:
    signals = process.current()
    signals.on_hangup(lambda: None)  # nothing is loaded yet
    inherited = inherited_sockets()
    allow_many_files()
    logs.configure()
    # The imports, and later each batch, keep thousands of young objects alive. With the default
    # threshold the collector would walk them again and again in vain.
    gc.set_threshold(20_000)
    spawner = Spawner(app, flags)
    worker = spawner.spawn(read_settings=True) if _may_want_workers(flags) else None

    from receiver.server.serve import Sidecar, WorkersNotWanted  # while the worker starts

    sidecar = Sidecar(signals, inherited, functools.partial(_announce, flags | {"app": app}))
    if worker:
        with suppress(WorkersNotWanted):
            return signals.run(sidecar.serve_with_workers(spawner, worker, watch=reload))
    if reload:
        raise SetupError("--reload needs a worker process. Leave out workers = 0")
    target = Target(app, flags)
    target.require_handlers()
    signals.run(sidecar.serve_in_process(target.app, target.settings))


def _may_want_workers(flags: dict[str, object]) -> bool:
    """Only a worker can tell for sure, since the app may name its own settings file."""
    try:
        return load_settings(flags=flags).workers > 0
    except SetupError:
        return True


def _announce(
    flags: dict[str, object], context: "AdminContext", configured: Settings, names: Iterable[str]
) -> None:
    settings = context.settings
    webhook_url = http_url(settings.host, settings.port, tls=settings.tls_cert is not None)
    admin_url = http_url(settings.admin_host, settings.admin_port)
    handlers = ", ".join(output.printable(name) for name in names)
    lines = [
        f"Webhook    {webhook_url}/push",
        *(
            f"           {webhook_url}/push/{name}"
            for name in settings.sources
            if name != "default"
        ),
        f"Dashboard  {admin_url}",
        f"Ledger     {output.ledger_name(settings.ledger)}",
        f"Handlers   {handlers or 'none: updates are only recorded'}",
    ]
    if settings.no_auth:
        lines.append("Warning    --no-auth: whoever reaches the webhook can run your handlers")
    if (header := _token_header(settings)) is not None:
        context.sample_push = f"curl {webhook_url}/push {header}\\\n    -d '{_FIRST_PUSH}'"
        lines += ["", "Send a first push:", f"  {context.sample_push}"]
    command = context.push_config_command = _push_config_command(flags, configured, settings.port)
    lines += ["", "Print what to give an agent:", f"  {output.printable(command)}", ""]
    # From a thread, since standard output may be a full pipe, and the webhook is open already.
    threading.Thread(target=_print, args=["\n".join(lines) + "\n"], daemon=True).start()


def _print(text: str) -> None:
    """Past `sys.stdout`, whose lock a blocked thread would keep from the process's exit."""
    with suppress(OSError):
        os.write(1, text.encode(sys.stdout.encoding, "backslashreplace"))


def _push_config_command(flags: dict[str, object], settings: Settings, port: int) -> str:
    """With what this process was told and another one would not find in the settings file."""
    words = []
    for name in ("app", "config", "ledger", "public_url", "host", "port", "tls_cert"):
        variable = f"RECEIVER_{name.upper()}"
        value = flags.get(name) or os.getenv(variable)
        if name == "port" and (value or settings.port != port):
            value = port
        elif name == "ledger" and value and output.ledger_name(str(value)) != value:
            value = flags.get(name) and "YOUR_LEDGER_URL"  # it may hold a password
        if value:
            words.append(f"{variable}={shlex.quote(str(value))}")
    words += [process.program(), "push-config"]
    if settings.source(DEFAULT_SOURCE).expected_only:
        words.append("--one-task")
    return " ".join(words)


def _token_header(settings: Settings) -> str | None:
    """Curl's option for the token, which names it without showing it. None if it needs more."""
    source = settings.source(DEFAULT_SOURCE)
    if settings.no_auth:
        return ""
    if source.jwt or source.signing_secrets or not source_tokens(settings, DEFAULT_SOURCE):
        return None
    if not source.tokens:
        token = f"$(cat {shlex.quote(str(token_path(settings)))})"
    elif (given := os.getenv("RECEIVER_TOKEN", "").strip()).startswith("env:"):
        token = f"${given.removeprefix('env:')}"
    else:
        token = "$RECEIVER_TOKEN" if given else "YOUR_TOKEN"
    return f'-H "Authorization: Bearer {token}" '
