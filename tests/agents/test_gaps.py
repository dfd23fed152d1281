"""What falls into a gap: an outage of the ledger, a restart, or a lost answer."""

import asyncio
import sqlite3
from contextlib import closing

import httpx
import pytest

from receiver import AgentError, LedgerUnavailable
from tests.agents.scripted import result
from tests.support import artifact, message, snapshot, status, until


@pytest.fixture
def other_program(quick):
    with closing(sqlite3.connect(quick.ledger, isolation_level=None)) as connection:
        yield connection


@pytest.mark.parametrize(
    ("answered", "task_id"), [(snapshot("first", "working", at=1), "first"), (message(), None)]
)
async def test_an_answer_outlives_an_outage_of_the_ledger(quick, other_program, answered, task_id):
    async def answer(params):
        other_program.execute("BEGIN IMMEDIATE")
        return result(answered)

    quick.answer = answer
    async with quick.open() as agents:
        sending = asyncio.create_task(agents.send("go", key="k"))
        await until(lambda: quick.components.ledger.health.last_error)
        other_program.execute("ROLLBACK")

        assert (await sending).task_id == (await agents.send("go", key="k")).task_id == task_id
        assert len(quick.calls) == 1


async def test_a_second_handler_does_not_reply_after_the_first_ones_answer_was_lost(stand):
    history, outage = [], [httpx.Response(502)]

    async def answer(params):
        if "message" in params:
            history.append(params["message"])
            return httpx.Response(502)
        if history and outage:
            return outage.pop()
        return result(snapshot("t", "input-required", at=1, text="Which?", history=history))

    stand.answer = answer
    async with stand.open() as agents:
        await stand.push(status("t", "input-required", at=1, text="Which?"))
        with pytest.raises(AgentError):
            await agents.reply("t", "first", key="run 1", question=1)

        assert await agents.reply("t", "second", key="run 2", question=1) is None
        assert [each["parts"] for each in history] == [[{"text": "first"}]]


async def text_once_it_has_ended(stand, agents):
    """The chunk "b" was lost. The rest of the task comes before the agent is first asked."""
    await stand.push(artifact("t", "c", append=True, generation="2"))
    await stand.push(status("t", at=2, generation="3"))
    stand.always(result(snapshot("t", artifacts={"a": "abc"}, at=2)))

    async def text():
        found = (await stand.components.ledger.tasks.load("default", "t")).artifacts[0].text
        return found != "ac" and found

    async with agents.following():
        return await until(text)


async def test_a_task_that_was_under_way_during_a_restart_is_fetched_when_it_ends(stand):
    async with stand.open():
        await stand.push(artifact("t", "a"))
    async with stand.open() as agents:
        assert await text_once_it_has_ended(stand, agents) == "abc"


async def test_so_is_one_that_was_under_way_when_a_push_was_refused(quick, other_program):
    async with quick.open() as agents:
        await quick.push(artifact("t", "a"))
        other_program.execute("BEGIN IMMEDIATE")
        with pytest.raises(LedgerUnavailable):
            await quick.push(artifact("t", "b", append=True))
        other_program.execute("ROLLBACK")
        assert await text_once_it_has_ended(quick, agents) == "abc"


async def test_an_old_agent_is_asked_for_its_history(quick):
    async with quick.open(protocol="0.3") as agents:
        await quick.push(status("t", "working", at=1))
        await agents.reconcile_now()
    assert quick.calls == [{"id": "t", "historyLength": 2**31 - 1}]


async def test_an_agent_that_thinks_in_silence_gets_one_reply(quick):
    replies, looks = [], []

    async def answer(params):
        if "message" in params:
            replies.append(params["message"])
            await asyncio.Event().wait()
        looks.extend([None] * len(replies))
        shown = replies if len(looks) > 2 else []
        return result(snapshot("t", "input-required", at=1, text="Which?", history=shown))

    quick.answer = answer
    async with quick.open(send_timeout=0.2, send_wait=60) as agents:
        await quick.push(status("t", "input-required", at=1, text="Which?"))
        assert (await agents.reply("t", "red", key="k")).task_id == "t"
    assert len(replies) == 1
