"""Answering the questions of agents on the official SDKs. They ask two, then complete."""

import asyncio

import pytest

from receiver import AgentError, KeyConflict
from receiver.ledger.sends.model import send_key
from tests.agents.support import FULL_TEXT
from tests.support import until

DIES_AFTER_REPLYING = """
import os, signal

@app.on_status("input-required", backoff=0.01)
async def answer(update, run):
    if update.text == "Question 1?":
        sent = await run.reply(f"attempt {run.attempt}")
        if run.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        note("replied", sent)
"""

ANSWERS_FIRST_QUESTION = """
@app.on_status("input-required", backoff=0.01)
async def answer(update, run):
    if update.text == "Question 1?":
        sent = await run.reply("first")
        note("replied", sent)
"""

ANSWERS_EVERY_QUESTION = """
@app.on_status("input-required")
async def answer(update, run):
    note("asked", update.text)
    await run.reply("red")
"""

TWO_HANDLERS_ANSWER = """
@app.on_status("input-required")
async def quick(update, run):
    await run.reply(f"quick: {update.text}")

@app.on_status("input-required")
async def slow(run):
    note("slow", await run.reply("slow"))
"""


async def asked(shop, agent):
    """A task whose first question the ledger knows, without a sidecar."""
    task_id = (await shop.app.send("ask", key="k")).task_id
    await until(lambda: agent.state(task_id) == "input-required")
    await shop.components.agents.reconcile_now()
    return task_id


async def test_a_handler_killed_after_its_reply_does_not_answer_the_next_question(shop, agent):
    async with shop.open(DIES_AFTER_REPLYING) as app:
        task_id = (await app.send("ask", key="k")).task_id

        await shop.reaches(task_id, "input-required", "Question 2?")
        assert await shop.settled_notes("replied") == [True]
        assert agent.tasks == {task_id: ["ask", "attempt 1"]}


async def test_a_handler_killed_during_its_reply_finds_it_in_the_history(shop, agent):
    async with shop.open(ANSWERS_FIRST_QUESTION) as app:
        agent.steer(faults={"send": [None, "hang"]})
        task_id = (await app.send("ask", key="k")).task_id
        await shop.reaches(task_id, "input-required", "Question 2?")
        shop.sidecar.kill()
        shop.sidecar.start()

        assert await shop.settled_notes("replied") == [True]
        assert agent.tasks == {task_id: ["ask", "first"]}


async def test_of_two_handlers_only_the_first_answers_each_question(shop, agent):
    async with shop.open(TWO_HANDLERS_ANSWER) as app:
        task_id = (await app.send("ask", key="k")).task_id

        assert await shop.settled_notes("ended") == [["completed", None, [FULL_TEXT]]]
        assert shop.notes("slow") == [False, False]
        assert agent.tasks == {task_id: ["ask", "quick: Question 1?", "quick: Question 2?"]}


async def test_concurrent_replies_with_one_key_are_sent_once(shop, agent):
    async with shop.open(serve=False) as app:
        task_id = await asked(shop, agent)
        answers = await asyncio.gather(*(app.reply(task_id, "red", key="r") for _ in range(5)))

        assert [sent.task_id for sent in answers] == [task_id] * 5
        assert agent.tasks == {task_id: ["ask", "red"]}
        with pytest.raises(KeyConflict):
            await app.reply(task_id, "blue", key="r")


async def test_a_reply_that_the_history_lacks_is_repeated_only_by_a_person(shop, agent):
    async with shop.open(serve=False, send_wait="0.2s") as app:
        task_id, sends = await asked(shop, agent), shop.components.ledger.sends
        agent.steer(faults={"send": ["lose request", "lose answer"]})
        for _ in range(2):
            with pytest.raises(AgentError, match="HTTP 504"):
                await app.reply(task_id, "red", key="r")
        assert agent.tasks == {task_id: ["ask"]}
        await sends.resend(await sends.get(send_key("default", "r", "reply")), force=True)

        assert (await app.reply(task_id, "red", key="r")).task_id == task_id
        assert agent.tasks == {task_id: ["ask", "red"]}


async def test_a_failed_reply_is_dropped_once_the_agent_has_moved_on_unheard(shop, agent):
    async with shop.open(serve=False) as app:
        task_id = await asked(shop, agent)
        agent.steer(faults={"send": ["refuse"]})
        with pytest.raises(AgentError):
            await app.reply(task_id, "red", key="r")
        await app.reply(task_id, "blue", key="someone else")
        await until(lambda: agent.state(task_id) == "input-required")

        assert await app.reply(task_id, "red", key="r") is None
        assert agent.tasks == {task_id: ["ask", "blue"]}


async def test_a_task_that_asks_nothing_gets_no_reply(shop, agent):
    async with shop.open(serve=False) as app:
        purged = await asked(shop, agent)
        agent.steer(forget=purged)
        working = (await app.send("wait", key="k2")).task_id

        assert await app.reply(working, "red", key="r1") is None
        assert await app.reply(purged, "red", key="r2") is None
        assert await app.reply("typo", "red", key="r3") is None
        assert agent.tasks == {purged: ["ask"], working: ["wait"]}


async def test_an_agent_that_goes_on_with_an_artifact_gets_one_reply(shop, agent):
    async with shop.open(ANSWERS_EVERY_QUESTION) as app:
        task_id = (await app.send("draft", key="k")).task_id

        async def drafted():
            return (await app.get_task(task_id)).artifacts

        await until(drafted)
        await shop.components.agents.reconcile_now()
        agent.steer(open_gate=True)
        await shop.settled_notes("ended")

        assert shop.notes("asked") == ["Question 1?"]
        assert len(agent.calls("send")) == 2
