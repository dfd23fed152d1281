"""Importing the user's app."""

import importlib
import os
import sys
import traceback
from contextlib import redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path

from receiver.app import Receiver
from receiver.errors import ReceiverError, SetupError
from receiver.settings import Settings

_DEFAULT_MODULE = "handlers"


def import_app(name: str | None) -> Receiver | None:
    """The app that `MODULE:NAME` names. None if no name is given and there is no default module."""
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
        # What a module prints while it is imported is no part of a command's result.
        with redirect_stdout(sys.stderr):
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


def require_forwards(settings: Settings) -> None:
    """Without a module of handlers, raise SetupError unless forwards take their place."""
    if any(Path(_DEFAULT_MODULE).glob("*.py")):
        raise SetupError(
            "handlers/ has no __init__.py. Add one that has `app = Receiver()`, or name your "
            "module with --app handlers/FILE.py:app"
        )
    if not settings.forward:
        raise SetupError(
            f"there is no handlers.py or handlers/ in {Path.cwd()}. Run `receiver init` for a "
            "starter, name your module with --app MODULE:NAME, or add a [forward.NAME] table "
            "to receiver.toml"
        )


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
