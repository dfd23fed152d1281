"""Polling an agent that fails, hangs or lists, and tasks that are lost or too large."""

import asyncio

import httpx
import pytest

from receiver import AgentError
from receiver.ledger.tasks.labels import TaskLabels
from tests.agents.scripted import card, error, forever, result, stream
from tests.support import snapshot, status, until


async def open_tasks(agent, count, prefix="task"):
    ids = [f"{prefix}-{number}" for number in range(count)]
    await asyncio.gather(*(agent.push(status(each, "working", at=1)) for each in ids))
    return ids


@pytest.mark.parametrize(
    "failure",
    [httpx.Response(500), httpx.Response(429, json={"error": {"code": -32000, "message": "no"}})],
)
async def test_an_agent_that_fails_is_polled_less_and_less(quick, failure):
    quick.always(failure)
    async with quick.open(still=True) as agents:
        await open_tasks(quick, 200)
        reads = agents._sender("default").agent.reads(None)
        async with agents.following(["default"]):
            pauses = []
            for _ in range(5):
                await until(lambda: reads.until)
                pauses.append(reads.until - quick.components.clock.now())
                await asyncio.sleep(0.02)
                quick.components.clock.advance(pauses[-1])

        assert pauses == [0.25, 0.5, 1, 2, 4]
        assert len(quick.calls) <= 8 * 7


async def test_fetches_that_hang_hold_back_neither_other_tasks_nor_deadlines(quick):
    async def answer(params):
        if params.get("id", "").startswith("hangs"):
            await forever()
        return await quick.working(params)

    async def are_overdue():
        return all([(await quick.task(each)).overdue for each in hanging])

    quick.answer = answer
    async with quick.open(reconcile_hold=1, agent_timeout=600) as agents:
        hanging = [f"hangs-{number}" for number in range(10)]
        labels = TaskLabels(deadline_at=quick.components.clock.now() + 0.5)
        for each in hanging:
            await quick.push(status(each, "working", at=1), labels=labels)
        async with agents.following(["default"]):
            await until(lambda: len(quick.calls) >= 8)
            sent = await agents.send("go", key="k")
            await until(lambda: quick.asked(sent.task_id))
            await until(are_overdue)


async def test_many_open_tasks_are_polled_by_list_and_never_singly(stand):
    listed = {}

    async def answer(params):
        assert stand.method == "ListTasks"
        start = int(params.get("pageToken", 0))
        more = {"nextPageToken": str(start + 100)} if start + 100 < len(listed) else {}
        return result({"tasks": list(listed.values())[start : start + 100], **more})

    stand.has_list, stand.answer = True, answer
    async with stand.open(reconcile_after=0.1) as agents:
        ids = await open_tasks(stand, 150)
        listed |= {each: snapshot(each, "working", at=1)["task"] for each in ids}
        async with agents.following(["default"]):
            await until(lambda: len(stand.calls) >= 4)
            listed[ids[-1]] = snapshot(ids[-1], at=2, artifacts={"a": "done"})["task"]
            assert (await stand.ended(ids[-1])).text == "done"
        assert not any("id" in call for call in stand.calls)


async def test_waiting_for_a_task_that_the_agent_has_lost_raises(stand):
    async def answer(params):
        return await stand.working(params) if "message" in params else error(-32001)

    stand.serve_card(card())
    stand.answer = answer
    async with stand.open() as agents:
        sent, results = await agents.send("go", key="k"), stand.components.results
        stand.components.clock.advance(3)
        with pytest.raises(AgentError, match="does not know"):
            await results.wait(sent)
        with pytest.raises(AgentError, match="does not know"):
            async for _ in results.updates(sent):
                pass


async def test_pushes_that_another_process_receives_slow_the_polls_while_it_lives(stand):
    async def next_turn_in():
        due_at = await stand.components.ledger.following.next_turn_at("default", after=0)
        return due_at - stand.components.clock.now()

    webhook = type(stand)(stand.ledger)
    async with stand.open() as agents:
        following = stand.components.ledger.following
        async with webhook.open():
            await webhook.push(snapshot("earlier", at=1))
            await until(lambda: following.pushes_arrive("default"))
            async with agents.following(["default"]):
                await agents.send("go", key="k")
                assert await next_turn_in() > 1
                assert len(stand.calls) == 1

        async def do_not_arrive():
            return not await following.pushes_arrive("default")

        await until(do_not_arrive)


@pytest.mark.parametrize("by", ["stream", "push"])
async def test_a_task_whose_stream_or_pushes_have_gone_quiet_is_polled_after_5_s(quick, by):
    async def answer(params):
        working = snapshot("t", "working", at=1)
        return stream(working, forever) if quick.method == "SubscribeToTask" else result(working)

    async def is_checked_in_5_s():
        due_at = await following.next_turn_at("default", after=0)
        return due_at - clock.now() == 5

    quick.serve_card(card("streaming" if by == "stream" else "pushNotifications"))
    quick.answer = answer
    async with quick.open(still=True) as agents, agents.following(["default"]):
        following, clock = quick.components.ledger.following, quick.components.clock
        await quick.push(snapshot("earlier", at=1))
        await until(lambda: following.pushes_arrive("default"))
        await agents.send("go", key="k")
        if by == "stream":
            await until(lambda: quick.method == "SubscribeToTask")
            clock.advance(1.5)
        await until(is_checked_in_5_s)
        quick.always(result(snapshot("t", "failed", at=2)))
        clock.advance(5)

        assert (await quick.ended("t")).state == "failed"


async def test_a_result_that_is_too_large_is_reported_and_not_fetched_again(stand):
    async def answer(params):
        if "message" in params:
            return await stand.working(params)
        return result(snapshot("t1", at=2, artifacts={"a": "x" * 5000}))

    stand.serve_card(card())
    stand.answer = answer
    async with stand.open(max_body_bytes=4000) as agents:
        sent = await agents.send("go", key="k")
        with pytest.raises(AgentError, match="max_body_bytes"):
            await stand.components.results.wait(sent)
        assert (await stand.task("t1")).overdue
        assert await stand.components.ledger.following.next_turn_at("default", after=0) is None

    async with stand.open() as agents, agents.following(["default"]):
        assert len((await stand.ended("t1")).text) == 5000


async def test_a_large_message_is_not_asked_back_in_the_answer(quick):
    async def answer(params):
        is_echoed = params["configuration"].get("historyLength") != 0
        return result(
            snapshot("t", at=1, artifacts={"a": "x" * 2000}, history=quick.messages * is_echoed)
        )

    quick.answer = answer
    async with quick.open(max_body_bytes=4000) as agents:
        assert (await agents.send("x" * 3000, key="k")).task_id == "t"


@pytest.mark.parametrize("named", [None, "never-stored"])
async def test_a_message_without_a_task_is_the_result(stand, named):
    message = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "Hello."}]}

    async def answer(params):
        return (
            result({"message": message | {"taskId": named}})
            if "message" in params
            else error(-32001)
        )

    stand.answer = answer
    async with stand.open() as agents:
        results = stand.components.results
        task = await results.wait(await agents.enqueue("hi", key="k", ref="r"), timeout=30)

        assert (task.id, task.state, task.text, task.ref) == (
            named or "",
            "completed",
            "Hello.",
            "r",
        )
        [stored] = await results.get_tasks(ref="r", state="completed")
        assert stored.text == "Hello."
        assert (await agents.send("hi", key="k", ref="r")).message.text == "Hello."


async def test_a_reply_that_gets_a_new_task_hands_on_its_labels_and_waiters(stand):
    async def answer(params):
        if params.get("message", {}).get("taskId") or params.get("id") == "second":
            return result(snapshot("second", at=2, artifacts={"a": "done"}))
        return result(snapshot("first", "input-required", at=1, text="Which colour?"))

    stand.answer = answer
    async with stand.open(still=True) as agents:
        results = stand.components.results
        sent = await agents.send("go", key="k", ref="r", topic="t", deadline=60)
        for _ in range(2):
            assert (await agents.reply(sent, "blue", key="answer")).task_id == "second"
        await stand.advance(61)

        task = await results.wait(sent)
        assert (task.id, task.ref, task.topic, task.text) == ("second", "r", "t", "done")
        assert not (await stand.task("first")).overdue
        assert len(stand.messages) == 2
