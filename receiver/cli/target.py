"""What a command works on: the app that --app names, its settings and its ledger."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import click

from receiver import logs
from receiver.app import Receiver
from receiver.cli import process
from receiver.db.opening import open_database
from receiver.server.loading import FORWARDS_APP, import_app, require_forwards
from receiver.settings import Settings
from receiver.wiring import Components


class Target:
    """The user's app with its settings. Without a module, an app that has no handlers."""

    def __init__(self, app_name: str | None, flags: dict[str, object]) -> None:
        found = import_app(app_name)
        self.has_module = found is not None
        self.app = found or Receiver(name=FORWARDS_APP)
        self.settings: Settings = self.app._settings(**flags)
        logs.configure(self.settings.log_level)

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


_OPTIONS = [
    click.option(
        "--app",
        metavar="MODULE:NAME",
        envvar="RECEIVER_APP",
        help="The Receiver, imported from the current folder.  [default: handlers:app]",
    ),
    click.option("--ledger", metavar="PATH|URL", help="A SQLite file or a postgresql:// URL."),
    click.option("--config", metavar="PATH", help="The settings file.  [default: receiver.toml]"),
]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def with_target(command: Callable[..., Any]) -> Callable[..., None]:
    """Give an async command --app, --ledger and --config, and call it with their Target."""
    run = process.asynchronous(command)

    @functools.wraps(command)
    def call(app: str | None, ledger: str | None, config: str | None, **options: object) -> None:
        run(Target(app, {"ledger": ledger, "config": config}), **options)

    return target_options(call)
