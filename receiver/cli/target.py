"""What a command works on: the app that --app names, its settings and its ledger."""

import functools
import importlib
import os
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import click

from receiver import logs
from receiver.app import Receiver
from receiver.cli import process
from receiver.errors import ReceiverError, SetupError
from receiver.settings import Settings
from receiver.wiring import Components

_DEFAULT_MODULE = "handlers"


class Target:
    def __init__(self, app_name: str | None, flags: dict[str, object]) -> None:
        # What a module prints while it is imported is no part of a command's result.
        with redirect_stdout(sys.stderr):
            found = _import_app(app_name)
        self.has_module = found is not None
        self.app = found or Receiver()
        self.settings: Settings = self.app.settings(**flags)
        logs.configure(self.settings.log_level)

    def require_handlers(self) -> None:
        if self.has_module:
            return
        if any(Path(_DEFAULT_MODULE).glob("*.py")):
            raise SetupError(
                "handlers/ has no __init__.py. Add one that has `app = Receiver()`, or name your "
                "module with --app handlers/FILE.py:app"
            )
        if not self.settings.forward:
            raise SetupError(
                f"there is no handlers.py or handlers/ in {Path.cwd()}. Run `receiver init` for a "
                "starter, name your module with --app MODULE:NAME, or add a [forward.NAME] table "
                "to receiver.toml"
            )

    @asynccontextmanager
    async def open(
        self, *, create: bool = False, dispatch: bool = False
    ) -> AsyncIterator[Components]:
        if dispatch:
            process.current().grace = self.settings.shutdown_grace
        async with self.app.open(self.settings, dispatch=dispatch, create=create) as components:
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
always_json = click.option(
    "--json", is_flag=True, expose_value=False, help="It prints JSON anyway."
)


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


def _import_app(name: str | None) -> Receiver | None:
    """None if no name is given and the current folder has no default module."""
    module_name, _, attribute = (name or _DEFAULT_MODULE).partition(":")
    attribute = attribute or "app"
    sys.path.insert(0, os.getcwd())
    if module_name.endswith(".py"):
        sys.path.insert(0, str(Path(module_name).parent.resolve()))
        module_name = Path(module_name).stem
    if not name:
        spec = PathFinder.find_spec(module_name, [os.getcwd()])
        if spec is None or spec.origin is None:  # a folder without __init__.py has no origin
            return None
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot import {module_name}: {_explain(error)}") from None
    app = getattr(module, attribute, None)
    if not isinstance(app, Receiver):
        what = "does not exist" if app is None else f"is a {type(app).__name__}, not a Receiver"
        raise SetupError(
            f"{module_name}:{attribute} {what}. Write `{attribute} = Receiver()` in that module, "
            "or name another with --app MODULE:NAME"
        )
    return app


def _explain(error: BaseException) -> str:
    """The error, and the innermost line of the user's own code that led to it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{type(error).__name__}: {error.msg} ({_short(error.filename)}:{error.lineno})"
    text = str(error) if isinstance(error, ReceiverError) else f"{type(error).__name__}: {error}"
    libraries = (sys.prefix + "/lib", sys.base_prefix + "/lib", str(Path(__file__).parents[1]), "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries):
            return f"{text} ({_short(frame.filename)}:{frame.lineno})"
    return text


def _short(filename: str) -> str:
    return filename.removeprefix(os.getcwd() + os.sep)
