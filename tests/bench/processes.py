"""Starting, watching and stopping the processes that are measured."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.bench import tally
from tests.bench.client import PATIENCE, TOKEN

ROOT = Path(__file__).parents[2]


class Unsound(Exception):
    """The work was not all done, so its time means nothing."""


def require(what, found, expected):
    if found != expected:
        raise Unsound(f"{what}: expected {expected}, found {found}.")


class Process:
    """A Python child in `folder`, with a tally, its output in files, and its memory sampled."""

    def __init__(self, folder, *arguments, **variables):
        stem = folder / uuid.uuid4().hex[:8]
        self.output, self.log = stem.with_suffix(".out"), stem.with_suffix(".log")
        self.tally = tally.Tally(stem)
        self.peak_megabytes = 0.0
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RECEIVER_")}
        environment |= {"PYTHONPATH": str(ROOT), tally.VARIABLE: str(stem), **variables}
        self.started_at = time.monotonic()
        with self.output.open("wb") as output, self.log.open("wb") as log:
            self._child = psutil.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
            )
        threading.Thread(target=self._sample, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._child.poll() is None:
            self._child.terminate()
            try:
                self._child.wait(30)
            except psutil.TimeoutExpired:
                self._child.kill()
                self._child.wait()

    def _sample(self):
        with suppress(psutil.Error):
            while self._child.returncode is None:
                resident = self._child.memory_info().rss / 1e6
                self.peak_megabytes = max(self.peak_megabytes, resident)
                time.sleep(0.05)

    def cpu_seconds(self):
        family = [self._child, *self._child.children()]
        return sum(times.user + times.system for times in (each.cpu_times() for each in family))

    def require_alive(self):
        if self._child.poll() is not None:
            raise self.failure(f"ended with code {self._child.returncode}")

    def failure(self, what):
        log = self.log.read_text(errors="replace")[-3000:]
        return Unsound(f"`{' '.join(self._child.args[1:])}` {what}. Its log ends:\n{log}")

    def finish(self):
        """Wait for a successful end, and note how long the process lived."""
        deadline = time.monotonic() + 3 * PATIENCE
        while self._child.poll() is None:
            if time.monotonic() > deadline:
                raise self.failure("did not end")
            time.sleep(0.002)
        self.seconds = time.monotonic() - self.started_at
        if self._child.returncode:
            raise self.failure(f"ended with code {self._child.returncode}")


@contextmanager
def server(folder, port, *arguments, **variables):
    """A process that is ready on `port`. It gains `port` and `startup_seconds`."""
    with Process(folder, *arguments, **variables) as process:
        while not _is_ready(port):
            process.require_alive()
            if time.monotonic() - process.started_at > 60:
                raise process.failure("was not ready in a minute")
            time.sleep(0.005)
        process.port, process.startup_seconds = port, time.monotonic() - process.started_at
        yield process


@contextmanager
def sidecar(folder, app="counting", ledger="receiver.db", **variables):
    """`receiver serve` as shipped. The process gains `admin_port`."""
    port, admin_port = free_ports(2)
    arguments = ("-m", "receiver", "serve", "--app", f"tests.bench.handlers:{app}")
    arguments += ("--ledger", ledger, "--port", port, "--admin-port", admin_port)
    with server(folder, port, *arguments, RECEIVER_TOKEN=TOKEN, **variables) as process:
        process.admin_port = admin_port
        yield process


def peer(folder, module):
    """A peer on uvicorn at its quickest: uvloop, httptools and no access log."""
    (port,) = free_ports(1)
    arguments = ("-m", "uvicorn", f"tests.bench.peers.{module}:app", "--port", port)
    arguments += ("--loop", "uvloop", "--http", "httptools", "--no-access-log")
    # A peer that blocks the loop must not lose its connections to the keep-alive timer.
    return server(folder, port, *arguments, "--timeout-keep-alive", PATIENCE)


def mirror(folder):
    (port,) = free_ports(1)
    return server(folder, port, "-m", "tests.bench.mirror", port)


def command(folder, *arguments, ledger="receiver.db"):
    """Run `receiver ARGUMENTS --json`. The ended process gains `result`, what it printed."""
    with Process(folder, "-m", "receiver", *arguments, "--ledger", ledger, "--json") as process:
        process.finish()
    process.result = json.loads(process.output.read_bytes())
    return process


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def _is_ready(port):
    try:
        return get(port, "/readyz")[0] != 503  # A peer's 404 shows that it is serving.
    except ConnectionError:
        return False
