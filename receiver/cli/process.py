"""The `receiver` group of commands, and its process: the event loop, and how it exits."""

import asyncio
import functools
import io
import os
import shlex
import shutil
import sys
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, ParamSpec

import click
import uvloop

from receiver import logs
from receiver.cli import output
from receiver.errors import InvalidPayload, ReceiverError, SetupError
from receiver.server.signals import Signals, Stopped, exit_within
from receiver.util import tracing

P = ParamSpec("P")

_LINGER = 3.0  # seconds that cleaning up may take before the process ends regardless


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="a2a-receiver", message="%(package)s %(version)s")
def receiver() -> None:
    """Receive A2A push notifications, and hand each distinct update to its handlers once.

    \b
    To begin:  receiver init && receiver replay samples && receiver serve
    Exit 0: done. 1: something was refused or failed. 2: a wrong call or setting.
    """
    tracing.configure()


def current() -> Signals:
    """What runs the command's coroutine, and stops it on a signal."""
    signals: Signals = click.get_current_context().obj
    return signals


def asynchronous(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        current().run(command(*args, **kwargs))

    return run


def program() -> str:
    """What starts this program in a shell, where `receiver` may not be on the PATH."""
    script = sys.argv[0]
    if os.path.basename(script) == "__main__.py":
        return shlex.join([sys.executable, "-m", "receiver"])
    on_path = shutil.which("receiver")
    same = on_path and os.path.realpath(on_path) == os.path.realpath(script)
    return "receiver" if same else shlex.quote(script)


def fail_if(failed: object) -> None:
    if failed:
        raise click.exceptions.Exit(1)


def run_to_exit(group: click.Group) -> NoReturn:
    """Run the command that the arguments name, and end the process with its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    signals = Signals(runner.get_loop())
    code = _exit_code(group, signals)
    if signals.stop_requested:  # so do not wait for a reader of standard output
        exit_within(_LINGER, code)
    try:
        sys.stdout.flush()
    except OSError:
        code = code or 1
        # Otherwise the interpreter flushes once more at exit, and prints that error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # Everything is committed. A handler's thread or task that will not end must not hold us.
    exit_within(_LINGER, code)
    logs.flush()
    runner.close()
    sys.exit(code)


def _exit_code(group: click.Group, signals: Signals) -> int:
    try:
        group.main(prog_name="receiver", obj=signals)
    except Stopped as stopped:
        return stopped.exit_code
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except (SetupError, InvalidPayload) as error:
        _complain(str(error))
        return 2
    except (ReceiverError, OSError) as error:
        _complain(str(error))
    except Exception:
        traceback.print_exc()
    return 1


def _complain(message: str) -> None:
    with suppress(OSError):
        output.note("Error: " + "\n".join(map(output.printable, message.split("\n"))))
