"""What the dashboard and the metrics say of backlogs, agents, workers, reloads and outages."""

import html
import json
import re
import shlex
import signal
import subprocess

import httpx

from receiver import Receiver
from receiver.admin.context import WorkersStatus, WorkerStatus
from tests.admin.client import Page, open_admin, samples
from tests.support import Sidecar, cli, environment, eventually, free_port, status


def fetch(served, path):
    headers = {"Accept": "text/html"}
    return httpx.get(served.admin_url + path, headers=headers, trust_env=False, timeout=60)


async def test_the_link_for_an_overdue_run_lists_it_whatever_its_state(ledger_url):
    app = Receiver()
    app.on_status("completed", name="refund", backoff=30)(lambda: 1 / 0)
    async with open_admin(ledger_url, app) as admin:
        await admin.push(status("again"))
    async with open_admin(ledger_url, app, dispatch=False) as admin:
        assert "No run matches" in (await admin.page("/runs", overdue=1)).words
        admin.ledger.clock.advance(660)
        [link] = (await admin.page("/")).links("A run has been due for 10 min")
        assert "again refund retrying" in (await admin.page(link)).words
        found = await admin.metrics()
        assert (found["receiver_backlog_runs",], found["receiver_dispatching",]) == (1, 0)
        assert found["receiver_backlog_oldest_seconds",] >= 600


async def test_stuck_workers_and_one_that_cannot_start_need_attention(tmp_path):
    async with open_admin(tmp_path / "receiver.db") as admin:
        now = admin.ledger.clock.now()
        workers = [
            WorkerStatus(pid=41, state="stuck", attempts=3, started_at=now - 7200),
            WorkerStatus(pid=42, state="ready", attempts=1, started_at=now - 90, spare=True),
        ]
        reported = WorkersStatus(workers=workers, restarts=2, start_error="ImportError: <shop>")
        admin.context.workers = lambda: reported
        overview = (await admin.page("/")).words
        assert "A worker cannot start ImportError: <shop> stuck Worker 41" in overview
        assert "Workers 1 ready, 1 stuck, 2 restarts" in overview
        assert "41 stuck 3 2 h ago 42 spare ready 1" in (await admin.page("/handlers")).words
        found = await admin.metrics()
        assert (found["receiver_workers", "stuck"], found["receiver_workers", "draining"]) == (1, 0)
        assert found["receiver_worker_restarts_total",] == 2


def test_a_failed_reload_shows_with_its_reason_until_one_succeeds(forked):
    served = forked()
    assert "Workers 1 ready Last reload none Spool empty" in Page(fetch(served, "/")).words
    handlers = served.folder / "handlers.py"
    good = handlers.read_text()

    def reload(code, failed):
        handlers.write_text(code)
        served.process.send_signal(signal.SIGHUP)
        eventually(
            lambda: samples(fetch(served, "/metrics"))["receiver_last_reload_failed",] == failed
        )
        return Page(fetch(served, "/")).words

    overview = reload("raise RuntimeError('the tax table is missing')", failed=True)
    assert "The previous code and settings are still in use" in overview
    assert "the tax table is missing" in overview
    overview = reload(good + "app.on_status('completed', name='added')(lambda: None)", failed=False)
    assert "Nothing needs attention" in overview
    assert "added active" in Page(fetch(served, "/handlers")).words
    assert samples(fetch(served, "/metrics"))["receiver_last_reload_timestamp_seconds",] > 0


def test_in_an_outage_the_page_and_the_metrics_show_the_spool(forked, postgres, postgres_url):
    served = forked(ledger=postgres_url)
    postgres.stop()
    try:
        assert served.push(status()).status_code == 202
        found, answer = samples(fetch(served, "/metrics")), fetch(served, "/")
    finally:
        postgres.start()
    assert (found["receiver_ledger_readable",], found["receiver_spool_pushes",]) == (0, 1)
    assert 0 < found["receiver_spool_bytes",] < found["receiver_spool_limit_bytes",]
    assert ("receiver_backlog_runs",) not in found
    assert answer.status_code == 503
    assert "The spool keeps 1 push until the ledger is back" in Page(answer).words
    eventually(lambda: "Spool empty" in Page(fetch(served, "/")).words)


def test_the_empty_overview_suggests_commands_that_push_and_print_this_sidecars_url(tmp_path):
    port = free_port()
    served = Sidecar(tmp_path, env={"RECEIVER_PORT": None}, args=["--port", port])
    served.http.base_url = f"http://127.0.0.1:{port}"
    with served:
        sample, command = re.findall("(?s)<pre>(.*?)</pre>", fetch(served, "/").text)
        shell = ["sh", "-c", html.unescape(sample)]
        subprocess.run(shell, cwd=tmp_path, env=environment(served.env), check=True)
        assert served.json("status")["tasks"] == 1
    words = shlex.split(html.unescape(command))
    variables = dict(word.split("=", 1) for word in words if word.startswith("RECEIVER_"))
    printed = cli(words[-1], cwd=tmp_path, env=variables)
    assert json.loads(printed.stdout)["url"] == f"http://127.0.0.1:{port}/push"
