import httpx
from prometheus_client.parser import text_string_to_metric_families

from receiver import Receiver
from receiver.settings import Settings
from tests.admin.conftest import Admin
from tests.support import encode, eventually, status

HANDLERS = """
from receiver import Receiver

app = Receiver()

@app.on_status("completed", max_attempts=1)
async def refund(update):
    assert update.task_id != "senders-bad-task"
"""


def samples(answer):
    assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(answer.text)
        for sample in family.samples
    }


def test_a_sidecar_reports_what_it_did(sidecar, ledger_url):
    served = sidecar(HANDLERS, ledger=ledger_url)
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
    }
    assert {key: found[key] for key in expected} == expected
    assert found["receiver_ledger_bytes",] > 0
    assert "senders" not in answer.text
    assert served.http.get("/metrics").status_code == 404


async def test_a_backlog_shows_with_its_age(ledger_url):
    app = Receiver()
    app.on_status("completed", name="refund")(lambda: None)
    async with app.open(Settings(ledger=ledger_url)) as components, Admin(components) as admin:
        await components.intake.receive(encode(status()), source="default")
        components.clock.advance(600)
        found = samples(await admin.get("/metrics"))
        assert (found["receiver_backlog_runs",], found["receiver_dispatching",]) == (1, 0)
        assert found["receiver_backlog_oldest_seconds",] >= 600
        assert "A run has been due for 10 min" in await admin.page("/")


async def test_without_the_database_metrics_answer_and_pages_say_why(postgres, postgres_url):
    async with (
        Receiver().open(Settings(ledger=postgres_url)) as components,
        Admin(components) as admin,
    ):
        postgres.stop()
        try:
            found = samples(await admin.get("/metrics"))
            page = await admin.get("/", headers={"Accept": "text/html"})
        finally:
            postgres.start()
        assert found["receiver_ledger_readable",] == 0
        assert ("receiver_backlog_runs",) not in found
        assert page.status_code == 503
        assert "Service Unavailable" in page.text


def test_each_refusal_has_a_series_for_an_alert_to_start_from(sidecar):
    found = samples(httpx.get(f"{sidecar().admin_url}/metrics", trust_env=False))
    for code in (400, 401, 403, 404, 408, 409, 413, 422, 429, 500, 503):
        assert found["receiver_answers_total", str(code)] == 0
