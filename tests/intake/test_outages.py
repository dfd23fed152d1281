"""Real sidecars in real outages, with senders that never repeat a push."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from tests.support import Sidecar, artifact, environment, eventually, status
from tests.webhook.wire import Wire, request

HANDLERS = """
    import json
    from receiver import Receiver

    app = Receiver()

    def note(name, *values):
        with open(name, "a") as file:
            file.write(json.dumps(values) + "\\n")

    @app.on_artifact()
    async def chunk(update):
        note("chunks", update.task_id, update.text)

    @app.on_status("completed")
    async def finish(task):
        note("finished", task.id, task.artifacts[0].text)
"""
TASKS = [f"t{number}" for number in range(10)]


def noted(sidecar, name):
    return sorted(tuple(json.loads(line)) for line in sidecar.lines(name))


def send_to_each_task(sidecar, make_payload):
    """One push for each task, all at once. Returns the set of (status, result)."""

    def send(task):
        with Wire(sidecar.port) as wire:
            reply = wire.ask(request(make_payload(task)))
        return reply.status, reply.json()["result"]

    with ThreadPoolExecutor(len(TASKS)) as pool:
        return set(pool.map(send, TASKS))


def send_chunk(sidecar, text):
    return send_to_each_task(sidecar, lambda task: artifact(task, text, append=text != "first"))


def assert_each_handled_once(sidecar, texts):
    eventually(lambda: len(sidecar.lines("finished")) >= len(TASKS), timeout=60)
    eventually(lambda: len(sidecar.lines("chunks")) >= len(TASKS) * len(texts))
    assert sidecar.stop() == 0
    assert noted(sidecar, "finished") == [(task, "".join(texts)) for task in TASKS]
    assert noted(sidecar, "chunks") == sorted((task, text) for task in TASKS for text in texts)


@pytest.fixture
def outage(request, ledger_url):
    """PostgreSQL is shut down. SQLite is locked by another program."""

    @contextmanager
    def stopped():
        postgres = request.getfixturevalue("postgres")
        postgres.stop("immediate")
        yield
        postgres.start()

    @contextmanager
    def locked():
        with closing(sqlite3.connect(ledger_url, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    return stopped if ledger_url.startswith("postgresql") else locked


def test_no_push_is_lost_while_the_ledger_is_down(forked, ledger_url, outage):
    running = forked(HANDLERS, ledger=ledger_url)
    assert send_chunk(running, "first") == {(202, "accepted")}
    eventually(lambda: running.json("status")["runs"]["succeeded"] == len(TASKS))
    with outage():
        assert send_chunk(running, "ha") == send_chunk(running, "ha") == {(202, "spooled")}
    assert send_chunk(running, "last") <= {(202, "accepted"), (202, "spooled")}
    assert send_to_each_task(running, status) <= {(202, "accepted"), (202, "spooled")}
    assert_each_handled_once(running, ["first", "ha", "ha", "last"])
    assert len(running.events("delivery.spooled")) >= 2 * len(TASKS)


def test_spooled_pushes_outlive_a_kill_and_a_torn_write(forked, ledger_url, outage):
    running = forked(HANDLERS, ledger=ledger_url, env={"RECEIVER_SPOOL": "spool"})
    with outage():
        assert (
            send_chunk(running, "first") == send_to_each_task(running, status) == {(202, "spooled")}
        )
        running.kill()

    # A writer that dies after part of its transaction has reached the file.
    torn = """
import os, pathlib
from receiver.intake import push, spool_file
with spool_file.transaction(pathlib.Path("spool"), ()) as spool:
    spool.add(push.Push(id="torn", source="default", body=bytes(8 * 2**20)), "task", 2**30)
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", torn], cwd=running.folder, env=environment(), check=True)
    assert (running.folder / "spool").stat().st_size > 2**20

    running.start()
    assert_each_handled_once(running, ["first"])
    assert (running.folder / "spool").stat().st_size == 4096
    assert running.json("status")["refused"] == 0


def test_a_replica_records_what_a_dead_one_spooled(forked, postgres, postgres_url):
    dying, surviving = (forked(HANDLERS, ledger=postgres_url) for _ in range(2))
    postgres.stop()
    assert send_chunk(dying, "first") == send_chunk(surviving, "ha") == {(202, "spooled")}
    assert send_chunk(dying, "ho") == send_to_each_task(dying, status) == {(202, "spooled")}
    dying.kill()
    postgres.start()
    assert_each_handled_once(surviving, ["first", "ha", "ho"])


def test_a_sender_that_gives_up_on_a_frozen_postgresql_loses_nothing(
    forked, postgres, postgres_url
):
    running = forked(HANDLERS, ledger=postgres_url)
    token = running.json("push-config", "--one-task")["token"]
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    backends = postgres.sql(postgres_url, f"{query} AND pid <> pg_backend_pid()")

    def signal_backends(number):
        for pid in backends:
            with suppress(ProcessLookupError):  # the command's, which was just ending
                os.kill(int(pid), number)

    signal_backends(signal.SIGSTOP)
    try:
        with Wire(running.port) as impatient:
            impatient.send(request(artifact("t", "first"), token=token))
        eventually(lambda: running.events("delivery.spooled"))
        assert running.push(status("t"), token=token).json() == {"result": "spooled"}
    finally:
        signal_backends(signal.SIGCONT)
    assert eventually(lambda: noted(running, "finished"), timeout=60) == [("t", "first")]


def test_the_webhook_goes_on_while_nobody_reads_its_log(tmp_path):
    tasks = [f"{number:0900}" for number in range(400)]  # long ids fill the pipe soon
    with closing(Sidecar(tmp_path, HANDLERS)) as sidecar:
        sidecar.process = subprocess.Popen(
            [sys.executable, "-m", "receiver", "serve"],
            cwd=tmp_path,
            env=environment(sidecar.env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        with sidecar.process.stdout:
            eventually(sidecar._answers, timeout=60)
            assert {sidecar.push(artifact(task)).status_code for task in tasks} == {202}
            eventually(lambda: len(sidecar.lines("chunks")) >= len(tasks))
            assert sidecar.stop() == 0
        assert noted(sidecar, "chunks") == [(task, "text") for task in tasks]
