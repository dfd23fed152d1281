"""Sidecars and commands that start quickly, for tests that start many.

Each is `receiver` in a process of its own, forked from one that has done the imports.
A sidecar forks its first worker too. Later workers are new interpreters, as all are in real use.
"""

import atexit
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import ROOT, Sidecar, environment, eventually

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        __name__,
        "anyio._backends._asyncio",
        "encodings.idna",
        "httpcore",
        "litestar._kwargs",
        "litestar.middleware._internal.exceptions",
        "litestar.plugins.pydantic",  # which Litestar imports wherever pydantic is installed
        "receiver.cli",
        "receiver.client.client",
        "receiver.db.postgres",
        "receiver.db.sqlite",
        "receiver.server.serve",
        "receiver.server.workers.worker",
    ]
)


class Forked(Sidecar):
    def start(self, *, wait=True):
        self._output.touch()
        streams = [os.devnull, self._output, self._output]
        self.process = _Child(self.folder, environment(self.env), streams, ["serve", *self.args])
        if wait:
            self.wait_until_up()
        return self

    def cli(self, *args, **options):
        return forked_cli(*args, cwd=self.folder, env=self.env, **options)

    def wait_until_up(self):
        eventually(self._answers, timeout=60)


class _Child:
    """The part of `subprocess.Popen` that a Sidecar uses."""

    def __init__(self, *arguments):
        self._process = _context.Process(target=_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("receiver", timeout)
        return self.returncode


def forked_cli(*args, cwd, env=None, input=None, timeout=120):
    """Like `tests.support.cli`, without the time that a new interpreter takes to start."""
    with TemporaryDirectory() as folder:
        stdin, stdout, stderr = streams = [Path(folder, name) for name in ("in", "out", "err")]
        stdin.write_bytes(input.encode() if isinstance(input, str) else input or b"")
        child = _Child(cwd, environment(env), streams, args)
        try:
            child.wait(timeout)
        finally:
            child.send_signal(signal.SIGKILL)
        texts = [path.read_bytes().decode() for path in (stdout, stderr)]
    return subprocess.CompletedProcess(args, child.returncode, *texts)


class _ForkedWorker:
    """Stands in for `Popen` once, while the sidecar has no running event loop yet."""

    def __init__(self, command, *, pass_fds, **_):
        from receiver.server.workers import spawning

        spawning.Popen = subprocess.Popen
        started, tell = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(_be_worker(json.loads(command[-1]), keep={0, 1, 2, *pass_fds}))
        os.close(tell)
        os.read(started, 1)  # until it leads its own process group
        os.close(started)

    def wait(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _be_worker(given, keep):
    from receiver.server.workers import worker

    os.setsid()
    inherited = set(map(int, os.listdir("/dev/fd"))) - keep
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in inherited - {nothing}:  # not closed, since objects still hold these numbers
        os.dup2(nothing, descriptor, inheritable=False)
    del given["path"]
    try:
        worker.main(**given)
    except SystemExit as end:
        threading._shutdown()
        atexit._run_exitfuncs()
        return end.code
    except BaseException:
        traceback.print_exc()
        return 1


def _main(folder, env, streams, args):
    from receiver.cli import main
    from receiver.server.workers import spawning, supervisor

    gc.freeze()  # or a collection would copy the pages that this process shares with its parent
    supervisor._SPARE_IDLE = 0.5  # which a test would otherwise have to wait for
    if env["PYTHONPATH"] == str(ROOT):  # another one is meant for a new interpreter
        spawning.Popen = _ForkedWorker
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for number, (path, mode) in enumerate(zip(streams, ("rb", "ab", "ab"), strict=True)):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = ["receiver", *map(str, args)]
    main()
