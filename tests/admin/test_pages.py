import html
import re

import pytest

from receiver import Receiver
from receiver.admin import chart
from receiver.ledger.report_rows import Traffic
from receiver.replay.feed import replay
from receiver.replay.files import read_paths
from receiver.settings import Settings
from tests.admin.conftest import Admin, open_admin
from tests.support import DATA, artifact, message, snapshot, status

LISTS = ["/", "/?span=24h", "/?span=7d", "/tasks", "/runs", "/refused"]


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def links(page, text):
    return [html.unescape(href) for href in re.findall(rf'href="([^"]*)">{text}<', page)]


async def states(admin):
    return {run.task_id: run.state for run in (await admin.ledger.reports.runs()).items}


async def test_an_empty_ledger_has_every_page(admin):
    pages = [await admin.page(path) for path in LISTS]
    assert "Nothing needs attention" in pages[0]
    assert all("No " in page for page in pages)


async def test_the_overview_counts_and_says_what_needs_attention(admin):
    await admin.push(status("ok"), status("ok"), status("bad"), status("no"), b"[]")
    overview = words(await admin.page("/"))
    assert "Tasks 3 Updates 3 Runs succeeded 1 Backlog 0 Runs stopped 2" in overview
    assert "New 3 Duplicate 1 Refused 1" in overview
    assert "failed 1 run of refund" in overview
    assert "rejected 1 run of refund" in overview
    assert "refused 1 body" in overview


async def test_orphaned_runs_waiting_retries_and_gone_tasks_need_attention(ledger_url):
    earlier = Receiver()
    earlier.on_status("working", name="renamed", backoff=3600)(lambda: 1 / 0)
    settings = Settings(ledger=ledger_url)
    async with earlier.open(settings, dispatch=True) as components, Admin(components) as admin:
        await admin.push(status("lost", "working"), status("other", "submitted"))
    async with open_admin(ledger_url) as admin:
        await admin.ledger.following.mark_gone("default", "lost")
        overview = await admin.page("/")
        assert "retrying 1 run of renamed" in words(overview)
        assert "no handler 1 run of renamed" in words(overview)
        assert "next in" in await admin.page("/runs", handler="renamed")
        gone = await admin.page(*links(overview, "1 task"))
        assert not links(gone, "other")
        assert "does not know this task" in await admin.page(*links(gone, "lost"))


async def test_every_recorded_task_has_a_page(admin):
    async for _ in replay(
        admin.components.settings,
        admin.components.intake,
        read_paths(sorted(DATA.glob("*/*.jsonl"))),
    ):
        pass
    tasks = (await admin.ledger.reports.tasks(limit=1000)).items
    assert len(tasks) > 30
    for task in tasks:
        assert task.task_id in await admin.page(f"/tasks/{task.number}")


async def test_a_task_is_found_by_ref_and_shows_its_story(admin):
    chunks = artifact("bad", "Hello, "), artifact("bad", "world", append=True, last=True)
    await admin.push(*chunks, status("bad", at=5), ref="order-17")
    await admin.push(status("bad", "working", at=1), status("bad", "working", at=1), status("x"))
    found = await admin.page("/tasks", q=" order-17 ")
    assert not links(found, "x")
    [path] = links(found, "bad")
    page = words(await admin.page(path))
    assert "Hello, world" in page
    assert "working 1 duplicate stale" in page
    assert "Traceback (most recent call last)" in page
    assert "ConnectionError: the bank hung up on bad" in page
    assert (await admin.get(f"{path}/json")).json()["id"] == "bad"


async def test_a_whole_id_leads_to_its_task_unless_two_sources_have_it(admin):
    await admin.push(status("t1"), status("t10"), status("t/2"))
    await admin.push(status("t/2"), source="billing")
    [path] = links(await admin.page("/tasks"), "t1")
    for wanted, target in {"t1": path, "t": "/tasks?q=t", "t/2": "/tasks?q=t%2F2"}.items():
        assert (await admin.get("/find", params={"q": wanted})).headers["Location"] == target


async def test_a_message_without_a_task_shows_its_traceback(admin):
    await admin.push(message(text="lost words"))
    [path] = links(await admin.page("/runs", state="failed"), r"\(a message\)")
    assert "ValueError: lost words" in await admin.page(path)


async def test_a_pruned_task_says_so(admin):
    await admin.push(artifact("ok", "private"), status("ok"))
    admin.components.clock.advance(8 * 86400)
    await admin.ledger.retention.prune(admin.components.settings)
    [path] = links(await admin.page("/tasks"), "ok")
    page = await admin.page(path)
    assert "payloads are pruned" in page
    assert "private" not in page


async def test_long_lists_and_timelines_are_paged(admin):
    await admin.push(*(status(f"ok-{number}") for number in range(60)))
    for path in ("/tasks?q=ok", "/runs?state=succeeded"):
        first = await admin.page(path)
        second = await admin.page(*links(first, "Older"))
        assert [len(links(page, r"ok-\d+")) for page in (first, second)] == [50, 10]
        assert not links(second, "Older")

    await admin.push(*(status("bad", "working", at=at) for at in range(60)), status("bad"))
    [failure] = links(await admin.page("/runs", state="failed"), "bad")
    later = await admin.page(failure)
    assert "the bank hung up" in later
    assert "the bank hung up" not in await admin.page(*links(later, "Earlier"))


async def test_payload_text_stays_text_on_every_page(admin):
    odd = "bad\"'><script>alert(1)</script>{{7*7}}\0\x1b[2J\u202e\ud83d"
    parts = [
        {"text": odd},
        {"data": {odd: odd}},
        {"raw": "AAAA", "filename": odd, "mediaType": odd},
        {"url": "javascript:alert(1)"},
        {"url": " JaVaScRiPt:alert(1)//https://"},
        {"url": "data:text/html,<script>alert(1)</script>"},
        {"url": 'https://example.com/a"onclick="x'},
    ]
    task = snapshot(odd, text=odd, metadata={odd: odd}, contextId=odd)
    task["task"]["artifacts"] = [{"artifactId": odd, "name": odd, "parts": parts}]
    task["task"]["history"] = [{"messageId": odd, "role": "ROLE_USER", "parts": parts}]
    await admin.push(task, ref=odd)
    await admin.push({"statusUpdate": odd}, sender_key=odd)
    [row] = (await admin.ledger.reports.tasks()).items
    echoes = ["/tasks?q=%22><script>alert(1)%00", "/runs?handler=%22><script>alert(1)%00"]
    for path in [*LISTS, *echoes, f"/tasks/{row.number}"]:
        page = await admin.page(path)
        assert "<script>alert" not in page
        assert not re.search("[\0\x1b\u202e]", page)
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{7*7}}\\u0000\\u001b[2J\\u202e\\ud83d" in page
    assert set(re.findall(r'(?:href|src)="([^/][^"]*)"', page)) == {
        "https://example.com/a&#34;onclick=&#34;x"
    }


async def test_a_huge_artifact_is_cut_on_its_page_and_whole_in_its_json(admin):
    huge = artifact("ok", "x" * 10**6)
    huge["artifactUpdate"]["artifact"]["parts"].append({"data": {"rows": [True] * 10**5}})
    await admin.push(huge)
    [path] = links(await admin.page("/tasks"), "ok")
    page = await admin.page(path)
    assert "(995,000 more)" in page
    assert len(page) < 50_000
    whole = (await admin.get(f"{path}/json")).json()
    assert whole["artifacts"] == [huge["artifactUpdate"]["artifact"]]


async def test_a_refused_body_is_a_download_of_its_bytes(admin):
    await admin.push(b"<script>\xff")
    answer = await admin.get(*links(await admin.page("/refused"), "Download"))
    assert answer.content == b"<script>\xff"
    assert answer.headers["Content-Disposition"].startswith("attachment")
    assert answer.headers["X-Content-Type-Options"] == "nosniff"


async def test_one_run_is_retried_and_the_rest_discarded(admin):
    await admin.push(status("bad-1"), status("bad-2"), status("bad-3"), status("no"))
    [run] = (await admin.ledger.reports.runs(task_id="bad-1")).items
    answer = await admin.mend("retry", id=run.id, back="/runs?state=failed")
    assert "1 run will be tried again" in await admin.page(answer.headers["Location"])
    await admin.components.dispatcher.drain()

    answer = await admin.mend("discard", state="failed", handler="refund", back="//example.com")
    assert answer.headers["Location"] == "/runs?did=discard.2"
    again = await admin.mend("retry", id=run.id)
    assert "Nothing changed" in await admin.page(again.headers["Location"])
    assert await states(admin) == {
        "bad-1": "succeeded",
        "bad-2": "discarded",
        "bad-3": "discarded",
        "no": "rejected",
    }


async def test_wrong_addresses_and_forms_are_refused_and_change_nothing(admin):
    await admin.push(status("bad"))
    huge = "9" * 30
    for path in (
        "/tasks/999",
        f"/tasks/{huge}",
        "/tasks/999/json",
        "/refused/9",
        "/static/pages.py",
        "/push",
    ):
        assert (await admin.get(path)).status_code == 404, path
    for path in (
        *("/?span=1y", "/runs?state=broken", "/runs?before=x", f"/runs?before={huge}.1.refund"),
        *(f"/tasks?before={huge}", "/tasks/1?after=-1", "/refused?before=%00"),
    ):
        assert (await admin.get(path)).status_code == 400, path
    for form in ({}, {"id": "x"}, {"id": "1.1.\0"}, {"state": "broken"}, {"handler": "refund"}):
        assert (await admin.mend("discard", **form)).status_code == 400, form
    assert (await admin.mend("delete", state="failed")).status_code == 404
    assert (await admin.get("/runs/discard?state=failed")).status_code == 405
    assert await states(admin) == {"bad": "failed"}


@pytest.mark.parametrize("accepted", [0, 1, 9, 10, 11, 99, 1234, 600_000])
def test_the_chart_fits_its_peak_and_shows_a_lone_refusal(accepted):
    laid_out = chart.lay_out([Traffic(0, accepted, 0, 1)], chart.SPANS["1h"])
    assert accepted + 1 <= laid_out.top <= 2 * (accepted + 1)
    refusal = laid_out.bars[0].segments[-1]
    assert refusal.series == "refused"
    assert refusal.height >= 1
