"""`app.sync`: the calls without await, on any thread, across a fork and at exit."""

import asyncio
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from receiver import Receiver, ReceiverError, Run, SetupError
from receiver.app import SyncReceiver
from receiver.dispatch.run import SyncRun
from receiver.testing import Harness, status_update
from receiver.testing.harness import SyncHarness
from tests.opened import open_app
from tests.support import ROOT, TOKEN, status


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, clean_environment):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECEIVER_TOKEN", TOKEN)


@pytest.fixture
def app():
    app = Receiver()
    yield app
    app._open_parts.thread.stop()  # as the end of a program does


def store(ledger, *payloads):
    async def push():
        async with open_app(Receiver(), ledger, dispatch=False) as opened:
            for payload in payloads:
                await opened.push(payload)

    asyncio.run(push())


def run_program(text, *arguments):
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", text, *arguments],
        env={"PYTHONPATH": str(ROOT), "RECEIVER_TOKEN": TOKEN},
        capture_output=True,
        text=True,
        timeout=100,
    )
    complaints = [line for line in done.stderr.splitlines() if "[info " not in line]
    assert (done.returncode, complaints) == (0, [])
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("cls", "sync"), [(Receiver, SyncReceiver), (Run, SyncRun), (Harness, SyncHarness)]
)
def test_every_async_method_has_its_sync_form(cls, sync):
    methods = dict(inspect.getmembers(cls, inspect.isfunction))
    awaited = {
        name
        for name, method in methods.items()
        if not name.startswith("_") and (inspect.iscoroutinefunction(method) or name == "updates")
    }
    assert {name for name in vars(sync) if not name.startswith("_")} == awaited
    for name in awaited:
        parameters = inspect.signature(getattr(sync, name)).parameters
        assert list(inspect.signature(methods[name]).parameters) == [
            each for each in parameters if each != "connection"
        ]


def test_frameworks_still_take_the_apps_methods_for_async_functions(app):
    assert inspect.iscoroutinefunction(app.send)
    assert next(iter(inspect.signature(app.send).parameters)) == "content"


def test_calls_from_many_threads_open_the_ledger_once(ledger_url, app, monkeypatch):
    store(ledger_url, status("t1", "working"))
    monkeypatch.setenv("RECEIVER_LEDGER", ledger_url)
    with ThreadPoolExecutor(8) as threads:
        assert {task.state for task in threads.map(app.sync.get_task, ["t1"] * 40)} == {"working"}
    monkeypatch.setenv("RECEIVER_LEDGER", "/nowhere/other.db")  # which a second opening would read
    app.sync.push_config(one_task=True)
    assert [task.id for task in app.sync.get_tasks()] == ["t1"]


def test_a_failed_opening_is_tried_again(app):
    with pytest.raises(SetupError, match="there is no ledger"):
        app.sync.get_task("t1")
    store("receiver.db", status("t1", "completed"))
    assert app.sync.wait("t1").state == "completed"


def test_updates_is_an_iterator_that_may_be_left_early(app):
    store("receiver.db", status("t1", "submitted", at=1), status("t1", "working", at=2))
    for update in app.sync.updates("t1"):
        assert update.state == "submitted"
        break
    updates = app.sync.updates("t1", after=update.id)
    assert next(updates).state == "working"
    store("receiver.db", status("t1", "completed", at=3))
    assert [update.state for update in updates] == ["completed"]
    with pytest.raises(SetupError, match="nowhere"):
        list(app.sync.updates("t1", source="nowhere"))


async def test_a_running_event_loop_is_told_to_await(app):
    with pytest.raises(ReceiverError, match=r"app.sync.send would block.*use app.send"):
        app.sync.send("Hello", key="k")


async def test_a_plain_handler_uses_the_running_apps_ledger(tmp_path):
    app, seen = Receiver(), []
    app.on_status(name="look")(lambda task: seen.append(app.sync.get_task(task.id).state))
    async with open_app(app, str(tmp_path / "other.db")) as opened:
        await opened.handle(status("t1", "working"))
        assert "receiver.sync" not in [thread.name for thread in threading.enumerate()]
    assert seen == ["working"]


async def test_a_plain_handler_replies_through_its_run(app):
    replied = []
    app.on_status("input-required", name="answer")(lambda run: replied.append(run.sync.reply("5")))
    async with Harness(app) as harness:
        await harness.push(status_update("input-required", "How many?"))
    assert (replied, [call.text for call in harness.sent]) == ([True], ["5"])


async def test_a_forked_child_is_told_that_the_run_is_not_its_own(app, monkeypatch):
    runs = []
    app.on_status(name="keep")(lambda run: runs.append(run))
    async with Harness(app) as harness:
        await harness.push(status_update("input-required"))
    with monkeypatch.context() as patch, pytest.raises(ReceiverError, match=r"app\.sync\.reply"):
        patch.setattr("os.getpid", lambda: 0)
        runs[0].sync.reply("5")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", ["app.send", "app.cancel", "run.reply"])
async def test_an_attempt_that_does_not_await_a_call_fails(app, is_async, name):
    def plain(task, run):
        if name == "app.send":
            app.send("Next", key="k")
        elif name == "app.cancel":
            app.cancel(task.id)
        else:
            run.reply("5")

    async def awaited(task, run):
        plain(task, run)
        await app.get_task(task.id)

    app.on_status(name="forgets")(awaited if is_async else plain)
    async with Harness(app, raise_errors=False) as harness:
        await harness.push(status_update("input-required", "How many?"))
        [run] = await harness.runs()
    assert (run.state, harness.sent) == ("retrying", [])
    assert f"{name} was not awaited" in run.error
    assert name.replace(".", ".sync.") in run.error


FORKING = """
import os, sys, threading
from receiver import Receiver, SetupError

app = Receiver(ledger=sys.argv[1])

def in_child(work):
    sys.stdout.flush()
    if not (pid := os.fork()):
        try:
            print(work())
        except SetupError as error:
            print(error)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def write():
    return "token" in app.sync.push_config(one_task=True)

print(write())
in_child(write)
print(write())

updates = app.sync.updates("t1")
next(updates)  # a call that is under way at the fork, and at the exit
sys.modules["receiver.sync"]._WAIT_BEFORE_FORK = 0
in_child(write)
in_child(lambda: bool(Receiver(ledger=sys.argv[1]).sync.get_task("t1")))
print(write())

def after_the_main_thread():
    threading.main_thread().join()
    print(Receiver(ledger=sys.argv[1]).sync.get_task("t1").state)

threading.Thread(target=after_the_main_thread).start()
"""


def test_a_program_may_fork_and_end_at_any_time(ledger_url):
    store(ledger_url, status("t1", "working"))
    *before, while_in_use, by_another_app, after, late = run_program(FORKING, ledger_url)
    assert (before, after, late) == (["True"] * 3, "True", "working")
    assert ("True" if "://" in ledger_url else "method 'spawn'") in while_in_use
    assert by_another_app == while_in_use


INTERRUPTED = """
import atexit, contextlib, json, os, signal, sqlite3, threading
from http.server import BaseHTTPRequestHandler, HTTPServer

atexit.register(lambda: print(state_in_ledger()))  # before the import, so that it runs last
from receiver import Receiver

def state_in_ledger():
    with contextlib.closing(sqlite3.connect("receiver.db")) as ledger:
        return ledger.execute("select state from ledger_sends").fetchone()[0]

class Agent(BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        os.kill(os.getpid(), signal.SIGINT)
        is_exiting.wait()
        task = {"id": "t1", "contextId": "c1", "status": {"state": "TASK_STATE_WORKING"}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": call["id"], "result": {"task": task}}).encode())

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass

is_exiting, agent = threading.Event(), HTTPServer(("127.0.0.1", 0), Agent)
threading.Thread(target=agent.serve_forever, daemon=True).start()
atexit.register(is_exiting.set)
with open("receiver.toml", "w") as file:
    file.write(f'[sources.default]\\nagent = "http://127.0.0.1:{agent.server_port}"')
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    Receiver().sync.send("Hello", key="k")
except KeyboardInterrupt:
    print(state_in_ledger())
"""


def test_a_send_that_ctrl_c_interrupts_gets_its_answer_before_the_exit():
    assert run_program(INTERRUPTED) == ["sending", "sent"]
