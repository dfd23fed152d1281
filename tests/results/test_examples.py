"""The programs in docs/examples, against their SDK agent."""

import json
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from tests.ports import free_port
from tests.results.example_agent import EXAMPLES
from tests.support import environment, eventually

# Runs the shop's handler again, as a crash between its effect and the record of it would.
BOOK_AGAIN = """
import asyncio, sys, types

sys.path.append(sys.argv[1])
import shop

[task] = asyncio.run(shop.app.get_tasks(ref="1042", state="completed"))
shop.book_refund(task, types.SimpleNamespace(key="again"))
"""


@pytest.fixture
def python(tmp_path):
    """Starts Python in the test's folder. What is still running at the end is killed."""

    def start(*arguments):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output


def query(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


@contextmanager
def events(client, **headers):
    with client.stream("GET", "/progress", headers=headers) as stream:
        lines = stream.raise_for_status().iter_lines()
        yield (json.loads(line[5:]) for line in lines if line.startswith("data:"))


def test_the_script_prints_the_answer_and_asks_only_once(python, agent):
    for _ in range(2):
        assert output_of(python(EXAMPLES / "ask.py")) == "You said: Hello\n"
    assert len(agent.started) == 1


def test_either_worker_of_the_shop_streams_and_the_refund_is_booked_once(python, agent, tmp_path):
    # A port for each worker, so that the test decides which of them gets a request.
    ports = [free_port(), free_port()]
    workers = [
        python("-m", "uvicorn", "shop:web", "--app-dir", EXAMPLES, "--port", port) for port in ports
    ]
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(
                httpx.Client(
                    base_url=f"http://127.0.0.1:{port}/orders/1042",
                    transport=httpx.HTTPTransport(retries=8),
                    timeout=60,
                )
            )
            for port in ports
        )
        assert first.get("/progress").status_code == 404
        assert first.post("/refund").json() == second.post("/refund").json()
        with events(second) as stream:  # a browser that leaves at the question
            question = next(each for each in stream if each.get("state") == "input-required")
        with events(first) as whole, events(second, **{"Last-Event-ID": question["id"]}) as rest:
            answer = {"question": question["id"], "text": "It never arrived."}
            for worker in (second, first):
                worker.post("/answer", json=answer).raise_for_status()
            assert first.post("/answer", json=answer | {"text": "It broke."}).status_code == 409
            whole, rest = list(whole), list(rest)
        assert whole[whole.index(question) + 1 :] == rest
        assert "artifact" in [each["kind"] for each in rest]
        assert rest[-1]["state"] == "completed"
    eventually(lambda: query(tmp_path / "shop.db", "SELECT 1 FROM orders WHERE refunded"))
    for worker in workers:
        worker.terminate()
        worker.communicate(timeout=60)

    output_of(python("-c", BOOK_AGAIN, EXAMPLES))
    assert query(tmp_path / "shop.db", "SELECT id, refunded FROM orders") == [("1042", 4200)]
    assert len(agent.started) == 1


def test_the_orchestrator_merges_once_although_it_is_killed(python, agent, tmp_path):
    ledger = tmp_path / "orchestrator.db"
    killed = python(EXAMPLES / "orchestrator.py", 3600)
    assert "Queued 20 orders.\n" in killed.stdout
    eventually(
        lambda: query(ledger, "SELECT count(*) FROM ledger_sends WHERE state = 'sent'") == [(20,)]
    )
    killed.kill()
    killed.wait()
    assert query(ledger, "SELECT * FROM reports") == []

    # An hour passes while it is down. The new run's longer deadline must not replace the first.
    with closing(sqlite3.connect(ledger)) as database, database:
        database.execute("UPDATE ledger_tasks SET deadline_at = deadline_at - 3598")
    report = output_of(python(EXAMPLES / "orchestrator.py", 7200)).splitlines()[-1]

    points = {str(order): order * 10 for order in range(20) if order != 13}
    assert json.loads(report.removeprefix("Report on batch-1: ")) == points
    assert len(query(ledger, "SELECT * FROM reports")) == 1
    assert query(ledger, "SELECT state FROM ledger_tasks WHERE overdue_at > 0") == [("canceled",)]
    assert len(agent.started) == 20


def test_make_example_runs_all_three_and_leaves_no_file(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "run.py"],
        cwd=tmp_path,
        env=environment({"RECEIVER_LEDGER": tmp_path / "of-the-user.db"}),
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stderr
    for text in ("You said: Hello", "agent: What is the reason", "order   4200", "Report on"):
        assert text in done.stdout
    assert not list(tmp_path.iterdir())
