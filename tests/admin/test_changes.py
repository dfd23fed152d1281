"""Retrying, discarding, pausing and dismissing, as a browser without JavaScript does them."""

import json

import pytest

from receiver import Receiver, RetryLater
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.labels import TaskLabels
from tests.admin.client import open_admin
from tests.server.forked import forked_cli
from tests.support import NO_HANDLERS, status

WARNING = "This may repeat an effect"


async def test_one_run_is_retried_and_the_rest_discarded(admin):
    await admin.push(status("bad-1"), status("bad-2"), status("bad-3"), status("no"))
    run = await admin.run_id("bad-1")
    page = await admin.submit("/runs/retry", id=run, back="/runs?state=failed")
    assert (page.url.path, page.url.params["state"]) == ("/runs", "failed")
    await admin.drain()
    assert (
        "Retried the run of refund for the task bad-1 . It is now succeeded"
        in (await admin.page(page.url)).words
    )

    page = await admin.submit("/runs/discard", state="failed", back="//example.com")
    assert page.url == admin.base_url.join("/runs?did=discard.2")
    assert "Discarded 2 runs" in page.words
    assert "Nothing was done" in (await admin.submit("/runs/discard", id=run)).words
    assert await admin.states() == {
        "bad-1": "succeeded",
        "bad-2": "discarded",
        "bad-3": "discarded",
        "no": "rejected",
    }


@pytest.mark.parametrize("state", ["held", "rejected", "discarded"])
@pytest.mark.parametrize("many", [False, True], ids=["one", "many"])
async def test_a_retry_that_may_repeat_a_payment_warns_first(admin, state, many):
    task_id = "no-1" if state == "rejected" else "t1"
    await admin.push(status(task_id, "canceled"))
    run = await admin.run_id(task_id)
    if state == "discarded":
        await admin.submit("/runs/discard", id=run)

    question = await admin.submit("/runs/retry", **{"state": state} if many else {"id": run})
    await admin.drain()
    assert f"Retry 1 {state} run? 1 run of pay" in question.words
    assert WARNING in question.words
    assert admin.payments == [task_id]

    for _ in range(2):  # the form is sent again after the run has failed again
        await admin.confirm(question)
        await admin.drain()
        assert admin.payments == [task_id, task_id]


async def test_a_retry_warns_if_no_process_has_the_handler(ledger_url):
    async with open_admin(ledger_url) as admin:
        await admin.push(status("bad"))
    other = Receiver(name="shop")
    other.on_message(name="other")(lambda: None)
    async with open_admin(ledger_url, other) as admin:
        assert WARNING in (await admin.submit("/runs/retry", id=await admin.run_id("bad"))).words


async def test_a_run_that_will_be_tried_again_anyway_is_retried_without_a_question(ledger_url):
    app = Receiver()

    @app.on_status("completed", at_most_once=True)
    async def pay(run):
        if run.attempt == 1:
            raise RetryLater(3600)

    async with open_admin(ledger_url, app) as admin:
        await admin.push(status("t1"))
        assert await admin.states() == {"t1": "retrying"}
        await admin.submit("/runs/retry", id=await admin.run_id("t1"))
        await admin.drain()
        assert await admin.states() == {"t1": "succeeded"}


async def test_a_discarded_run_that_never_started_is_asked_about_without_a_warning(admin):
    await admin.submit("/handlers/pause", handler="pay")
    await admin.push(status("t1", "canceled"))
    run = await admin.run_id("t1")
    await admin.submit("/runs/discard", id=run)
    question = await admin.submit("/runs/retry", id=run)
    assert "Retry 1 discarded run?" in question.words
    assert WARNING not in question.words


async def test_a_confirmation_names_handlers_and_counts_and_covers_no_later_run(admin):
    await admin.push(status("no-1"), status("no-2"), status("no-3", "canceled"))
    question = await admin.page("/runs/confirm", action="discard", state="rejected")
    assert "Discard 3 rejected runs? 1 run of pay 2 runs of refund" in question.words
    await admin.push(status("no-4"))
    assert "Discarded 3 runs" in (await admin.confirm(question)).words
    assert (await admin.states())["no-4"] == "rejected"
    nothing = await admin.page("/runs/confirm", action="retry", state="held")
    assert "Nothing to retry" in nothing.words


async def test_a_discard_that_is_sent_twice_says_that_the_run_is_discarded(admin):
    await admin.push(status("bad"))
    for outcome in ("Discarded the run", "Nothing was done"):
        page = await admin.submit("/runs/discard", id=await admin.run_id("bad"))
        assert outcome in page.words
        assert "It is now discarded" in page.words


async def test_a_paused_handlers_runs_wait_until_it_is_resumed(ledger_url):
    app = Receiver()
    app.on_status("completed", name="mail", concurrency=2, rate="50/s")(lambda: None)
    async with open_admin(ledger_url, app) as admin:
        page = await admin.submit("/handlers/pause", handler="mail")
        assert "mail paused 2 50/s 0 0 0" in page.words
        await admin.push(status("t1"))
        admin.ledger.clock.advance(600)
        overview = (await admin.page("/")).words
        assert "paused mail has 1 run waiting" in overview
        assert "has been due" not in overview
        assert "pending handler paused" in (await admin.page("/runs")).words
        assert (await admin.metrics())["receiver_handler_paused", "mail"] == 1

        assert "mail active" in (await admin.submit("/handlers/resume", handler="mail")).words
        await admin.drain()
        assert await admin.states() == {"t1": "succeeded"}


async def test_a_refused_body_is_downloaded_mended_replayed_and_dismissed(admin, tmp_path):
    broken = status("t1", "working")
    broken["statusUpdate"]["taskId"] = ["t1"]
    token = await admin.ledger.tokens.issue("billing", labels=TaskLabels(ref="order-17"))
    await admin.push(broken, source="billing", token=token_hash(token))
    answer = await admin.get(*(await admin.page("/refused")).links("Download"))
    assert answer.headers["X-Content-Type-Options"] == "nosniff"

    (tmp_path / "receiver.toml").write_text('[sources.billing]\ntokens = ["billing-token"]\n')
    (tmp_path / "handlers.py").write_text(NO_HANDLERS)
    options = {"cwd": tmp_path, "env": {"RECEIVER_LEDGER": admin.context.settings.ledger}}
    forked_cli("refused", "--out", "bodies", **options)
    [written] = (tmp_path / "bodies").iterdir()
    assert answer.content == written.read_bytes()
    assert answer.headers["Content-Disposition"] == f'attachment; filename="{written.name}"'

    mended = answer.json()
    mended["body"]["statusUpdate"]["taskId"] = "t1"
    done = forked_cli("replay", "-", input=json.dumps(mended), **options)
    assert done.returncode == 0, done.stderr
    [task] = (await admin.ledger.reports.tasks()).items
    assert (task.source, task.ref) == ("billing", "order-17")

    question = await admin.page("/refused/confirm", number=1)
    assert "Dismiss 1 refused body? 1 body from billing" in question.words
    assert "Dismissed 1 body" in (await admin.confirm(question)).words
    assert "Nothing needs attention" in (await admin.page("/")).words


@pytest.mark.parametrize("query", [{"number": 1}, {}], ids=["one", "all"])
async def test_dismissing_never_deletes_a_body_that_came_later(admin, query):
    await admin.push(b"[1]")
    question = await admin.page("/refused/confirm", **query)
    await admin.confirm(question)
    await admin.push(b"[2]")  # it may get the same number
    assert "Already dismissed" in (await admin.confirm(question)).words
    assert (await admin.ledger.reports.summary()).refused == 1
