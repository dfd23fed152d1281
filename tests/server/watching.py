"""What the tests of the sidecar's processes share: handlers, a sender, and looks at processes."""

import http.client
import itertools
import signal
import textwrap
import threading
from contextlib import closing, suppress

import psutil

from tests.server.audit import rows
from tests.support import TOKEN, encode, eventually, status

PRELUDE = """
    import asyncio, os, signal, sys, time
    from receiver import Receiver

    app = Receiver(schema="CREATE TABLE IF NOT EXISTS effects (task TEXT, version TEXT)")

    def note(*words):
        with open("ran", "a") as ran:
            ran.write(" ".join(map(str, words)) + "\\n")

    async def go(name="go"):
        while not os.path.exists(name):
            await asyncio.sleep(0.01)

    def block(name="go"):
        while not os.path.exists(name):
            time.sleep(0.01)
"""


def effects(version="v1"):
    """Handlers that write a row for each task of a `Sender`."""
    return f"""{PRELUDE}
    @app.on_status("completed", backoff=0)
    async def effect(update, run):
        run.write_on_success("INSERT INTO effects VALUES (?, ?)", [update.task_id, "{version}"])
    """


class Sender:
    """Pushes a new task up to 50 times a second, and never retries, like the official SDKs."""

    def __init__(self, port):
        self.accepted = []
        self.lost = []
        self._port = port
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._send)

    def __enter__(self):
        self._thread.start()
        self.goes_on()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def goes_on(self, count=5):
        """Wait until `count` more pushes are accepted."""
        goal = len(self.accepted) + count
        eventually(lambda: len(self.accepted) >= goal or self.lost, 60)
        assert not self.lost

    def assert_each_was_handled_once(self, ledger):
        assert not self.lost
        query = "SELECT task FROM effects WHERE task LIKE 'sent-%'"
        eventually(lambda: len(rows(ledger, query)) >= len(self.accepted), 60)
        assert sorted(task for (task,) in rows(ledger, query)) == sorted(self.accepted)

    def _send(self):
        for number in itertools.count():
            task = f"sent-{number}"
            try:
                code = self._post(encode(status(task)))
            except (OSError, http.client.HTTPException) as error:
                code = error
            if code == 202:
                self.accepted.append(task)
            else:
                self.lost.append((task, code))
            if self._stop.wait(0.02):
                return

    def _post(self, body):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request("POST", "/push", body, {"Authorization": f"Bearer {TOKEN}"})
            with connection.getresponse() as answer:
                return answer.status


def write_handlers(sidecar, text):
    (sidecar.folder / "handlers.py").write_text(textwrap.dedent(text))


def worker_pids(sidecar):
    return {child.pid for child in psutil.Process(sidecar.process.pid).children()}


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def reload(sidecar):
    """Send SIGHUP, and return the error of that reload, or None."""
    failed, finished = (len(sidecar.events(f"reload.{end}")) for end in ("failed", "finished"))
    sidecar.process.send_signal(signal.SIGHUP)
    (event,) = eventually(
        lambda: (
            sidecar.events("reload.failed")[failed:] + sidecar.events("reload.finished")[finished:]
        ),
        60,
    )
    return event.get("error")


def outcomes(ledger, handler=None):
    """Each task's run, as its state and the number of its last attempt."""
    query = (
        "SELECT t.task_id, r.state, r.attempt, r.handler FROM ledger_runs r"
        " JOIN ledger_tasks t ON t.number = r.task"
    )
    return {row[0]: row[1:3] for row in rows(ledger, query) if handler in (None, row[3])}
