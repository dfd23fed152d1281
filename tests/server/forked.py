"""Sidecars that start quickly, for tests that start many.

Each is `receiver serve` in a process of its own, forked from one that has done the imports.
"""

import multiprocessing
import os
import subprocess
import sys

from tests.support import Sidecar, environment, eventually

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        __name__,
        "encodings.idna",
        "litestar._kwargs",
        "litestar.middleware._internal.exceptions",
        "litestar.plugins.pydantic",  # which Litestar imports wherever pydantic is installed
        "receiver.cli",
        "receiver.db.postgres",
        "receiver.db.sqlite",
        "receiver.server.serve",
    ]
)


class Forked(Sidecar):
    def start(self, *, wait=True):
        self._output.touch()
        self.process = _Child(self.folder, environment(self.env), self._output, self.args)
        if wait:
            self.wait_until_up()
        return self

    def wait_until_up(self):
        eventually(self._answers, timeout=60)


class _Child:
    """The part of `subprocess.Popen` that a Sidecar uses."""

    def __init__(self, *arguments):
        self._process = _context.Process(target=_serve, args=arguments)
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
            raise subprocess.TimeoutExpired("receiver serve", timeout)
        return self.returncode


def _serve(folder, env, output, args):
    from receiver.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with open(output, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["receiver", "serve", *map(str, args)]
    main()
