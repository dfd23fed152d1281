"""Agents on the official SDKs that behave as some frameworks and deployments do."""

import asyncio

import pytest

from receiver import AgentError, InvalidPayload
from tests.agents.support import FULL_TEXT
from tests.support import until

on_new_sdk = pytest.mark.parametrize("agent", ["1.0"], indirect=True)
on_old_sdk = pytest.mark.parametrize("agent", ["0.3"], indirect=True)
COMPLETED = [["completed", None, [FULL_TEXT]]]


@on_old_sdk
async def test_a_refused_reply_is_not_delivered_although_the_history_lists_it(shop, agent):
    async with shop.open(serve=False) as app:
        sent = await app.send("picky", key="k")
        await app.wait(sent, timeout=30)
        for _ in range(2):
            with pytest.raises(AgentError, match="Answer with a data part"):
                await app.reply(sent.task_id, "blue", key="r")

        task = await app.wait(sent, timeout=30)
        assert "blue" in [message.text for message in task.history]
        assert await app.reply(sent.task_id, {"data": {"colour": "blue"}}, key="r2")


async def test_a_late_reply_to_one_question_does_not_answer_the_next(sqlite_shop, agent):
    async with sqlite_shop.open(serve=False) as app:
        task_id = (await app.send("ask", key="k")).task_id
        updates = app.updates(task_id)
        while (first := await anext(updates)).text != "Question 1?":
            pass
        await updates.aclose()

        sent = await app.reply(task_id, "yes", key="click 1", question=first.id)
        assert await app.reply(task_id, "yes", key="click 2", question=first.id) is None
        assert (await app.wait(task_id, timeout=30)).text == "Question 2?"
        assert await app.reply(task_id, "yes", key="click 3", question=first.id) is None
        assert await app.reply(task_id, "yes", key="click 1", question=first.id) == sent
        with pytest.raises(InvalidPayload, match="no status update 'typo'"):
            await app.reply(task_id, "yes", key="click 4", question="typo")
        assert agent.tasks == {task_id: ["ask", "yes"]}


@on_new_sdk
async def test_chunks_whose_pushes_were_lost_are_fetched_before_the_handler_runs(
    sqlite_shop, agent
):
    async with sqlite_shop.open(workers=0, reconcile_hold="60s") as app:
        agent.steer(pushes="drop chunks")
        task_id = (await app.send("wait", key="k")).task_id
        await sqlite_shop.reaches(task_id, "working")
        agent.steer(open_gate=True)

        assert await sqlite_shop.settled_notes("ended") == COMPLETED


@on_new_sdk
@pytest.mark.parametrize("protocol", ["1.0", "0.3"])
async def test_pushes_with_only_an_authorization_header_are_accepted(sqlite_shop, agent, protocol):
    agent.protocol = protocol
    async with sqlite_shop.open(workers=0) as app:
        agent.steer(pushes="by the specification")
        sent = await app.send("ask", key="k")
        for key in ("r1", "r2"):
            await app.wait(sent, timeout=30)
            await app.reply(sent.task_id, "red", key=key)

        assert await sqlite_shop.settled_notes("ended") == COMPLETED
        await until(sqlite_shop.has_had_a_push)
        configs = [
            config
            for call in agent.calls("send")
            for name, config in call["configuration"].items()
            if "ush" in name
        ]
        assert len(configs) == 3
        assert len({config["id"] for config in configs}) == 1  # or each push would come thrice


@on_new_sdk
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_a_refused_push_url_is_left_out_and_remembered(sqlite_shop, agent, binding):
    agent.offer("pushNotifications", "streaming", binding=binding)
    agent.steer(pushes="refuse URL", open_gate=True)
    for key in ("first", "second"):
        async with sqlite_shop.open(serve=False, public_url="http://127.0.0.1:9") as app:
            assert (await app.wait(await app.send("wait", key=key), timeout=30)).text == FULL_TEXT
            assert (await sqlite_shop.agent_status()).updates == "stream"
        sqlite_shop.close()

    assert ["ush" in str(call) for call in agent.calls("send")] == [True, False, False]
    assert len(agent.tasks) == 2


async def test_an_agent_that_silently_never_pushes_is_polled_quickly(sqlite_shop, agent):
    agent.offer("pushNotifications", "streaming")
    async with sqlite_shop.open(workers=0, reconcile_after="1h") as app:
        agent.steer(pushes="drop")
        await app.send("wait", key="k")
        await until(lambda: len(agent.calls("get")) > 2)
        agent.steer(open_gate=True)

        assert await sqlite_shop.settled_notes("ended") == COMPLETED
        assert not agent.calls("subscribe")


@on_old_sdk
async def test_a_send_that_blocks_outlasts_agent_timeout_and_is_made_once(shop, agent):
    agent.offer("streaming")
    async with shop.open(serve=False, agent_timeout="4s", send_timeout="1h", send_wait=0) as app:
        first = asyncio.create_task(app.send("silent", key="k"))
        await until(lambda: agent.tasks)
        second = asyncio.create_task(app.send("silent", key="k"))
        done, _ = await asyncio.wait([first, second], timeout=5)
        assert not done
        agent.steer(open_gate=True)

        assert await first == await second
        assert (await app.wait(await first, timeout=30)).text == FULL_TEXT
        assert len(agent.calls("send")) == 1


async def test_the_version_of_an_endpoint_without_a_card_is_found(sqlite_shop, agent):
    async with sqlite_shop.open(serve=False, source="# no agent_protocol") as app:
        assert (await app.wait(await app.send("go", key="k"), timeout=30)).text == FULL_TEXT
        assert (await sqlite_shop.agent_status()).version == agent.protocol
        assert len(agent.tasks) == 1


@on_new_sdk
async def test_a_card_with_the_wrong_version_costs_one_call(sqlite_shop, agent):
    agent.steer(card={"url": agent.url + "only-1.0", "protocolVersion": "0.3"})
    for key in ("first", "second"):
        async with sqlite_shop.open(serve=False) as app:
            await app.send("go", key=key)
        sqlite_shop.close()

    assert [call["message"]["role"] for call in agent.calls("send")] == ["user", *["ROLE_USER"] * 2]


@on_new_sdk
async def test_a_send_whose_answer_was_lost_finds_its_task_in_the_agents_list(shop, agent):
    agent.offer("streaming")
    agent.steer(faults={"send": [None, "lose answer"]})
    async with shop.open(serve=False, send_wait="0.2s") as app:
        await app.send("go", key="another")
        sent = await app.send("go", key="k", ref="order-1")
        task = await app.wait(sent, timeout=30)

        assert (task.id, task.ref, task.text) == (list(agent.tasks)[1], "order-1", FULL_TEXT)
        assert len(agent.calls("send")) == 2
