"""Starting, watching and stopping the processes that are measured."""

import http.client
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.bench import tally
from tests.bench.client import TIMEOUT, TOKEN
from tests.ports import free_port
from tests.released import source

ROOT = Path(__file__).parents[2]


class WorkNotDone(Exception):
    """Some work was lost or repeated, so the measurement is invalid."""


def require(what, found, expected):
    if found != expected:
        raise WorkNotDone(f"{what}: expected {expected}, found {found}.")


class Process:
    """A Python child in `folder`, with a tally and its output in files.

    Memory and CPU time include its own children, such as the sidecar's worker.
    """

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
        while self._child.returncode is None:
            with suppress(psutil.Error):
                family = self.family()  # only once a second, since it reads all of /proc
                for _ in range(20):
                    self.peak_megabytes = max(self.peak_megabytes, self.megabytes(family))
                    time.sleep(0.05)
            time.sleep(0.01)

    def family(self):
        return [self._child, *self._child.children(recursive=True)]

    def megabytes(self, family=None):
        """The sum of resident memory. A page that two processes share counts twice."""
        return sum(each.memory_info().rss for each in family or self.family()) / 1e6

    def private_megabytes(self):
        return sum(each.memory_full_info().uss for each in self.family()) / 1e6

    def cpu_seconds(self):
        return sum(
            times.user + times.system + times.children_user + times.children_system
            for times in (each.cpu_times() for each in self.family())
        )

    def is_running(self):
        return self._child.poll() is None

    def require_alive(self):
        if not self.is_running():
            raise self.failure(f"ended with code {self._child.returncode}")

    def failure(self, what):
        log = self.log.read_text(errors="replace")[-3000:]
        return WorkNotDone(f"`{' '.join(self._child.args[1:])}` {what}. Its log ends:\n{log}")

    def finish(self):
        """Wait for a successful end, and note how long the process lived."""
        deadline = time.monotonic() + 3 * TIMEOUT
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
    """`receiver serve` with its defaults. The process gains `admin_port`."""
    port, admin_port = free_port(), free_port()
    arguments = ("-m", "receiver", "serve", "--app", f"tests.bench.handlers:{app}")
    arguments += ("--ledger", ledger, "--port", port, "--admin-port", admin_port)
    with server(folder, port, *arguments, RECEIVER_TOKEN=TOKEN, **variables) as process:
        process.admin_port = admin_port
        yield process


def peer(folder, module):
    """A peer on uvicorn at its quickest: uvloop, httptools and no access log."""
    port = free_port()
    arguments = ("-m", "uvicorn", f"tests.bench.peers.{module}:app", "--port", port)
    arguments += ("--loop", "uvloop", "--http", "httptools", "--no-access-log")
    # A peer that blocks the loop must not lose its connections to the keep-alive timer.
    return server(folder, port, *arguments, "--timeout-keep-alive", TIMEOUT)


def instant_server(folder):
    port = free_port()
    return server(folder, port, "-m", "tests.bench.instant_server", port)


@contextmanager
def agent(folder, *capabilities):
    """The benchmark's agent. The settings in `folder` name it as the default source's."""
    port = free_port()
    with server(folder, port, "-m", "tests.bench.agent", port, *capabilities) as process:
        process.url = f"http://127.0.0.1:{port}/"
        name_agent(folder, process)
        yield process


def name_agent(folder, process):
    """Make a server the agent of the default source in `folder`."""
    url = f"http://127.0.0.1:{process.port}/"
    (folder / "receiver.toml").write_text(f'[sources.default]\nagent = "{url}"\n')


def counts(agent):
    """The calls that the benchmark's agent has had, its open streams, and its tasks."""
    return json.loads(request(agent.port, "/counts")[1])


def caller(folder, *arguments):
    """One of the programs in caller.py, on the ledger in `folder`."""
    return Process(folder, "-m", "tests.bench.caller", *arguments, RECEIVER_TOKEN=TOKEN)


def released_code(folder, commit=source.COMMIT):
    """Export a released commit, and return the variables that make a process run it."""
    source.export(folder, "receiver", commit=commit)
    variables = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    with Process(
        folder.parent, "-c", "import receiver; print(*receiver.__path__)", **variables
    ) as probe:
        probe.finish()
    require("The released package", probe.output.read_text().strip(), str(folder / "receiver"))
    return variables


def command(folder, *arguments, ledger="receiver.db", **variables):
    """Run `receiver ARGUMENTS --json`. The ended process gains `result`, what it printed."""
    arguments += ("--ledger", ledger, "--json")
    with Process(folder, "-m", "receiver", *arguments, **variables) as process:
        process.finish()
    process.result = json.loads(process.output.read_bytes())
    return process


def request(port, path, method="GET", body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def _is_ready(port):
    try:
        return request(port, "/readyz")[0] != 503  # A peer's 404 shows that it is serving.
    except ConnectionError:
        return False
