import httpx
import pytest
from msgspec.structs import replace

from receiver import logs
from receiver.admin import metrics
from receiver.settings import Source
from tests.admin.client import open_admin, samples
from tests.support import eventually, status

HANDLERS = """
from receiver import Receiver

app = Receiver()

@app.on_status("completed", max_attempts=1)
async def refund(update):
    assert update.task_id != "senders-bad-task"
"""


def test_a_sidecar_reports_what_it_did(forked, ledger_url):
    served = forked(HANDLERS, ledger=ledger_url)
    for payload in (
        status("senders-task"),
        status("senders-task"),
        status("senders-bad-task"),
        b"{",
    ):
        served.push(payload)
    served.push(status(), token="senders-token")
    served.push(status(), source="senders-source")

    def scrape():
        return httpx.get(f"{served.admin_url}/metrics", trust_env=False)

    for outcome in ("failed", "succeeded"):
        eventually(lambda key=("receiver_runs_total", "refund", outcome): samples(scrape())[key])
    answer = scrape()
    found = samples(answer)
    expected = {
        ("receiver_deliveries_total", "accepted", "default"): 2,
        ("receiver_deliveries_total", "duplicate", "default"): 1,
        ("receiver_deliveries_total", "invalid", "default"): 1,
        ("receiver_deliveries_total", "conflict", "default"): 0,
        ("receiver_answers_total", "401"): 1,
        ("receiver_answers_total", "404"): 1,
        ("receiver_answer_seconds_count",): 6,
        ("receiver_answer_seconds_bucket", "+Inf"): 6,
        ("receiver_handler_seconds_count", "refund"): 2,
        ("receiver_ledger_runs", "failed"): 1,
        ("receiver_backlog_runs",): 0,
        ("receiver_dispatching",): 1,
        ("receiver_runs_total", "refund", "held"): 0,
        ("receiver_workers", "ready"): 1,
        ("receiver_worker_restarts_total",): 0,
        ("receiver_log_lines_dropped_total",): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["receiver_ledger_bytes",] > 0
    assert "senders" not in answer.text
    assert "_created" not in answer.text
    assert served.http.get("/metrics").status_code == 404


async def test_each_refusal_has_a_series_for_an_alert_to_start_from(admin):
    found = await admin.metrics()
    for code in (400, 401, 403, 404, 408, 409, 413, 415, 422, 429, 500, 503):
        assert found["receiver_answers_total", str(code)] == 0


async def test_a_source_that_a_reload_adds_gets_its_series(admin):
    admin.context.settings = replace(admin.context.settings, sources={"new": Source()})
    assert (await admin.metrics())["receiver_deliveries_total", "invalid", "new"] == 0


async def test_a_scrape_answers_while_the_database_hangs(postgres_url, monkeypatch):
    asyncpg = pytest.importorskip("asyncpg")
    async with open_admin(postgres_url, dispatch=False) as admin:
        blocker = await asyncpg.connect(postgres_url)
        try:
            await blocker.execute("BEGIN; LOCK TABLE a2a_receiver.ledger_runs")
            with monkeypatch.context() as patched:
                patched.setattr(metrics, "LEDGER_TIMEOUT", 0.2)
                found = await admin.metrics()
        finally:
            await blocker.close()
        assert (found["receiver_ledger_readable",], found["receiver_spool_pushes",]) == (0, 0)
        assert (await admin.metrics())["receiver_ledger_readable",] == 1


async def test_dropped_log_lines_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "dropped_lines", lambda: 7)
    async with open_admin(tmp_path / "receiver.db") as admin:
        assert (await admin.metrics())["receiver_log_lines_dropped_total",] == 7
