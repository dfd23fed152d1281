"""A Python developer with an existing app, following docs/how-to/embed.md to the letter."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import httpx
import pytest

from tests.docs.pages import examples
from tests.server.forked import forked_cli
from tests.support import ROOT, TOKEN, environment, eventually, free_port, status

FASTAPI, LITESTAR = examples(ROOT / "docs" / "how-to" / "embed.md", "python")

# Says which worker took each update, and which ran it.
WITNESS = """
import os

def note(name, *words):
    with open(name, "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

@app.on_status("completed")
async def witness(update):
    note("ran", os.getpid(), update.task_id)

unwatched = host

async def host(scope, receive, send):
    async def sign(event):
        if event["type"] == "http.response.start":
            event = event | {"headers": [*event["headers"], (b"worker", b"%d" % os.getpid())]}
        elif event["type"] == "lifespan.startup.complete":
            note("started", os.getpid())
        await send(event)

    await unwatched(scope, receive, sign)
"""

UNTOUCHED = """
import asyncio, logging, signal, sys, threading
import httpx, structlog

def surroundings():
    root = logging.getLogger()
    return (
        root.level, list(root.handlers), logging.getLogger("httpx").level, structlog.get_config(),
        [signal.getsignal(number) for number in signal.Signals], sys.excepthook,
        threading.excepthook, asyncio.get_running_loop().get_exception_handler(),
        asyncio.get_event_loop_policy(),
    )

async def main():
    events = structlog.testing.LogCapture()
    structlog.configure(processors=[events])
    logging.basicConfig(level=logging.ERROR)
    before = surroundings()

    from receiver import Receiver

    app, loops = Receiver(), asyncio.Queue()

    @app.on_status("completed")
    async def handler():
        loops.put_nowait(asyncio.get_running_loop())

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app.asgi)) as client:
        async def push():
            token = {"X-A2A-Notification-Token": sys.argv[1]}
            return await client.post("http://host/push", content=sys.argv[2], headers=token)

        assert (await push()).status_code == 503
        async with app.running():
            assert (await push()).status_code == 202
            assert await loops.get() is asyncio.get_running_loop()
            assert surroundings() == before
        assert (await push()).status_code == 503
    assert surroundings() == before
    assert "delivery.accepted" in [entry["event"] for entry in events.entries]

asyncio.run(main())
"""


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


@contextmanager
def hosted(folder, code, workers=1):
    """uvicorn with `code` as main.py. Gives a client that uses a new connection each time."""
    (folder / "main.py").write_text(code + WITNESS)
    port = free_port()
    command = f"-m uvicorn main:host --http h11 --port {port} --workers {workers}"
    command += " --timeout-worker-healthcheck 60"
    with (folder / "output").open("w") as output:
        server = subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=folder,
            env=environment({"RECEIVER_TOKEN": TOKEN}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def ready():
        assert server.poll() is None, (folder / "output").read_text()
        with suppress(httpx.TransportError):
            return (
                len(lines(folder / "started")) == workers and client.get("/a2a/readyz").is_success
            )
        return False

    headers = {"X-A2A-Notification-Token": TOKEN, "Connection": "close"}
    base_url = f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(
            base_url=base_url, headers=headers, trust_env=False, timeout=30
        ) as client:
            eventually(ready, timeout=120)
            yield client
        server.terminate()
        server.wait(60)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.mark.parametrize("code", [FASTAPI, LITESTAR], ids=["fastapi", "litestar"])
def test_the_webhook_works_under_a_prefix(tmp_path, code):
    (tmp_path / "receiver.toml").write_text(f'[sources.billing]\ntokens = ["{TOKEN}"]\n')
    with hosted(tmp_path, code) as client:
        assert client.post("/a2a/push", json=status()).status_code == 202
        assert client.post("/a2a/push", json=status()).status_code == 200
        assert client.post("/a2a/push/billing", json=status("t2")).status_code == 202
        assert client.post("/a2a/push/nobody", json=status()).status_code == 404
        assert client.post("/a2a/push", json={}).status_code == 400
        wrong = {"X-A2A-Notification-Token": "wrong"}
        assert client.post("/a2a/push", json=status(), headers=wrong).status_code == 401
        java = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
        large = status("t3", metadata={"padding": "x" * 12 * 2**20})
        assert client.post("/a2a/push", json=large, headers=java).status_code == 202
        assert client.get("/a2a/push?validationToken=echo").text == "echo"
        assert client.get("/a2a/healthz").status_code == 200
        for path in ("/push", "/a2a/metrics", "/a2a/tasks"):
            assert client.get(path).status_code == 404
        eventually(lambda: len(lines(tmp_path / "ran")) == 3)
    output = (tmp_path / "output").read_text()
    assert output.count("finished: t1") == 1
    assert "Application shutdown complete" in output
    assert "Traceback" not in output

    env = {"RECEIVER_PUBLIC_URL": "https://example.com/a2a"}
    printed = forked_cli("push-config", "--app", "main:app", cwd=tmp_path, env=env)
    assert json.loads(printed.stdout)["url"] == "https://example.com/a2a/push"


def test_two_workers_both_accept_and_one_dispatches_until_it_dies(tmp_path):
    with hosted(tmp_path, FASTAPI, workers=2) as client:
        workers = [int(pid) for pid in lines(tmp_path / "started")]
        # The kernel favours one worker, so the others are paused to give each its turn.
        for worker in workers:
            others = set(workers) - {worker}
            with connected_to(worker, others, client) as pinned:
                answer = pinned.post("/a2a/push", json=status(f"to-{worker}"))
                assert (answer.status_code, answer.headers["worker"]) == (202, str(worker))
                shared = pinned.post("/a2a/push", json=status("to-all"))
                assert shared.status_code == (202 if worker == workers[0] else 200)

        def succeeded():
            uri = f"{(tmp_path / 'receiver.db').as_uri()}?mode=ro"
            with closing(sqlite3.connect(uri, uri=True)) as ledger:
                query = "SELECT count(*) FROM ledger_runs WHERE state = 'succeeded'"
                return ledger.execute(query).fetchone()[0]

        eventually(lambda: succeeded() == 6)
        ran = [line.split() for line in lines(tmp_path / "ran")]
        assert sorted(task for _, task in ran) == sorted(f"to-{w}" for w in [*workers, "all"])
        [dispatcher] = {pid for pid, _ in ran}

        os.kill(int(dispatcher), signal.SIGKILL)
        eventually(lambda: len(lines(tmp_path / "started")) == 3, timeout=60)
        assert client.post("/a2a/push", json=status("after")).status_code == 202
        [last] = eventually(lambda: lines(tmp_path / "ran")[3:])
        assert last.split()[0] != dispatcher
        assert last.split()[1] == "after"


@contextmanager
def connected_to(worker, others, client):
    """A client whose kept-alive connection `worker` accepted."""
    headers = {"X-A2A-Notification-Token": TOKEN}
    with httpx.Client(base_url=client.base_url, headers=headers, trust_env=False) as pinned:
        try:
            for other in others:
                os.kill(other, signal.SIGSTOP)
            assert pinned.get("/a2a/healthz", timeout=30).headers["worker"] == str(worker)
        finally:
            for other in others:
                os.kill(other, signal.SIGCONT)
        yield pinned


def test_the_hosts_logging_signals_and_loop_are_left_alone(tmp_path):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", UNTOUCHED, TOKEN, json.dumps(status())],
        cwd=tmp_path,
        env=environment({"RECEIVER_TOKEN": TOKEN}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
