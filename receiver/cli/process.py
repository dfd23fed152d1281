"""The life of the process: its event loop, its signals, its exit code, and that it does exit."""

import asyncio
import functools
import io
import os
import shlex
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, ParamSpec

import click
import uvloop

from receiver.cli import output
from receiver.errors import InvalidPayload, ReceiverError, SetupError

P = ParamSpec("P")

_LINGER = 3.0  # seconds that cleaning up may take before the process ends regardless


class Process:
    """What a command may set about the process it runs in."""

    def __init__(self) -> None:
        self.runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self.grace = 0.0  # seconds that handlers are given after a signal
        self._signal = 0

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`. SIGINT or SIGTERM cancels it, and a second one ends the process at once."""
        loop = self.runner.get_loop()
        task = loop.create_task(work)

        def stop(number: int, _: object) -> None:
            if self._signal:
                os._exit(128 + number)
            self._signal = number
            # The loop may be stuck, writing to a full pipe or in a handler that never yields.
            _exit_within(self.grace + _LINGER, 128 + number)
            loop.call_soon_threadsafe(task.cancel)

        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        try:
            while not task.done():
                # sys.exit() in any task leaves the loop too. Whoever awaits that task will hear.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(task)
            task.result()
        except asyncio.CancelledError:
            if not self._signal:
                raise
            raise click.exceptions.Exit(128 + self._signal) from None


def current() -> Process:
    process: Process = click.get_current_context().obj
    return process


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
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    process = Process()
    code = _exit_code(group, process)
    try:
        sys.stdout.flush()
    except OSError:
        code = code or 1
        # Or the interpreter would try once more, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # Everything is committed. A handler's thread or task that will not end must not hold us.
    _exit_within(_LINGER, code)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(code))
    process.runner.close()
    sys.exit(code)


def _exit_code(group: click.Group, process: Process) -> int:
    try:
        group.main(prog_name="receiver", obj=process)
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


def _exit_within(seconds: float, code: int) -> None:
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()
