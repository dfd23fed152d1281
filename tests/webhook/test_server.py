"""Starting, TLS and stopping."""

import signal
import socket
import ssl
from contextlib import closing

import httpx
import pytest
import trustme

from tests.ports import is_listening
from tests.server.forked import Forked, forked_cli
from tests.support import NO_HANDLERS, TOKEN, eventually, status
from tests.webhook.wire import Wire, request

WAITING = """
    import asyncio, pathlib, time
    from receiver import Receiver

    app = Receiver()

    @app.on_status("completed")
    async def wait():
        pathlib.Path("started").touch()
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.01)
"""

NEVER_READY = """
    import asyncio, contextlib, pathlib
    from receiver import Receiver

    @contextlib.asynccontextmanager
    async def lifespan():
        pathlib.Path("started").touch()
        await asyncio.Event().wait()
        yield

    app = Receiver(lifespan=lifespan)
"""


def refuses_connections(port):
    return not is_listening(port)


def failed_start(folder, *args, **env):
    (folder / "handlers.py").write_text(NO_HANDLERS)
    done = forked_cli(
        "serve", *args, cwd=folder, env={"RECEIVER_PORT": 0, "RECEIVER_ADMIN_PORT": 0} | env
    )
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_a_taken_port_is_named_with_its_flag(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = failed_start(tmp_path, flag, port)
    assert f"port {port}: address already in use" in said
    assert flag in said


def test_the_dashboard_off_loopback_needs_a_token(tmp_path):
    assert "RECEIVER_ADMIN_TOKEN" in failed_start(tmp_path, "--admin-host", "0.0.0.0")


def test_serving_needs_every_secret(tmp_path):
    (tmp_path / "receiver.toml").write_text('[sources.a]\ntokens = ["env:NOT_SET_ANYWHERE"]')
    assert "NOT_SET_ANYWHERE" in failed_start(tmp_path)


@pytest.mark.parametrize(("content", "said"), [(None, "No such file"), ("nonsense", "PEM")])
def test_a_bad_certificate_is_named(tmp_path, content, said):
    if content:
        (tmp_path / "cert.pem").write_text(content)
    message = failed_start(tmp_path, RECEIVER_TLS_CERT="cert.pem")
    assert "cert.pem" in message
    assert said in message
    assert "None" not in message


def new_certificate(tmp_path):
    """Write cert.pem and key.pem, and return a client context that trusts only them."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    return trust


def with_tls(tmp_path, handlers=NO_HANDLERS):
    """A sidecar that is yet to start, and a client context that trusts it."""
    trust = new_certificate(tmp_path)
    sidecar = Forked(tmp_path, handlers, toml='tls_cert = "cert.pem"\ntls_key = "key.pem"')
    sidecar.http.base_url = f"https://127.0.0.1:{sidecar.port}"
    return sidecar, trust


def test_a_whole_push_is_recorded_although_its_sender_gave_up(tmp_path):
    stalling = WAITING.replace("await asyncio.sleep", "time.sleep")
    sidecar, trust = with_tls(tmp_path, stalling)
    sidecar.args = ["--workers", "0"]  # so that the handler stalls the webhook's loop
    with sidecar, Wire(sidecar.port, tls=trust) as other:
        token = sidecar.json("push-config", "--one-task")["token"]  # which takes a lookup
        with Wire(sidecar.port, tls=trust) as agent:
            assert agent.ask(request(status("early", "working"))).status == 202
            other.send(request(status("stalls-the-loop")))
            eventually((tmp_path / "started").exists)
            agent.send(request(status("late", "working"), token=token))
        (tmp_path / "go").touch()
        eventually(lambda: "late" in [each["task"] for each in sidecar.events("delivery.accepted")])


def test_tls(tmp_path):
    sidecar, trust = with_tls(tmp_path)
    sidecar.env["RECEIVER_REQUEST_GRACE"] = "0.2s"
    url = f"https://127.0.0.1:{sidecar.port}"
    with sidecar, httpx.Client(verify=trust, trust_env=False) as client:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        assert client.post(f"{url}/push", json=status(), headers=headers).status_code == 202
        assert f"{url}/push" in sidecar.cli("push-config").stdout
        with pytest.raises(httpx.TransportError):
            client.get(f"{sidecar.url}/healthz")
        with Wire(sidecar.port):  # a handshake that never begins
            assert sidecar.stop() == 0
    assert "Traceback" not in sidecar.output


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reload_reads_the_certificate_again(tmp_path, workers):
    sidecar, _ = with_tls(tmp_path)
    sidecar.args = ("--workers", workers)

    def reload_and_connect(event, trust):
        sidecar.process.send_signal(signal.SIGHUP)
        eventually(lambda: sidecar.events(event))
        with httpx.Client(verify=trust, trust_env=False) as client:
            assert client.get(f"https://127.0.0.1:{sidecar.port}/healthz").status_code == 200

    with sidecar:
        renewed = new_certificate(tmp_path)
        reload_and_connect("reload.finished", renewed)
        (tmp_path / "key.pem").write_text("half written")
        reload_and_connect("reload.failed", renewed)
        assert "tls_key" in sidecar.events("reload.failed")[0]["error"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_answers_what_has_begun_and_lets_handlers_finish(forked, how):
    running = forked(WAITING, toml='request_grace = "60s"')
    first, second = request(status("a", "working")), request(status("b", "working"))
    with Wire(running.port) as in_head, Wire(running.port) as in_body, Wire(running.port) as idle:
        in_head.send(first[:20])
        in_body.send(second[:-20])
        assert idle.ask(request(status())).status == 202
        eventually((running.folder / "started").exists)

        running.process.send_signal(how)
        eventually(lambda: running.http.get("/readyz").status_code == 503)
        (running.folder / "go").touch()
        assert idle.closed()
        assert refuses_connections(running.port)
        for wire, rest in ((in_head, first[20:]), (in_body, second[-20:])):
            reply = wire.ask(rest)
            assert (reply.status, reply.headers["connection"]) == (202, "close")

    assert running.process.wait(30) == 0
    after = running.json("status")
    assert (after["updates"], after["runs"]["succeeded"]) == (3, 1)
    assert "Traceback" not in running.output


def test_stalled_senders_do_not_hold_up_a_stop(forked):
    running = forked(toml='request_grace = "200ms"\nbody_timeout = "1h"\nheader_timeout = "1h"')
    with Wire(running.port) as in_body, Wire(running.admin_port) as in_head:
        in_body.send(request(status())[:-1])
        in_head.send(b"GET / HT")
        running.http.get("/healthz")
        assert running.stop() == 0
    assert "Traceback" not in running.output


def test_a_second_ctrl_c_does_not_wait_for_handlers(forked):
    running = forked(WAITING, toml='shutdown_grace = "1h"')
    running.push(status())
    eventually((running.folder / "started").exists)
    eventually(lambda: running.process.send_signal(signal.SIGINT) or not running.running)
    assert running.json("status")["runs"]["succeeded"] == 0


def test_a_signal_ends_a_start_that_hangs(tmp_path):
    with closing(Forked(tmp_path, NEVER_READY)) as starting:
        starting.start(wait=False)
        eventually((tmp_path / "started").exists)
        assert starting.stop() == 0
        assert "Traceback" not in starting.output


def test_sigterm_ends_a_sidecar_whose_handler_blocks_the_loop(forked):
    blocking = """
        import pathlib, sqlite3
        from receiver import Receiver
        from receiver.server import signals

        signals._BLOCKED_AFTER = 0.2
        app = Receiver()

        @app.on_status("completed")
        async def block():
            holder, waiter = (sqlite3.connect("locked.db", timeout=600) for _ in range(2))
            holder.execute("BEGIN EXCLUSIVE")
            pathlib.Path("started").touch()
            waiter.execute("BEGIN EXCLUSIVE")  # in C, where no signal handler of Python's runs
    """
    running = forked(blocking, toml='shutdown_grace = "0.1s"\nrequest_grace = "0.1s"\nworkers = 0')
    with Wire(running.port) as wire:
        wire.send(request(status()))
        eventually((running.folder / "started").exists)
        assert running.stop(timeout=30) == 143
    assert running.events("server.blocked")
    assert running.json("status")["updates"] == 1
