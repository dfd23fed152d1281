"""Ways in which a message could reach the agent twice, or an update could come twice."""

import asyncio

import httpx
import pytest

from receiver import AgentError
from receiver.ledger.sends.outbox import Outbox
from tests.agents.scripted import card, error, result, stream
from tests.support import artifact, snapshot, until


async def test_a_reply_waits_for_another_that_is_on_its_way_to_the_same_question(
    stand, monkeypatch
):
    question = snapshot("t", "input-required", at=1, text="Spend $5?")
    replies, claims, may_answer = [], [], asyncio.Event()

    async def answer(params):
        if "message" in params:
            replies.append(params)
            await may_answer.wait()  # until then, the history does not show the reply
        return result(question)

    async def counted_claim(*args, claim=Outbox.begin, **options):
        claims.append(await claim(*args, **options))
        return claims[-1]

    monkeypatch.setattr(Outbox, "begin", counted_claim)
    stand.answer = answer
    async with stand.open() as agents:
        await stand.push(question)
        seq = (await stand.components.ledger.following.task("default", "t")).status_seq
        clicks = asyncio.gather(*(agents.reply("t", "yes", key=key, question=seq) for key in "ab"))
        await until(lambda: len(replies) > 1 or claims.count(False) > 1)
        may_answer.set()

        assert (await clicks).count(None) == 1
        assert len(replies) == 1


async def test_a_send_that_turns_into_a_stream_has_no_push_config(quick):
    async def answer(params):
        if quick.method != "SendStreamingMessage":
            return error(-32004, "Only streams are supported")
        return stream(snapshot("t", "working", at=1), artifact("t", "one"))

    quick.serve_card(card("streaming", "pushNotifications"))
    quick.answer = answer
    async with quick.open() as agents:
        await agents.send("go", key="k")

        assert ["Push" in str(call) for call in quick.calls] == [True, False]
        assert (await quick.components.ledger.following.task("default", "t")).follow == "poll"


def loses_the_answer(stand, list_answer):
    """The agent starts the task "t". `list_answer` gets that task and answers ListTasks."""
    sends = []

    async def answer(params):
        if "message" in params:
            sends.append(params["message"])
            return httpx.Response(504)
        task = snapshot("t", "working", at=1, history=sends[:1])
        return list_answer(task["task"]) if stand.method == "ListTasks" else result(task)

    stand.has_list, stand.answer = True, answer
    return sends


@pytest.mark.parametrize("outage", [429, 503])
async def test_a_lost_send_is_not_repeated_while_the_agent_cannot_be_asked_about_it(quick, outage):
    is_down = True
    sends = loses_the_answer(
        quick, lambda task: httpx.Response(outage) if is_down else result({"tasks": [task]})
    )
    async with quick.open() as agents:
        for _ in range(2):
            with pytest.raises(AgentError):
                await agents.send("go", key="k")
        is_down = False

        assert (await agents.send("go", key="k")).task_id == "t"
        assert len(sends) == 1


async def test_a_lost_send_is_found_beside_a_task_that_is_not_valid(quick):
    loses_the_answer(quick, lambda task: result({"tasks": [{"id": 5}, task]}))
    async with quick.open() as agents:
        assert (await agents.send("go", key="k")).task_id == "t"


async def test_a_lost_send_is_found_beside_a_task_with_a_large_result(quick):
    def listed(task):
        text = "x" * 5000 if quick.calls[-1].get("includeArtifacts") else "x"
        return result({"tasks": [snapshot("large", artifacts={"a": text})["task"], task]})

    loses_the_answer(quick, listed)
    async with quick.open(max_body_bytes=4000) as agents:
        assert (await agents.send("go", key="k")).task_id == "t"
