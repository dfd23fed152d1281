"""When tasks are asked for, and what becomes of agents that fail or forget."""

import asyncio

import httpx
import pytest

from receiver.agents import pace
from receiver.ledger.tasks.following import FollowedTask
from receiver.protocol.digest import task_key
from receiver.settings import Settings
from tests.agents.scripted import card, error, forever, result, stream
from tests.support import artifact, snapshot, status, until


def waits(state, turn_of=pace.quick_turn, **options):
    task = FollowedTask(**dict.fromkeys(FollowedTask.__struct_fields__) | {"state": state})
    quiet = 0
    while quiet < 86400:
        turn = turn_of(task, quiet, Settings(), **options)
        yield quiet, turn.wait
        quiet = turn.quiet_for


def test_polling_waits_a_fifth_of_the_quiet_time_within_its_limits():
    assert all(wait == min(max(quiet / 5, 0.25), 60) for quiet, wait in waits("working"))
    assert max(wait for _, wait in waits("input-required")) == 3600
    in_place_of_stream = list(waits("working", in_place_of_stream=True))
    assert max(wait for quiet, wait in in_place_of_stream if quiet < 600) == 1
    assert in_place_of_stream[-1][1] == 60


def test_a_task_whose_updates_come_by_themselves_is_checked_less_and_less_often():
    checks = list(waits("working", pace.slow_turn))
    assert all(wait == min(max(quiet / 5, 5), 3600) for quiet, wait in checks)
    assert min(wait for _, wait in waits("input-required", pace.slow_turn)) == 60


@pytest.mark.parametrize("jump", [-86400, 86400])
async def test_setting_the_clock_does_not_stall_polling(stand, jump):
    stand.serve_card(card())
    async with stand.open() as agents, agents.following():
        await agents.send("go", key="k")
        await until(lambda: stand.asked("t1"))
        stand.components.clock.advance(jump)
        asked = stand.asked("t1")

        await until(lambda: stand.asked("t1") > asked + 2)


async def test_polling_slows_down_once_a_push_has_arrived(stand):
    async def next_turn_in():
        due_at = await stand.components.ledger.following.next_turn_at("default", after=0)
        return due_at - stand.components.clock.now()

    async def is_slow():
        return await next_turn_in() > 2

    async with stand.open() as agents, agents.following():
        await agents.send("go", key="1")
        await until(lambda: stand.asked("t1") > 1)
        await stand.push(status("another", "working", at=1))
        await until(is_slow)

        await agents.send("go", key="2")
        assert await is_slow()


@pytest.mark.parametrize("pushed", ["ACB", ""])
async def test_a_pushed_ending_waits_for_the_agents_own_version(stand, pushed):
    async def held_for():
        return (await stand.components.ledger.results.progress(key, updates_after=None)).held_for

    key, failures = task_key("default", "t"), [httpx.Response(500)]

    async def answer(params):
        return failures.pop() if failures else result(snapshot("t", at=2, artifacts={"a": "ABC"}))

    async with stand.open(reconcile_hold=60) as agents:
        stand.answer = answer
        for index, chunk in enumerate(pushed):
            await stand.push(artifact("t", chunk, append=index > 0))
        await stand.push(status("t", at=2))
        assert await held_for() > 30

        async def is_released():
            return not await held_for()

        async with agents.following():
            await until(is_released)
        assert ((await stand.task("t")).text, stand.asked("t")) == ("ABC", 2)


@pytest.mark.parametrize(
    ("then", "text"),
    [
        (result(snapshot("t1", at=2, artifacts={"a": "ABC"})), "ABC"),
        (error(-32001), ""),  # the agent has forgotten the task
        (result(snapshot("t1", "working", at=1)), ""),  # it never stores the ending
        (None, "late"),  # it stays down, but the artifact's push arrives
    ],
)
async def test_a_sent_task_that_lacks_its_result_waits_out_an_outage(quick, then, text):
    async def held_for():
        key = task_key("default", "t1")
        return (await quick.components.ledger.results.progress(key, updates_after=None)).held_for

    async def is_released():
        quick.components.clock.advance(10)
        return not await held_for()

    async with quick.open(public_url="http://127.0.0.1") as agents:
        await agents.send("go", key="k")
        quick.always(httpx.Response(503))
        await quick.push(status("t1", at=2), token=quick.token(0))
        quick.components.clock.advance(60)
        async with agents.following():
            await until(lambda: quick.asked("t1"))
            assert await held_for() > 3000

            if then is None:
                await quick.push(artifact("t1", "late", last=True), token=quick.token(0))
            else:
                quick.always(then)
            began = quick.components.clock.now()
            await until(is_released)
        assert quick.components.clock.now() - began < 3000
        assert (await quick.task("t1")).text == text


@pytest.mark.parametrize("by", ["start", "reconcile"])
async def test_a_task_that_was_gone_is_asked_for_again(stand, by):
    async def is_gone():
        return (await stand.components.ledger.following.task("default", "t")).gone_at is not None

    async def is_back():
        return not await is_gone()

    async with stand.open() as agents:
        await stand.push(status("t", "working", at=1))
        stand.always(error(-32001, "Task not found"))
        stand.components.clock.advance(60)
        async with agents.following():
            await until(is_gone)

    stand.answer = stand.working
    async with stand.open() as agents:
        if by == "reconcile":
            assert (await agents.reconcile_now()).gone == 0
            assert await is_back()
        async with agents.following():
            await until(is_back)
            stand.always(result(snapshot("t", at=2)))
            stand.components.clock.advance(1000)
            await stand.ended("t")


async def test_a_new_task_that_the_agent_has_not_stored_yet_is_not_gone(quick):
    answers = [result(snapshot("t", at=2)), error(-32001), result(snapshot("t", "working", at=1))]

    async def answer(params):
        return answers.pop()

    quick.answer = answer
    async with quick.open() as agents, agents.following():
        await agents.send("go", key="k")
        await quick.ended("t")


async def test_a_source_whose_polls_fail_shows_why_until_one_succeeds(stand):
    async def default_status():
        found = await stand.components.ledger.following.agents()
        return next(each for each in found if each.source == "default")

    async def is_failing():
        return (await default_status()).last_error

    async with stand.reconciling() as agents:
        stand.always(httpx.Response(403, json={"detail": "the key s3cret has expired"}))
        stand.components.clock.advance(200)
        assert "the key *** has expired" in await until(is_failing)
        assert (await default_status()).failing_since <= stand.components.clock.now()

        stand.answer = stand.working
        await agents.reconcile_now()
        assert not await is_failing()


async def test_one_task_whose_answer_is_broken_holds_up_no_other(quick):
    async def answer(params):
        is_broken = params.get("id") == "t1"
        return httpx.Response(200, text="{") if is_broken else await quick.working(params)

    quick.answer = answer
    async with quick.open() as agents, agents.following():
        await agents.send("go", key="1")
        sent = await agents.send("go", key="2")
        await until(lambda: quick.asked("t1") > 2 and quick.asked(sent.task_id) > 2)


@pytest.mark.parametrize(
    "listed",
    [error(-32601), result({"tasks": 7}), result({"tasks": [], "nextPageToken": "endless"})],
)
async def test_many_tasks_are_asked_for_singly_if_the_list_is_of_no_use(quick, listed):
    async def answer(params):
        return listed if quick.method == "ListTasks" else await quick.working(params)

    quick.has_list = True
    quick.answer, ids = answer, [f"task-{number}" for number in range(60)]
    async with quick.open() as agents:
        await asyncio.gather(*(quick.push(status(each, "working", at=1)) for each in ids))
        async with agents.following():
            await until(lambda: all(map(quick.asked, ids)))
    assert len(quick.calls) <= len(ids) + 3


async def test_one_process_follows_and_another_takes_over_when_it_leaves(stand):
    other = type(stand)(stand.ledger)
    async with stand.open() as agents, other.open() as others:
        async with agents.following(["default"]), agents.following(["default"]):
            await agents.send("go", key="k")
            await until(lambda: stand.asked("t1"))
            waiting = others.following(["default"])
            await waiting.__aenter__()
            await until(lambda: stand.asked("t1") > 3)
            assert not other.calls
        await until(lambda: other.asked("t1"))
        await waiting.__aexit__(None, None, None)


async def test_only_the_tasks_that_the_list_does_not_settle_are_asked_for(stand):
    ids = [f"task-{number}" for number in range(60)]
    listed = {each: snapshot(each, "working", at=1) for each in ids[1:]}
    listed["task-1"] = snapshot("task-1", at=2)  # its artifacts may have been left out
    listed["task-2"] = snapshot("task-2", "working", at=1, artifacts={"a": "so far"})
    listed["task-3"] = snapshot("task-3", "working", at=2, text="Halfway")

    async def answer(params):
        if stand.method == "ListTasks":
            return result({"tasks": [each["task"] for each in listed.values()]})
        return result(snapshot(params["id"], at=2))

    stand.has_list, stand.answer = True, answer
    async with stand.open() as agents:
        await asyncio.gather(*(stand.push(status(each, "working", at=1)) for each in ids))
        stand.components.clock.advance(1000)
        async with agents.following():
            await stand.ended("task-0")
            await stand.ended("task-1")

        assert [(await stand.task(each)).text for each in ids[2:4]] == ["so far", "Halfway"]
        assert len(stand.calls) == 3


async def test_a_checkup_that_succeeds_clears_the_last_error(quick):
    async with quick.open() as agents:
        for answer, is_reachable in [(httpx.Response(401), False), (error(-32001), True)]:
            quick.always(answer)
            [checkup] = await agents.check("default")
            [found] = await quick.components.ledger.following.agents()
            assert checkup.reachable == (found.last_error is None) == is_reachable


async def test_streams_are_opened_at_once_after_a_restart_with_many_quiet_tasks(quick):
    ids, subscribed = [f"task-{number}" for number in range(60)], set()
    tasks = {each: snapshot(each, "working", at=1) for each in ids}

    async def answer(params):
        if quick.method == "ListTasks":
            return result({"tasks": [each["task"] for each in tasks.values()]})
        if quick.method == "SubscribeToTask":
            subscribed.add(params["id"])
            return stream(tasks[params["id"]], forever)
        return result(tasks[params["id"]])

    quick.serve_card(card("streaming"))
    quick.has_list, quick.answer = True, answer
    async with quick.open(max_streams=5) as agents:
        await asyncio.gather(*map(agents.track, ids))
        quick.components.clock.advance(1000)
        async with agents.following():
            await until(lambda: len(subscribed) == 5)
