"""`receiver serve`."""

import functools
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click

from receiver.cli import output, process
from receiver.cli.target import Target, target_options
from receiver.server.signals import Stopped
from receiver.settings import DEFAULT_SOURCE, Settings, source_tokens, token_path
from receiver.wiring import Components

_FIRST_PUSH = '{"statusUpdate": {"taskId": "t1", "status": {"state": "TASK_STATE_COMPLETED"}}}'


@click.command()
@click.option("--host", help="The webhook's address.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="The webhook's port.  [default: 8080]")
@click.option("--admin-host", help="The dashboard's address.  [default: 127.0.0.1]")
@click.option("--admin-port", type=int, help="The dashboard's port.  [default: 8081]")
@click.option("--tls-cert", metavar="PATH", help="Serve HTTPS with this certificate.")
@click.option("--tls-key", metavar="PATH", help="The certificate's private key.")
@click.option("--no-auth", is_flag=True, default=None, help="Accept pushes from anyone.")
@click.option("--reload", is_flag=True, help="Restart when a .py or .toml file here changes.")
@target_options
def serve(app: str | None, reload: bool, **flags: object) -> None:
    """Run the sidecar: receive pushes and run handlers."""
    if reload:
        _restart_on_change([argument for argument in sys.argv[1:] if argument != "--reload"])
        return
    target = Target(app, flags)
    target.require_handlers()

    from receiver.server import serve as server

    announce = functools.partial(_announce, flags | {"app": app}, target.settings)
    signals = process.current()
    with suppress(Stopped):  # a signal during the start is an ordinary stop too
        signals.run(server.serve(target.app, target.settings, signals, announce))


def _announce(
    flags: dict[str, object],
    settings: Settings,
    components: Components,
    webhook_url: str,
    admin_url: str,
) -> None:
    handlers = ", ".join(output.printable(name) for name in components.handlers)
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
        lines += ["", "Send a first push:", f"  curl {webhook_url}/push {header}\\"]
        lines.append(f"    -d '{_FIRST_PUSH}'")
    command = _push_config_command(flags, settings, components.settings.port)
    lines += ["", "Print what to give an agent:", f"  {output.printable(command)}", ""]
    print("\n".join(lines), flush=True)


def _push_config_command(flags: dict[str, object], settings: Settings, port: int) -> str:
    """With what this process was told and another one would not find in the settings file."""
    words = []
    for name in ("app", "config", "ledger", "public_url", "host", "port", "tls_cert"):
        variable = f"RECEIVER_{name.upper()}"
        value = flags.get(name) or os.getenv(variable)
        if name == "port" and (value or settings.port == 0):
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


def _restart_on_change(arguments: list[str]) -> None:
    """Keep a child serving. One that cannot start says why, and the next change may mend it."""
    import watchfiles

    def start() -> subprocess.Popen[bytes]:
        # A cached module passes for current if it was saved in the same second at the same size.
        return subprocess.Popen([sys.executable, "-B", "-m", "receiver", *arguments])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watched = watchfiles.PythonFilter(extra_extensions=[".toml"])
    child = start()
    try:
        for changes in watchfiles.watch(
            Path.cwd(), watch_filter=watched, raise_interrupt=False, ignore_permission_denied=True
        ):
            names = sorted({os.path.relpath(path) for _, path in changes})
            output.note(f"Restarting: {output.printable(', '.join(names), 200)} changed")
            child.terminate()
            child.wait()
            child = start()
    finally:
        child.terminate()
        child.wait()
