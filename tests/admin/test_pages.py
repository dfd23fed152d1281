import re

import pytest

from receiver import Receiver
from receiver.admin import chart
from receiver.ledger.reports.rows import Traffic
from receiver.ledger.tasks.labels import TaskLabels
from receiver.replay.feed import replay
from receiver.replay.files import read_paths
from tests.admin.client import AS_BROWSER, ORIGIN, open_admin
from tests.support import DATA, artifact, message, snapshot, status

LISTS = ["/", "/?span=24h", "/?span=7d", "/tasks", "/runs", "/handlers", "/agents", "/refused"]
LISTS += ["/sends", "/batches"]


async def test_an_empty_ledger_has_every_page(admin):
    pages = [await admin.page(path) for path in LISTS]
    assert "Nothing needs attention" in pages[0].words
    assert "No task matches" in pages[3].words


async def test_the_overview_counts_and_says_what_needs_attention(admin):
    await admin.push(status("ok"), status("ok"), status("bad"), status("no"), b"[]")
    overview = (await admin.page("/")).words
    assert "Tasks 3 Sends queued 0 Runs succeeded 1 Backlog 0 Runs stopped 2" in overview
    assert "New 3 Duplicate 1 Refused 1" in overview
    assert "failed 1 run of refund" in overview
    assert "rejected 1 run of refund" in overview
    assert "refused 1 body" in overview


async def test_orphaned_runs_waiting_retries_and_gone_tasks_need_attention(ledger_url):
    earlier = Receiver(name="shop")
    earlier.on_status("working", name="renamed", backoff=3600)(lambda: 1 / 0)
    async with open_admin(ledger_url, earlier) as admin:
        await admin.push(status("lost", "working"), status("other", "submitted"))
    async with open_admin(ledger_url) as admin:
        await admin.ledger.following.mark_gone("default", "lost")
        overview = await admin.page("/")
        assert "retrying 1 run of renamed" in overview.words
        assert "no handler 1 run of renamed" in overview.words
        orphans = overview.links("1 run of <code>renamed")[-1]
        assert orphans.params["state"] == "retrying"
        assert "next in" in (await admin.page(orphans)).words
        gone = await admin.page(*overview.links("1 task"))
        assert not gone.links("other")
        assert "does not know this task" in (await admin.page(*gone.links("lost"))).words


async def test_a_count_of_runs_leads_to_just_those_runs(ledger_url):
    async with open_admin(ledger_url) as admin:
        await admin.push(status("ok"), status("bad"), status("no"))
        await admin.submit("/handlers/pause", handler="refund")
        await admin.push(*(status(f"waiting-{number}") for number in range(51)))
        overview = await admin.page("/")
        backlog = await admin.page(*overview.links("Backlog"))
        assert len(backlog.links("waiting")) == 50
        for page, task_ids in [
            (await admin.page(*backlog.links("Older")), ["waiting-0"]),
            (await admin.page(*overview.links("Runs stopped")), ["no", "bad"]),
        ]:
            assert re.findall(r'#update-1">([^<]*)', page.html) == task_ids


async def test_silence_counts_from_the_last_new_update(admin):
    labels = TaskLabels(deadline_at=admin.ledger.clock.now() + 60)
    await admin.push(status("dead", "working"), status("ended"), status("alive", "working", at=1))
    await admin.push(status("late", "working"), labels=labels)
    admin.ledger.clock.advance(3600)
    await admin.push(status("dead", "working"), status("alive", "working", at=2))
    await admin.push(status("late", "working", text="soon"))
    assert "dead working default 1 1 h ago" in (await admin.page("/tasks")).words
    for query, task_ids in {"silent=30m": ["dead"], "silent=2h": [], "overdue=1": ["late"]}.items():
        page = await admin.page(f"/tasks?{query}")
        assert re.findall(r'/tasks/\d+">([^<]*)', page.html) == task_ids
    assert "overdue 1 task" in (await admin.page("/")).words
    assert (await admin.metrics())["receiver_overdue_tasks",] == 1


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
        assert task.task_id in (await admin.page(f"/tasks/{task.number}")).words


async def test_a_task_is_found_by_ref_and_shows_its_story(admin):
    chunks = artifact("bad", "Hello, "), artifact("bad", "world", append=True, last=True)
    await admin.push(*chunks, status("bad", at=5), ref="order-17")
    await admin.push(status("bad", "working", at=1), status("bad", "working", at=1), status("x"))
    found = await admin.page("/tasks", q=" order-17 ")
    assert not found.links("x")
    [path] = found.links("bad")
    page = (await admin.page(path)).words
    assert "Hello, world" in page
    assert "working 1 duplicate stale" in page
    assert "Traceback (most recent call last)" in page
    assert "ConnectionError: the bank hung up on bad" in page
    assert (await admin.get(f"{path}/json")).json()["id"] == "bad"


async def test_a_whole_id_leads_to_its_task_unless_two_sources_have_it(admin):
    await admin.push(status("t1"), status("t10"), status("t/2"))
    await admin.push(status("t/2"), source="billing")
    [path] = (await admin.page("/tasks")).links("t1<")
    for wanted, target in {"t1": path, "t": "/tasks?q=t", "t/2": "/tasks?q=t%2F2"}.items():
        answer = await admin.get("/find", params={"q": wanted}, follow_redirects=True)
        assert answer.url == path.join(target)


async def test_a_message_without_a_task_shows_its_traceback(admin):
    await admin.push(message(text="lost words"))
    [path] = (await admin.page("/runs", state="failed")).links(r"\(no task\)")
    assert "ValueError: lost words" in (await admin.page(path)).words


async def test_a_pruned_task_says_so(admin):
    await admin.push(artifact("ok", "private"), status("ok"))
    admin.components.clock.advance(8 * 86400)
    await admin.ledger.retention.prune(admin.components.settings)
    [path] = (await admin.page("/tasks")).links("ok")
    page = await admin.page(path)
    assert "payloads are pruned" in page.words
    assert "private" not in page.html


async def test_long_lists_and_timelines_are_paged(admin):
    await admin.push(*(status(f"ok-{number}") for number in range(60)))
    for path in ("/tasks?q=ok", "/runs?state=succeeded"):
        first = await admin.page(path)
        second = await admin.page(*first.links("Older"))
        assert [len(page.links(r"ok-\d+")) for page in (first, second)] == [50, 10]
        assert not second.links("Older")
        assert second.links("Newer") == [first.url]

    await admin.push(*(status("bad", "working", at=at) for at in range(60)), status("bad"))
    [failure] = (await admin.page("/runs", state="failed")).links("bad")
    later = await admin.page(failure)
    assert "the bank hung up" in later.words
    assert "the bank hung up" not in (await admin.page(*later.links("Earlier"))).words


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
        page = (await admin.page(path)).html
        assert "<script>alert" not in page
        assert not re.search("[\0\x1b\u202e]", page)
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{7*7}}\\u0000\\u001b[2J\\u202e\\ud83d" in page
    assert set(re.findall(r'(?:href|src)="([^.][^"]*)"', page)) == {
        "https://example.com/a&#34;onclick=&#34;x"
    }


async def test_search_ignores_case_beyond_ascii(admin):
    await admin.push(status("t1"), ref="Überweisung-7")
    await admin.push(status("t2"), ref="Erstattung-7")
    found = await admin.page("/tasks", q="überweisung")
    assert (len(found.links("t1")), len(found.links("t2"))) == (1, 0)


async def test_whatever_the_page_cuts_short_has_a_link_to_the_whole(admin):
    text, rows = "x" * 10**6 + "the end", {"rows": [True] * 10**5}
    task = snapshot("ok", artifacts={"first": "short", "report": text}, text="y" * 401)
    task["task"]["artifacts"].append({"artifactId": "table", "parts": [{"data": rows}]})
    task["task"]["history"] = [message(f"m{n}", f"{n}" * 3000)["message"] for n in range(10, 70)]
    await admin.push(task)
    [path] = (await admin.page("/tasks")).links("ok")
    page = await admin.page(path)
    assert len(page.html) < 400_000

    report = page.links("Read all 1,000,007 characters")[-1]
    answer = await admin.get(report)
    assert (answer.text, answer.headers["Content-Type"]) == (text, "text/plain; charset=utf-8")
    assert (await admin.get(*page.links("Read all 1,000,013"))).text == f"short\n{text}"
    assert (await admin.get(page.links("Read all 6,000")[0])).text == "20" * 3000
    payload, *_, table = page.links("Read all<")
    assert (await admin.get(table)).json() == {"data": rows}
    assert text in (await admin.get(payload)).text
    assert (await admin.get(f"{path}/json")).json()["artifacts"] == task["task"]["artifacts"]


async def test_a_task_shows_its_answer_topic_deadline_and_notices(ledger_url):
    app = Receiver()
    app.on_overdue(name="give_up", max_attempts=1)(lambda: 1 / 0)
    app.on_failure(name="alarm")(lambda: None)
    async with open_admin(ledger_url, app) as admin:
        labels = TaskLabels(topic="score", deadline_at=admin.ledger.clock.now() + 630)
        await admin.push(status("slow", "working", text="halfway"), labels=labels)
        await admin.push(status("quick", text="it is 7"))
        listed = await admin.page("/tasks")
        assert "Answer it is 7" in (await admin.page(*listed.links("quick"))).words
        of_topic = await admin.page(*listed.links("score"))
        assert not of_topic.links("quick")
        [path] = of_topic.links("slow")
        page = await admin.page(path)
        assert re.search("Topic score Deadline .* UTC in 10 min", page.words)
        assert "Latest output halfway" in page.words

        admin.ledger.clock.advance(700)
        await admin.components.agents.scheduler("default").drain()
        await admin.drain()
        assert "slow working overdue" in (await admin.page("/tasks")).words
        words = (await admin.page(path)).words
        assert re.search("2 overdue notice .* The deadline passed.* give_up failed", words)
        assert re.search("3 failure notice .* A run of give_up became failed: ZeroDivision", words)
        assert "alarm succeeded" in words


async def test_wrong_addresses_and_forms_are_refused_and_change_nothing(admin):
    async def post(path, **form):
        return (await admin.post(path, data=form, headers=AS_BROWSER)).status_code

    await admin.push(status("bad"))
    huge = "9" * 30
    for path in (
        "/tasks/999",
        f"/tasks/{huge}",
        "/tasks/999/json",
        "/tasks/1/updates/0",
        "/tasks/1/updates/2",
        "/tasks/1/artifacts/1",
        "/tasks/1/history/0",
        "/refused/9",
        "/batches/1",
        "/static/pages.py",
        "/push",
        f"{ORIGIN}//[x",
    ):
        for headers in (None, AS_BROWSER):
            assert (await admin.get(path, headers=headers)).status_code == 404, path
    for path in (
        *("/?span=1y", "/runs?state=broken", "/runs?before=x", f"/runs?before={huge}.1.refund"),
        *(
            f"/tasks?before={huge}",
            "/tasks/1?after=-1",
            "/tasks?silent=soon",
            "/refused?before=%00",
        ),
        *("/runs/confirm", "/runs/confirm?action=delete&state=failed", "/runs?did=retry.1&row=x"),
    ):
        assert (await admin.get(path)).status_code == 400, path
    for form in ({}, {"id": "x"}, {"id": "1.1.\0"}, {"state": "broken"}, {"handler": "refund"}):
        assert await post("/runs/discard", **form) == 400, form
    assert await post("/runs/retry", state="failed", as_of="nan") == 400
    assert await post("/runs/delete", state="failed") == 404
    assert await post("/refused/dismiss") == 400
    assert await post("/handlers/pause", handler="nobody") == 404
    assert (await admin.get("/runs/discard?state=failed")).status_code == 405
    assert await admin.states() == {"bad": "failed"}


@pytest.mark.parametrize("accepted", [0, 1, 9, 10, 11, 99, 1234, 600_000])
def test_the_chart_fits_its_peak_and_shows_a_lone_refusal(accepted):
    laid_out = chart.lay_out(
        [Traffic(start=0, accepted=accepted, duplicate=0, refused=1)], chart.SPANS["1h"]
    )
    assert accepted + 1 <= laid_out.top <= 2 * (accepted + 1)
    refusal = laid_out.bars[0].segments[-1]
    assert refusal.series == "refused"
    assert refusal.height >= 1
