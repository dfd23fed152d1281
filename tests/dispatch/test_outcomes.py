"""Each run state, and what a redelivery and an operator do to it."""

import asyncio
import re
import time
from decimal import Decimal

import pytest

from receiver import Receiver, Reject, RetryLater
from receiver.ledger.runs.manual import Selection
from receiver.ledger.runs.model import retry_delay
from receiver.ledger.runs.transitions import hold_after_restore
from tests.bench import statements
from tests.opened import open_app
from tests.support import ROOT, status, until


def raising(*errors, **options):
    """An app whose handler raises these in turn, and then succeeds."""
    app, left = Receiver(), list(errors)

    @app.on_status(**options)
    async def work():
        if left:
            raise left.pop(0)

    return app


@pytest.mark.parametrize(
    ("errors", "options", "state", "outcome", "woken", "retried"),
    [
        ([], {}, "succeeded", "succeeded", False, False),
        ([ValueError()], {}, "retrying", "pending", True, True),
        ([ValueError()], {"max_attempts": 1}, "failed", "failed", True, True),
        ([Reject("no")], {}, "rejected", "failed", False, True),
        ([ValueError()], {"at_most_once": True}, "held", "failed", False, True),
        ([SystemExit(3)], {"max_attempts": 1}, "failed", "failed", True, True),
        ([asyncio.CancelledError()], {}, "retrying", "pending", True, True),
    ],
)
async def test_what_a_redelivery_and_a_retry_do(
    ledger_url, errors, options, state, outcome, woken, retried
):
    async with open_app(raising(*errors * 2, **options), ledger_url) as r:
        await r.handle(status("again"))
        await r.handle(status("retry"))
        assert r.states() == [state, state]

        assert (await r.handle(status("again"))).outcome == outcome
        assert r.states()[2:] == ["succeeded"] * woken

        mended = await r.ledger.manual.retry(Selection(task_id="retry"))
        await r.drain()
        assert (mended.changed, mended.skipped) == (retried, {} if retried else {state: 1})
        assert r.states()[2:] == ["succeeded"] * (woken + retried)


async def test_redeliveries_use_up_no_attempts_and_give_a_failed_run_one_more(ledger_url):
    async with open_app(raising(*[ValueError()] * 9, max_attempts=2), ledger_url) as r:
        for _ in range(3):
            await r.handle(status())
        await r.advance(3600)
        await r.handle(status())
        await r.advance(3600)
        assert r.states() == ["retrying"] * 3 + ["failed"] * 2

        await r.ledger.manual.retry(Selection(state="failed"))
        await r.drain()
        await r.advance(3600)
        assert r.states()[5:] == ["retrying", "failed"]
        assert [each.attempt for each in r.finished] == [1, 2, 3, 4, 5, 6, 7]


async def test_retry_later_waits_as_told_and_uses_no_attempt(ledger_url):
    async with open_app(
        raising(RetryLater(60), RetryLater(Decimal(60)), max_attempts=1), ledger_url
    ) as r:
        await r.handle(status())
        await r.advance(59)
        assert r.states() == ["retrying"]
        await r.advance(1)
        await r.advance(60)
        assert r.states() == ["retrying", "retrying", "succeeded"]


def test_the_longest_postponement_is_still_a_date():
    assert time.gmtime(RetryLater(1e300).seconds).tm_year == 2069


async def test_a_run_that_is_due_again_at_once_lets_other_handlers_go(ledger_url):
    app, done = Receiver(), []

    @app.on_status()
    async def waits_for_the_other(run):
        r.components.clock.advance(0.001)
        if not done and run.attempt < 5:
            raise RetryLater(0)

    app.on_status(name="other")(lambda: done.append(True))
    async with open_app(app, ledger_url) as r:
        await r.handle(status())
    assert r.states() == ["retrying", "succeeded", "succeeded"]


def test_delays_double_up_to_an_hour():
    assert [retry_delay(1, n, 0) for n in (1, 2, 3, 12, 13, 10**6)] == [1, 2, 4, 2048, 3600, 3600]
    assert retry_delay(8, 1, 1) == 6


async def test_a_timeout_is_a_failed_attempt(ledger_url):
    app = Receiver()

    @app.on_status(timeout=0.01)
    async def hang():
        await asyncio.Event().wait()

    async with open_app(app, ledger_url) as r:
        await r.handle(status())
    assert r.states() == ["retrying"]
    assert str(r.finished[0].error) == "it ran for more than 0.01 s"


async def test_discarding_lets_the_next_run_go_and_a_forced_retry_keeps_the_order(ledger_url):
    async with open_app(raising(ValueError()), ledger_url) as r:
        await r.handle(status(state="working"))
        await r.handle(status())
        await r.ledger.manual.discard(Selection(ids=[r.finished[0].run]))
        assert (await r.handle(status(state="working"))).outcome == "succeeded"
        assert await r.counts() == {"discarded": 1, "succeeded": 1}

        await r.ledger.manual.retry(Selection(handler="work"), force=True)
        await r.drain()
        assert [each.run.seq for each in r.finished] == [1, 2, 1, 2]


async def test_backfill_adds_only_the_missing_runs(ledger_url):
    async with open_app(Receiver(), ledger_url) as r:
        await r.handle(status("old"))
        await r.advance(100)
        await r.handle(status("new"))
        clock = r.components.clock
    app = raising()
    async with open_app(app, ledger_url, clock=clock) as r:
        subscription = app.handlers["work"].policy
        added = [
            await r.ledger.manual.backfill(subscription, since)
            for since in (clock.now(), None, None)
        ]
        await r.drain()
        assert ([each.runs for each in added], await r.counts()) == ([1, 1, 0], {"succeeded": 2})


async def test_only_the_last_50_failures_are_kept(ledger_url):
    async with open_app(
        raising(*[ValueError("\x00")] * 55, backoff=0, max_attempts=55), ledger_url
    ) as r:
        await r.handle(status())
        timeline = await r.ledger.reports.timeline("default", "t1")
    (run,) = timeline.updates[0].runs
    assert sorted(each.attempt for each in run.failures) == list(range(6, 56))
    assert "Traceback" in run.failures[0].traceback


async def test_run_keys_differ_by_handler_and_are_the_same_in_a_fresh_ledger(ledger_url, tmp_path):
    app, keys = Receiver(), []
    for name in "ab":
        app.on_status(name=name)(lambda run: keys.append(run.key))
    async with open_app(app, ledger_url) as r:
        await r.handle(status("other"))
        await r.handle(status())
    async with open_app(app, str(tmp_path / "fresh.db")) as r:
        await r.handle(status())
    assert len(set(keys)) == 4
    assert keys[4:] == keys[2:4]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("INSERT INTO tasks VALUES ('t1', '?')", "nique|NIQUE"),
        ("INSERT INTO nowhere VALUES (1)", "nowhere"),
        ("/* done */ commit", "refused"),
        ("SAVEPOINT s", "refused"),
        ("PRAGMA synchronous = OFF", "refused"),
        ("ATTACH ':memory:' AS other", "refused"),
        ("SELECT 1; COMMIT", "one statement|multiple commands"),
    ],
)
async def test_a_bad_statement_fails_its_attempt_and_undoes_its_other_writes(
    ledger_url, sql, cause
):
    app = Receiver(schema="CREATE TABLE IF NOT EXISTS tasks (id TEXT PRIMARY KEY, note TEXT);")

    @app.on_status()
    async def write(update, run):
        run.write_on_success("INSERT INTO tasks VALUES (?, ':x?')", [update.task_id])
        run.write_on_success("UPDATE tasks SET note = :id WHERE id = :id", {"id": update.task_id})
        if update.task_id == "t1" and run.attempt == 1:
            run.write_on_success(sql)

    async with open_app(app, ledger_url) as r:
        await asyncio.gather(*(r.push(status(f"t{n}")) for n in range(3)))
        await r.drain()
        assert await r.counts() == {"succeeded": 2, "retrying": 1}
        with pytest.raises(Exception, match=cause):
            raise next(each.error for each in r.finished if each.error)
        await r.advance(1)  # its first insert would now collide, had it been kept
        assert await r.counts() == {"succeeded": 3}


async def test_a_delivery_waits_for_few_slow_effects(postgres_url):
    app, go, started = Receiver(), asyncio.Event(), []

    @app.on_status("working")
    async def effect(run):
        started.append(run)
        await go.wait()
        run.write_on_success("SELECT pg_sleep(0.3)")

    async with open_app(app, postgres_url) as r:
        await asyncio.gather(*(r.push(status(f"t{n}", "working")) for n in range(8)))
        await until(lambda: len(started) == 8)
        go.set()
        await until(lambda: r.finished)
        await r.push(status("meanwhile"))
        assert len(r.finished) < 8
        await r.drain()
        assert r.states() == ["succeeded"] * 8


async def test_mending_reports_the_runs_that_are_under_way(ledger_url):
    app, go = Receiver(), asyncio.Event()
    app.on_status(name="slow")(go.wait)
    async with open_app(app, ledger_url) as r:
        await r.push(status())
        await until(lambda: r.has_runs(running=1))
        mended = await r.ledger.manual.discard(Selection(handler="slow"))
        go.set()
    assert (mended.changed, mended.skipped) == (0, {"running": 1})


async def test_write_on_success_reaches_a_full_text_table(tmp_path):
    app = Receiver(schema="CREATE VIRTUAL TABLE IF NOT EXISTS notes USING fts5(body)")

    @app.on_status()
    async def index(run):
        run.write_on_success("INSERT INTO notes VALUES (?)", ["text"])

    for task in ("first start", "second start"):
        async with open_app(app, str(tmp_path / "a.db")) as r:
            await r.handle(status(task))
        assert r.states() == ["succeeded"]


async def test_after_a_restore_at_most_once_runs_of_unfinished_tasks_are_held(ledger_url):
    app, paid = Receiver(), []
    app.on_status("completed", name="pay", at_most_once=True)(lambda task: paid.append(task.id))
    app.on_status("completed", name="repeatable")(lambda: None)
    async with open_app(app, ledger_url, dispatch=False) as r:
        await r.push(status("unfinished", "working"))
        await r.push(status("waiting"))
        await r.ledger.db.write(hold_after_restore)
    async with open_app(app, ledger_url) as r:
        await r.handle(status("unfinished"))
        await r.handle(status("new"))
        assert (paid, await r.counts()) == (["new"], {"held": 2, "succeeded": 4})
        assert all("restored" in each.error_text for each in r.finished if each.state == "held")
        await r.ledger.manual.retry(Selection(task_id="waiting"))
        await r.drain()
    assert paid == ["new", "waiting"]


async def test_a_lone_push_and_its_outcome_take_at_most_ten_statements(tmp_path):
    for names in await statements.of_lone_pushes(tmp_path / "a.db"):
        assert "finish_attempts" in names
        assert len(names) <= 10, names


def test_one_file_changes_runs():
    changes = re.compile(r"(INSERT INTO|UPDATE|DELETE FROM)\s+ledger_runs\b")
    files = [*(ROOT / "receiver").rglob("*.sql"), *(ROOT / "receiver").rglob("*.py")]
    assert [path.name for path in files if changes.search(path.read_text())] == ["transitions.sql"]
