"""Importing the user's app."""

import importlib
import os
import socket
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib import machinery
from pathlib import Path
from typing import Any

from receiver.app import Receiver
from receiver.errors import LedgerUnavailable, ReceiverError, SetupError
from receiver.settings import Settings

FORWARDS_APP = "forwards"  # the name of an app that has no module
_DEFAULT_MODULE = "handlers"
_OUTAGES = (LedgerUnavailable, ConnectionError, TimeoutError, socket.gaierror)
_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    FileNotFoundError,
    ImportError,
    LookupError,
    NameError,
    PermissionError,
    RuntimeError,
    SetupError,
    SyntaxError,
    SystemExit,
    TypeError,
    ValueError,
)


def import_app(name: str | None) -> Receiver | None:
    """The app that `MODULE:NAME` names. None if no name is given and there is no default module."""
    module_name, _, attribute = (name or _DEFAULT_MODULE).partition(":")
    attribute = attribute or "app"
    sys.path.insert(0, os.getcwd())
    if module_name.endswith(".py"):
        sys.path.insert(0, str(Path(module_name).parent.resolve()))
        module_name = Path(module_name).stem
    if not name:
        spec = machinery.PathFinder.find_spec(module_name, [os.getcwd()])
        if spec is None or spec.origin is None:  # a folder without __init__.py has no origin
            return None
    try:
        # What a module prints while it is imported is no part of a command's result.
        with redirect_stdout(sys.stderr):
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot import {module_name}: {_explain(error)}") from error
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


def is_outage(error: ReceiverError) -> bool:
    """Whether a start has failed for a reason that may pass, so that a restart is worth a try.

    The user's module or `lifespan` may need a service that is down, and each client library has
    its own errors for that. So only the usual signs of a mistake count as one.
    """
    if not isinstance(error, SetupError):
        return True
    cause = error.__cause__
    if cause is None:
        return False
    return not isinstance(cause, _MISTAKES) or isinstance(cause.__context__, _OUTAGES)


def distrust_fresh_bytecode() -> None:
    """Make later imports see every edit, so that a reload never runs old code.

    Python takes cached bytecode for current if the source has the same size and was saved in the
    same second. So no bytecode is cached for a source until that second is over.
    """
    hook = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


class _SourceLoader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> Mapping[str, Any]:
        stats = super().path_stats(path)
        if abs(time.time() - stats["mtime"]) < 2:
            raise OSError("saved just now")  # importlib then neither reads nor writes the cache
        return stats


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
