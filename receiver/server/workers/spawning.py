"""Starting a worker's process. The first starts before the sidecar's slow imports."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from subprocess import Popen
from typing import BinaryIO, NamedTuple, TypeVar

from receiver.errors import ReceiverError

End = TypeVar("End", socket.socket, BinaryIO)

# The worker must find this package where the sidecar found it, installed or not.
_ENTRY = (
    "import json, sys; given = json.loads(sys.argv[1]); sys.path[:] = given.pop('path'); "
    "from receiver.server.workers.worker import main; main(**given)"
)


def allow_many_files() -> None:
    """The usual soft limit of 1,024 files would let a few idle sockets shut senders out.

    Workers inherit the limit.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class WorkerProcess(NamedTuple):
    """A worker's process, with the sidecar's ends of its two sockets and two pipes."""

    popen: "Popen[bytes]"
    # One socket for each direction. A failed write to a dead worker closes the socket, and that
    # must not discard the worker's last reports.
    commands: socket.socket
    reports: socket.socket
    receipts: BinaryIO
    lifeline: BinaryIO

    def kill(self) -> None:
        """Kill the worker and the processes that its handlers have started."""
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            os.killpg(self.popen.pid, signal.SIGKILL)

    def close(self) -> None:
        for end in (self.commands, self.reports, self.receipts, self.lifeline):
            end.close()


class Spawner:
    """Starts each worker in the folder and environment that the sidecar was started in."""

    def __init__(self, app_name: str | None, flags: dict[str, object]) -> None:
        self.folder = os.getcwd()
        self._environ = dict(os.environ)
        self._arguments = {"path": sys.path[:], "argv": sys.argv, "app": app_name, "flags": flags}

    def spawn(self, *, read_settings: bool) -> WorkerProcess:
        """With `read_settings`, the worker loads the settings anew and reports them."""
        try:
            return self._spawn(read_settings)
        except OSError as error:
            raise ReceiverError(f"cannot start a worker process: {error}") from None

    def _spawn(self, read_settings: bool) -> WorkerProcess:
        with ExitStack() as ours, ExitStack() as theirs:
            commands, their_commands = _hold(socket.socketpair(), ours, theirs)
            reports, their_reports = _hold(socket.socketpair(), ours, theirs)
            receipts, their_receipts = _hold(_pipe(), ours, theirs)
            their_lifeline, lifeline = _hold(_pipe(), theirs, ours)
            os.set_blocking(receipts.fileno(), False)
            their_ends = (their_commands, their_reports, their_receipts, their_lifeline)
            descriptors = [end.fileno() for end in their_ends]
            given = self._arguments | {"read_settings": read_settings, "descriptors": descriptors}
            options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            popen = Popen(
                [sys.executable, *options, "-P", "-c", _ENTRY, json.dumps(given)],
                cwd=self.folder,
                env=self._environ,
                pass_fds=descriptors,
                # So Ctrl-C reaches only the sidecar, and the worker leads a process group.
                start_new_session=True,
            )
            ours.pop_all()
        return WorkerProcess(popen, commands, reports, receipts, lifeline)


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    read_end, write_end = os.pipe()
    return open(read_end, "rb", buffering=0), open(write_end, "wb", buffering=0)


def _hold(pair: tuple[End, End], first: ExitStack, second: ExitStack) -> tuple[End, End]:
    first.enter_context(pair[0])
    second.enter_context(pair[1])
    return pair
