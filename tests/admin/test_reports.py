import msgspec
import pytest

from receiver import Receiver
from receiver.ledger.runs.model import RunId
from tests.opened import open_app
from tests.support import artifact, message, status


async def everything(report, **filters):
    items, before = [], None
    while True:
        page = await report(before=before, limit=2, **filters)
        items += page.items
        if (before := page.next) is None:
            return items


async def test_an_empty_ledger_has_every_state_at_zero(admin):
    summary = msgspec.to_builtins(await admin.ledger.reports.summary())
    assert len(summary["runs"]) == 8
    assert set(summary["runs"].values()) == {summary["tasks"], summary["updates"]} == {0}
    assert await admin.ledger.reports.size() > 0


async def test_the_summary_counts_runs_by_state_and_handler(admin):
    await admin.push(status("a", "working"), status("a"), status("bad"), status("no"), b"{")
    summary = await admin.ledger.reports.summary()
    assert (summary.tasks, summary.updates, summary.refused) == (3, 4, 1)
    assert {state: count for state, count in summary.runs.items() if count} == {
        "succeeded": 1,
        "failed": 1,
        "rejected": 1,
    }
    assert summary.handlers == {"refund": {"failed": 1, "rejected": 1}}
    assert summary.oldest_due_age is None


@pytest.mark.parametrize("state", [None, "succeeded", "failed"])
async def test_pages_of_runs_have_each_run_once(admin, state):
    ids = [f"{kind}-{number}" for number in range(5) for kind in ("ok", "bad")]
    await admin.push(*map(status, ids))
    wanted = {None: ids, "succeeded": ids[::2], "failed": ids[1::2]}[state]
    runs = await everything(admin.ledger.reports.runs, state=state)
    assert [run.task_id for run in runs] == wanted[::-1]


async def test_runs_of_one_task_in_one_or_every_source(admin):
    await admin.push(status("bad"), status("other"), message(taskId="bad"))
    await admin.push(status("bad"), source="billing")
    runs = await everything(admin.ledger.reports.runs, task_id="bad")
    assert [(run.source, run.handler) for run in runs] == [
        ("billing", "refund"),
        ("default", "listen"),
        ("default", "refund"),
    ]
    assert runs[0].error == "ConnectionError: the bank hung up on bad"
    assert len(await everything(admin.ledger.reports.runs, task_id="bad", source="default")) == 2
    assert len(await everything(admin.ledger.reports.runs, state="failed", handler="refund")) == 2
    assert await everything(admin.ledger.reports.runs, task_id="absent") == []
    assert [task.source for task in await admin.ledger.reports.find("bad")] == [
        "billing",
        "default",
    ]


async def test_search_takes_its_text_literally(admin):
    ids = ["50%", "500", "a_b", "axb", "it's!", "back\\slash", "nul\0", "half\ud83d"]
    await admin.push(*map(status, ids))
    await admin.push(status("plain"), ref="Order-17")
    searches = {"0%": "50%", "A_": "a_b", "'s!": "it's!", "k\\s": "back\\slash", "l\0": "nul\0"}
    for search, task_id in (searches | {"\ud83d": "half\ud83d", "order-1": "plain"}).items():
        found = await everything(admin.ledger.reports.tasks, search=search)
        assert [task.task_id for task in found] == [task_id]
    assert await everything(admin.ledger.reports.tasks, search="x" * 100_000) == []
    assert len(await everything(admin.ledger.reports.tasks)) == len(ids) + 1


async def test_search_ignores_case_beyond_ascii(admin):
    ids = ["Überweisung-1", "ΟΔΟΣ", "Straße [a-z]*?", "Перевод (7).", "Uberweisung"]
    await admin.push(*map(status, ids))
    for search, task_id in zip(
        ("üBERweisung", "οδος", "ßE [A-Z]*?", "пЕРЕВОД (7)."), ids, strict=False
    ):
        found = await everything(admin.ledger.reports.tasks, search=search)
        assert [task.task_id for task in found] == [task_id]
    for search in ("[a-y]", "ü*1", "ü.e", "^ü", "\N{GRINNING FACE}" * 100_000):
        assert await everything(admin.ledger.reports.tasks, search=search) == []


async def test_overdue_runs_leave_out_paused_handlers(ledger_url):
    app = Receiver()
    for name in ("paused", "waiting"):
        app.on_status(name=name)(lambda: None)
    async with open_app(app, ledger_url, dispatch=False, ending_grace=0) as r:
        reports = r.ledger.reports
        await r.push(status("a"))
        await r.ledger.manual.pause("paused")
        r.components.clock.advance(60)
        [run] = await everything(reports.runs, overdue=True)
        assert (run.handler, (await reports.summary()).oldest_due_age) == ("waiting", 60)
        assert await reports.run(RunId.parse(run.id)) == run
        assert await reports.run(RunId.parse("9.9.waiting")) is None
        assert await reports.count_runs(state="pending") == {"paused": 1, "waiting": 1}
        assert await reports.count_runs(state="failed") == {}
        await r.ledger.manual.pause("waiting")
        assert (await reports.summary()).oldest_due_age is None


async def test_a_timeline_has_duplicates_runs_and_failures_page_by_page(admin):
    working = status("bad", "working", at=1)
    await admin.push(working, working, artifact("bad", "text"), status("bad", at=2))
    first = await admin.ledger.reports.timeline("default", "bad", limit=2)
    assert [(update.kind, update.duplicates) for update in first.updates] == [
        ("status", 1),
        ("artifact", 0),
    ]
    rest = await admin.ledger.reports.timeline("default", "bad", after=first.next, limit=2)
    [run] = rest.updates[0].runs
    assert (rest.next, run.state) == (None, "failed")
    assert "raise ConnectionError" in run.failures[0].traceback
    assert await admin.ledger.reports.timeline("billing", "bad") is None


async def test_a_timeline_has_the_whole_text_of_an_update_that_grew(admin):
    texts = ["a long start " * 50 + "more " * number for number in range(4)]
    await admin.push(*(status("t", "working", at=n, text=text) for n, text in enumerate(texts)))
    timeline = await admin.ledger.reports.timeline("default", "t", after=2)
    assert [update.text for update in timeline.updates] == texts[2:]
    assert texts[3] in str(timeline.updates[1].payload)
    assert await admin.ledger.integrity.check() == []


async def test_traffic_falls_into_steps_without_gaps(admin):
    await admin.push(status("a"), status("a"), b"{")
    admin.components.clock.advance(3 * 3600)
    await admin.push(status("b"))
    steps = await admin.ledger.reports.traffic(steps=6, minutes=60)
    assert [step.start - steps[0].start for step in steps] == [hour * 3600 for hour in range(6)]
    assert [sum(step.accepted for step in half) for half in (steps[:4], steps[4:])] == [1, 1]
    assert sum(step.duplicate for step in steps) == sum(step.refused for step in steps) == 1
