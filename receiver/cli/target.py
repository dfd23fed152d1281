"""What a command works on: the app that --app names, its settings and its ledger."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import click

from receiver import logs
from receiver.app import Receiver
from receiver.cli import output, process
from receiver.db.opening import open_database
from receiver.server.loading import FORWARDS_APP, import_app, require_forwards
from receiver.settings import Settings
from receiver.wiring import Components


class Target:
    """The user's app with its settings. Without a module, an app that has no handlers."""

    def __init__(self, app_name: str | None, flags: dict[str, object], as_json: bool = False):
        self.as_json = as_json
        found = import_app(app_name)
        self.has_module = found is not None
        self.app = found or Receiver(name=FORWARDS_APP)
        self.settings: Settings = self.app._settings(**flags)
        logs.configure(self.settings.log_level)

    def report(self, result: object, *lines: str) -> None:
        """Print the command's result: as JSON with --json, and else as these lines."""
        print(output.to_json(result) if self.as_json else "\n".join(lines))

    def log_only_problems(self) -> None:
        """For a command whose own output says what its info lines would."""
        if self.settings.log_level == "info":
            logs.configure("warning")

    def require_handlers(self) -> None:
        if not self.has_module:
            require_forwards(self.settings)

    @asynccontextmanager
    async def open(
        self, *, create: bool = False, upgrade: bool = True, dispatch: bool = False
    ) -> AsyncIterator[Components]:
        """A ledger of an older format is an error, unless `create` and `upgrade` both hold."""
        if not (create and upgrade):
            await (await open_database(self.settings.ledger, create=create, upgrade=False)).close()
        if dispatch:
            process.current().grace = self.settings.shutdown_grace
        async with self.app._open(self.settings, dispatch=dispatch, create=create) as components:
            yield components


TARGET_OPTIONS = [
    click.Option(
        ["--app"],
        metavar="MODULE:NAME",
        envvar="RECEIVER_APP",
        help="The Receiver, imported from the current folder.  [default: handlers:app]",
    ),
    click.Option(["--ledger"], metavar="PATH|URL", help="A SQLite file or a postgresql:// URL."),
    click.Option(["--config"], metavar="PATH", help="The settings file.  [default: receiver.toml]"),
]
JSON_OPTION = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")


def command(*, json: bool = True) -> Callable[[Callable[..., Any]], click.Command]:
    """Make an async function a command with the common options. It is given their `Target`."""

    def add(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def call(app: str | None, as_json: bool = False, **options: object) -> None:
            flags = {name: options.pop(name) for name in ("ledger", "config")}
            process.asynchronous(function)(Target(app, flags, as_json), **options)

        added = process.receiver.command()(call)
        added.params += [JSON_OPTION, *TARGET_OPTIONS] if json else TARGET_OPTIONS
        return added

    return add
