"""Sends and open questions in the reports, the metrics and `/api`."""

import json
import re

import pytest

from tests.admin.agent import MARKUP
from tests.admin.client import open_admin, with_agent


@pytest.fixture
async def admin(ledger_url, agent):
    async with open_admin(ledger_url, **with_agent(agent)) as client:
        yield client


async def post(admin, path, expected=200, **body):
    answer = await admin.post(f"/api{path}", json=body)
    assert answer.status_code == expected, answer.text
    return answer.content and answer.json()


async def get(admin, path, expected=200, **query):
    answer = await admin.get(f"/api{path}", params=query)
    assert answer.status_code == expected, answer.text
    return answer.json()


async def test_whatever_waits_for_a_person_needs_attention(admin, agent):
    await admin.app.send("ask", key="asking")
    await admin.fail_to_send(agent, 401, "refused")
    await admin.fail_to_send(agent, 504, "unsure")
    await admin.app.enqueue("later", key="queued")
    admin.ledger.clock.advance(600)

    overview = await admin.page("/")
    assert "unsure 1 send that the agent may have started refused 1 send" in overview.words
    assert "queued 1 send waiting, the oldest for 10 min" in overview.words
    for link in overview.links("1 send"):
        listed = re.findall(r'/sends/\w+">([^<]*)', (await admin.page(link)).html)
        assert listed == [link.params["state"]]
    assert (await admin.page(*overview.links("1 task"))).links("t1")
    found = await admin.metrics()
    states = ("queued", "sending", "sent", "refused", "unsure", "discarded")
    assert [found["receiver_ledger_sends", state] for state in states] == [1, 0, 1, 1, 1, 0]
    assert 600 <= found["receiver_queued_oldest_seconds",] < 660
    assert found["receiver_open_questions",] == 1


async def test_a_question_is_no_longer_open_once_the_agent_has_its_answer(admin, agent):
    await admin.app.send("ask", key="k")
    agent.answer = lambda *_: agent.tasks["t1"]  # it is slow to withdraw the question
    await admin.app.reply("t1", "yes", key="yes")
    assert (await admin.metrics())["receiver_open_questions",] == 0
    assert "No task matches" in (await admin.page("/tasks", questions=1)).words
    assert "Send answer" not in (await admin.page("/tasks/1")).words


async def test_a_question_can_be_answered_after_a_discarded_answer(admin, agent):
    await admin.app.send("ask", key="k")
    question = (await admin.app.get_task("t1")).question.id
    agent.status = 400
    form = {"question": question, "text": "blue"}
    answer = await admin.post(
        "/tasks/1/reply", data=form, headers={"Sec-Fetch-Site": "same-origin"}
    )
    assert (answer.status_code, "has expired" in answer.text) == (502, True)
    [refused] = (await get(admin, "/sends", state="refused"))["items"]
    await post(admin, "/discard", 204, key=refused["key"])
    agent.status = None
    assert (
        "Sent your answer" in (await admin.submit("/tasks/1/reply", **form | {"text": "red"})).words
    )
    assert agent.heard[-1] == "red"


async def test_a_sends_content_stays_text_and_a_long_one_has_its_own_page(admin):
    odd = f"{MARKUP}\0\ud83d\\n"
    await admin.app.enqueue(odd, key=odd, ref=odd)
    await admin.app.enqueue("x" * 100_000, key="long")
    listed = await admin.page("/sends")
    assert "long queued default 0 too long for this list" in listed.words
    shown = "&lt;img src=x onerror=alert(1)&gt;\\u001b[2J\\u0000\\ud83d\\n"
    for page in (listed, await admin.page(*listed.links("&lt;img"))):
        assert (page.html.count(shown) >= 3, "<img src=x" in page.html) == (True, False)
    whole = await admin.get(*(await admin.page(*listed.links("long"))).links("Read all"))
    assert whole.json()["parts"] == [{"text": "x" * 100_000}]
    assert not (await admin.page("/sends", q="ONERROR")).links("long")
    assert (await admin.get("/sends/nothing")).status_code == 404


async def test_a_program_queues_a_send_and_waits_for_it_by_its_key(admin, agent):
    options = {"extensions": ["urn:x"], "reference_task_ids": ["t0"], "ref": "order-1"}
    sent = await post(admin, "/send", content="hello", key="k", queue=True, **options)
    assert (sent["key"], sent["task_id"], agent.heard) == ("k", None, [])
    assert (await get(admin, "/task", 202, key="k"))["state"] == "queued"
    message = (await get(admin, "/send", key="k"))["message"]
    assert (message["extensions"], message["referenceTaskIds"]) == (["urn:x"], ["t0"])
    task = await get(admin, "/task", key="k", wait=30)
    assert (task["text"], task["ref"]) == ("Done: hello", "order-1")

    await post(admin, "/send", content="never", key="other", queue=True)
    await post(admin, "/cancel", 204, key="other")
    assert "discarded" in (await get(admin, "/task", 502, key="other"))["detail"]
    first = await get(admin, "/sends", limit=1)
    rest = await get(admin, "/sends", before=first["next"])
    assert [(each["key"], each["task_id"]) for each in first["items"] + rest["items"]] == [
        ("other", None),
        ("k", "t1"),
    ]
    await get(admin, "/task", 404, key="unknown")
    await get(admin, "/task", 400, key="k", task_id="t1")
    await get(admin, "/sends", 400, state="lost")


async def test_a_program_resends_an_unsure_send_only_by_force(admin, agent):
    await admin.fail_to_send(agent, 504, "k")
    assert "run twice" in (await post(admin, "/resend", 409, key="k"))["detail"]
    await post(admin, "/resend", 404, key="k", source="other")
    await post(admin, "/resend", 204, key="k", force=True)
    assert (await get(admin, "/task", key="k", wait=30))["ended"]
    assert "cannot be discarded" in (await post(admin, "/discard", 409, key="k"))["detail"]
    assert len(agent.heard) == 2


async def test_a_program_sends_a_batch_and_reads_its_results(admin):
    batch = {"name": "=night", "items": {"a": "Grüße", "b": [{"text": "two"}]}}
    for _ in range(2):
        stored = await post(admin, "/batch", **batch)
        assert stored == {"name": "=night", "size": 2, "counts": {"queued": 2}, "open": 2}
    await post(admin, "/batch", 409, name="=night", items={})
    await admin.components.agents.scheduler("default").drain()
    assert (await get(admin, "/batch", name="=night"))["open"] == 0
    lines = (await admin.get("/api/results", params={"name": "=night"})).text.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["Done: Grüße", "Done: two"]
    await get(admin, "/results", 404, name="day")


async def test_a_batchs_failed_items_are_paged(admin, agent):
    agent.status = 422
    await admin.app.send_batch(MARKUP, {f"item-{number}": "x" for number in range(52)})
    await admin.components.agents.scheduler("default").drain()
    first = await admin.page(*(await admin.page("/batches")).links("&lt;img"))
    assert "52 of 52 Items by state 52 refused" in first.words
    second = await admin.page(*first.links("Later"))
    assert [len(page.links("item-")) for page in (first, second)] == [50, 2]
