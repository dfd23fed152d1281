"""What the tests share: payloads, waiting, and the command and sidecar as real processes."""

import asyncio
import inspect
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.ports import free_port

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
TOKEN = "sample-token"
NO_HANDLERS = "from receiver import Receiver\n\napp = Receiver()\n"


def status(task_id="t1", state="completed", *, text=None, at=None, **fields):
    """An A2A 1.0 status update. `at` is a timestamp, or a second within one fixed hour."""
    body = {"state": "TASK_STATE_" + state.upper().replace("-", "_")}
    if at is not None:
        body["timestamp"] = (
            at if isinstance(at, str) else f"2026-05-04T09:{at // 60:02}:{at % 60:02}Z"
        )
    if text is not None:
        body["message"] = message(f"{task_id}-{state}-{at}-{text}"[:200], text)["message"]
    return {"statusUpdate": {"taskId": task_id, "contextId": "c1", "status": body, **fields}}


def artifact(task_id="t1", text="text", *, artifact_id="a", append=False, last=False, **fields):
    return {
        "artifactUpdate": {
            "taskId": task_id,
            "contextId": "c1",
            "artifact": {"artifactId": artifact_id, "parts": [{"text": text}]},
            "append": append,
            "lastChunk": last,
            **fields,
        }
    }


def message(message_id="m1", text="text", **fields):
    parts = [{"text": text}]
    return {"message": {"messageId": message_id, "role": "ROLE_AGENT", "parts": parts, **fields}}


def snapshot(task_id="t1", state="completed", *, artifacts=None, at=None, text=None, **fields):
    """A whole task. `artifacts` maps each id to its text."""
    task = {"id": task_id, "contextId": "c1", **fields}
    task["status"] = status(task_id, state, at=at, text=text)["statusUpdate"]["status"]
    task["artifacts"] = [
        {"artifactId": name, "parts": [{"text": content}]}
        for name, content in (artifacts or {}).items()
    ]
    return {"task": task}


def encode(payload):
    return payload if isinstance(payload, bytes) else json.dumps(payload).encode()


def eventually(condition, timeout=30.0):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value


async def until(condition, timeout=30.0):
    """`eventually` for async tests. `condition` may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        await asyncio.sleep(0.01)


def unavailable(reason):
    """Skip for want of a program, unless RECEIVER_TEST_REQUIRE=1 says that it must be there."""
    if os.environ.get("RECEIVER_TEST_REQUIRE") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def environment(env=None):
    """For a child process: no RECEIVER_* but those in `env`, where None removes a variable."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RECEIVER_")}
    merged = inherited | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": None} | (env or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def cli(*args, cwd, env=None, input=None, timeout=120):
    """Run `receiver ARGS` to its end. Its output is text."""
    done = subprocess.run(
        [sys.executable, "-m", "receiver", *map(str, args)],
        cwd=cwd,
        env=environment(env),
        input=input.encode() if isinstance(input, str) else input or b"",
        capture_output=True,
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


class Sidecar:
    """`receiver serve` in `folder`, on free loopback ports that it keeps over restarts.

    `handlers` is the text of its handlers.py, and `toml` that of its receiver.toml. Several may
    share a folder. Use it in a `with` block, or through the `sidecar` fixture.
    """

    def __init__(self, folder, handlers=NO_HANDLERS, *, toml=None, env=None, ledger=None, args=()):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        if handlers is not None:
            (self.folder / "handlers.py").write_text(textwrap.dedent(handlers))
        if toml is not None:
            (self.folder / "receiver.toml").write_text(textwrap.dedent(toml))
        self.port, self.admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        self.env = {
            "RECEIVER_TOKEN": TOKEN,
            "RECEIVER_LEDGER": ledger,
            "RECEIVER_PORT": self.port,
            "RECEIVER_ADMIN_PORT": self.admin_port,
        } | (env or {})
        self.args = args
        self.process = None
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False, verify=False)
        self._output = self.folder / f"sidecar-{self.port}.log"

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def start(self, *, wait=True):
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "receiver", "serve", *map(str, self.args)],
                cwd=self.folder,
                env=environment(self.env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if wait:
            eventually(self._answers, timeout=60)
        return self

    def _answers(self):
        assert self.running, f"the sidecar exited with {self.process.returncode}:\n{self.output}"
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").status_code == 200
        return False

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, how=signal.SIGTERM, timeout=60):
        """Signal it, and return its exit code."""
        self.process.send_signal(how)
        return self.process.wait(timeout)

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        self.http.close()
        if self.running:
            self.kill()

    def push(self, payload, *, source=None, token=TOKEN, headers=None):
        """POST a payload, or bytes as they are."""
        carried = {} if token is None else {"X-A2A-Notification-Token": token}
        path = "/push" if source is None else f"/push/{source}"
        return self.http.post(path, content=encode(payload), headers=carried | (headers or {}))

    def cli(self, *args, **options):
        """Run a command with this sidecar's folder and settings."""
        return cli(*args, cwd=self.folder, env=self.env, **options)

    def json(self, *args):
        """The result of a command that succeeds, as JSON."""
        done = self.cli(*args) if args[0] == "push-config" else self.cli(*args, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    @property
    def output(self):
        """Standard output and error, of every start so far."""
        if self.running:
            time.sleep(0.05)  # a thread writes the log lines, a few milliseconds late
        return self._output.read_text(errors="replace")

    def events(self, name):
        """Its log events of one name."""
        whole_lines = self.output.split("\n")[:-1]
        logged = (json.loads(line) for line in whole_lines if line.startswith('{"'))
        return [event for event in logged if event.get("event") == name]

    def lines(self, name):
        """The lines of a file that its handlers write; none if it is not there yet."""
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []
