"""Stopping, starting, and what lies between."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tests.ports import free_port
from tests.server.audit import run_states
from tests.server.watching import PRELUDE, Sender, effects, is_alive, outcomes, worker_pids
from tests.support import Sidecar, environment, eventually, status

SLOW = f"""{effects()}
    @app.on_status("working")
    async def slow():
        note("slow")
        await go()
"""

# What systemd does: put the sockets at descriptors 3 and 4, and name the process they are for.
ACTIVATE = """
import os, sys
given = [os.dup2(int(each), 100 + index) for index, each in enumerate(sys.argv[1:])]
for index, descriptor in enumerate(given):
    os.dup2(descriptor, 3 + index)
    os.close(descriptor)
os.environ.update(LISTEN_FDS=str(len(given)), LISTEN_PID=str(os.getpid()))
os.execv(sys.executable, [sys.executable, "-m", "receiver", "serve"])
"""


class Activated(Sidecar):
    """A sidecar that inherits `sockets`. Its own settings name other ports."""

    def start(self, sockets):
        descriptors = [sock.fileno() for sock in sockets]
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", ACTIVATE, *map(str, descriptors)],
                cwd=self.folder,
                env=environment(self.env | {"RECEIVER_PORT": 0, "RECEIVER_ADMIN_PORT": 0}),
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )


@pytest.mark.parametrize(
    ("ledger_url", "workers"),
    [("sqlite", 0), ("sqlite", 1), ("postgresql", 1)],
    indirect=["ledger_url"],
)
def test_sigterm_closes_the_webhook_only_after_the_handlers(forked, ledger_url, workers):
    sidecar = forked(SLOW, ledger=ledger_url, args=["--workers", workers], toml="shutdown_grace=90")
    sidecar.push(status("slow", "working"))
    eventually(lambda: sidecar.lines("ran"))
    children = worker_pids(sidecar)
    with Sender(sidecar.port) as sender:
        for pid in (*children, sidecar.process.pid):  # as systemd signals a whole service
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: sidecar.http.get("/readyz").status_code == 503)
        sender.goes_on(20)
    assert outcomes(ledger_url)[sender.accepted[-1]] == ("pending", 0)

    (sidecar.folder / "go").touch()
    assert sidecar.process.wait(30) == 0
    assert not any(map(is_alive, children))
    assert outcomes(ledger_url)["slow"] == ("succeeded", 1)
    sidecar.start()
    sender.assert_each_was_handled_once(ledger_url)


def test_sigterm_ends_a_worker_that_blocks(forked, tmp_path):
    handlers = SLOW.replace("await go()", "block()")
    sidecar = forked(handlers, toml="shutdown_grace = 0.1")
    sidecar.push(status("slow", "working"))
    eventually(lambda: sidecar.lines("ran"))
    (worker,) = worker_pids(sidecar)
    assert sidecar.stop() == 0
    assert not is_alive(worker)


def test_a_successor_waits_for_the_port_of_a_sidecar_that_is_stopping(forked, tmp_path):
    old = forked(SLOW, toml="shutdown_grace = 90")
    old.push(status("slow", "working"))
    eventually(lambda: old.lines("ran"))
    old.process.send_signal(signal.SIGTERM)
    new = forked(None, env=old.env, wait=False)
    eventually(lambda: new.events("server.waiting_for_port"))
    assert old.push(status("to-old")).status_code == 202

    (tmp_path / "go").touch()
    assert old.process.wait(30) == 0
    eventually(lambda: run_states(tmp_path / "receiver.db") == {"succeeded": 2})
    assert old.push(status("to-new")).status_code == 202


def test_a_second_sidecar_does_not_wait_for_one_that_is_serving(forked):
    done = forked().cli("serve")
    assert done.returncode == 2
    assert "address already in use" in done.stderr


def test_restarts_under_socket_activation_cost_no_push(tmp_path):
    ledger = tmp_path / "receiver.db"
    with ExitStack() as stack:
        sidecar = Activated(tmp_path, effects())
        stack.callback(sidecar.close)
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
            for port in (sidecar.port, sidecar.admin_port)
        ]
        sidecar.start(sockets)
        with Sender(sidecar.port) as sender:
            for _ in range(2):
                assert sidecar.stop() == 0
                sidecar.start(sockets)
                sender.goes_on()
        sender.assert_each_was_handled_once(ledger)
        assert sidecar.http.get(f"{sidecar.admin_url}/metrics").status_code == 200
        assert f"{sidecar.url}/push" in sidecar.output


def test_an_inherited_descriptor_that_is_no_tcp_listener_is_named(tmp_path):
    with closing(Activated(tmp_path)) as sidecar, socket.socket(type=socket.SOCK_DGRAM) as udp:
        sidecar.start([udp])
        assert sidecar.process.wait(60) == 2
        assert "descriptor 3 is not a listening TCP socket" in sidecar.output


def lifespan(statement):
    return f"""
    import socket
    from receiver import Receiver

    async def lifespan():
        {statement}
        yield

    app = Receiver(lifespan=lifespan)
    """


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("handlers", "ledger", "code", "said"),
    [
        (PRELUDE, "postgresql://receiver@127.0.0.1:PORT/ledger", 1, "PostgreSQL"),
        (lifespan("socket.create_connection(('127.0.0.1', PORT))"), None, 1, "lifespan"),
        (lifespan("misspelt"), None, 2, "NameError"),
        ("def broken(:", None, 2, "handlers.py:1"),
    ],
    ids=["ledger is down", "lifespan's service is down", "mistake in lifespan", "syntax error"],
)
def test_an_outage_at_the_start_exits_with_1_and_a_mistake_with_2(
    forked, workers, handlers, ledger, code, said
):
    if ledger:
        pytest.importorskip("asyncpg")
    closed = str(free_port())
    sidecar = forked(
        handlers.replace("PORT", closed),
        ledger=ledger and ledger.replace("PORT", closed),
        args=["--workers", workers],
        wait=False,
    )
    assert sidecar.process.wait(60) == code
    assert said in sidecar.output
    assert "Traceback" not in sidecar.output
