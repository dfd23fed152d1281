"""Sending to agents on the official SDKs, with a real sidecar to hear their pushes."""

import asyncio
import subprocess
import sys

import pytest

from receiver import AgentError, KeyConflict, Part
from tests.agents.support import FULL_TEXT
from tests.support import environment, until

TEN_SENDS = """
import asyncio, sys
from receiver import Receiver

async def main():
    app = Receiver()
    async with app.running(dispatch=False):
        print("ready", flush=True)
        sys.stdin.readline()
        for sent in await asyncio.gather(*(app.send("go", key="k") for _ in range(10))):
            print("task", sent.task_id)

asyncio.run(main())
"""


async def test_streamed_chunks_reach_the_completed_handler_once_and_whole(shop):
    async with shop.open():
        task_id = shop.sidecar.json("send", "go", "--key", "k", "--ref", "order-1")["task_id"]
        assert await shop.settled_notes("ended") == [["completed", "order-1", [FULL_TEXT]]]
        assert (
            shop.sidecar.json("send", "go", "--key", "k", "--ref", "order-1")["task_id"] == task_id
        )
        assert shop.sidecar.cli("send", "stop", "--key", "k").returncode == 1


async def test_twenty_sends_of_one_key_from_two_processes_start_one_task(shop, agent):
    async with shop.open() as app:
        with subprocess.Popen(
            [sys.executable, "-c", TEN_SENDS],
            cwd=shop.sidecar.folder,
            env=environment(shop.sidecar.env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as other:
            while (line := other.stdout.readline()) != "ready\n":
                assert line
            print(file=other.stdin, flush=True)
            here = await asyncio.gather(*(app.send("go", key="k") for _ in range(10)))
            there = [line.split()[1] for line in other.stdout if line.startswith("task ")]

        assert [sent.task_id for sent in here] + there == list(agent.tasks) * 20
        assert len(agent.calls("send")) == 1
        with pytest.raises(KeyConflict, match="'k'"):
            await app.send("go on", key="k")
        with pytest.raises(KeyConflict):
            await app.send("go", key="k", ref="another order")
        second = await app.send("go", key="k2")
        assert list(agent.tasks) == [here[0].task_id, second.task_id]


async def test_a_send_that_failed_is_tried_again_with_a_token_of_its_own(shop, agent):
    async with shop.open() as app:
        agent.steer(faults={"send": ["refuse", "refuse"]})
        for _ in range(2):
            with pytest.raises(AgentError, match="HTTP 503"):
                await app.send("go", key="k")
        await app.send("go", key="k")

        assert await shop.settled_notes("ended") == [["completed", None, [FULL_TEXT]]]
        tries = agent.calls("send")
        assert len({call["message"]["messageId"] for call in tries}) == 1
        assert len({str(call["configuration"]) for call in tries}) == 3


async def test_a_send_whose_answer_was_lost_learns_its_task_from_a_push(shop, agent):
    async with shop.open() as app:
        agent.steer(faults={"send": ["lose answer"]})
        sent = await app.send("go", key="k", ref="order-1")

        assert list(agent.tasks) == [sent.task_id]
        assert await app.send("go", key="k", ref="order-1") == sent
        assert await shop.settled_notes("ended") == [["completed", "order-1", [FULL_TEXT]]]
        assert len(agent.calls("send")) == 1


async def test_a_caller_that_gave_up_finds_its_task_on_the_next_call(shop, agent):
    async with shop.open(shutdown_grace="0.5s") as app:  # the first call hangs until the end
        agent.steer(faults={"send": ["hang"]})
        first = asyncio.create_task(app.send("go", key="k"))
        await until(lambda: agent.tasks)
        first.cancel()
        await asyncio.wait([first])

        assert [(await app.send("go", key="k")).task_id] == list(agent.tasks)
        assert len(agent.calls("send")) == 1


async def test_a_task_that_stayed_silent_for_too_long_is_still_heard(shop, agent):
    async with shop.open(send_wait="0.2s") as app:
        agent.steer(faults={"send": ["lose answer"], "list": ["lack"] * 50}, pushes="drop")
        for _ in range(2):
            with pytest.raises(AgentError) as failure:
                await app.send("wait", key="k", ref="order-1")
            assert failure.value.lost
        agent.steer(pushes="once", open_gate=True)

        assert await shop.settled_notes("ended") == [["completed", "order-1", [FULL_TEXT]]]
        assert [(await app.send("wait", key="k", ref="order-1")).task_id] == list(agent.tasks)


@pytest.mark.parametrize("agent", ["1.0"], indirect=True)
async def test_the_scheduler_finds_a_lost_task_behind_120_newer_ones(sqlite_shop, agent):
    agent.offer()
    async with sqlite_shop.open(serve=False, send_wait=0) as app:
        agent.steer(faults={"send": ["lose answer"], "list": ["refuse"]})
        with pytest.raises(AgentError):
            await app.send("wait", key="k", ref="order-1")
        await asyncio.gather(*(app.send("wait", key=str(number)) for number in range(120)))

        async with sqlite_shop.components.agents.following():
            [task] = await until(lambda: app.get_tasks(ref="order-1"))
        assert (task.id, len(agent.tasks)) == (next(iter(agent.tasks)), 121)


CHAINS = """
@app.on_status("completed", topic="first", backoff=0.01)
def chain(run):
    run.send_on_success(f"go {run.attempt}", ref="second")
    if run.attempt == 1:
        raise RuntimeError("nothing is sent for this attempt")

@app.on_send_failure()
def told(send):
    note("told", [send.key, send.state, send.ref])
"""


@pytest.mark.parametrize("agent", ["1.0"], indirect=True)
async def test_the_sidecar_makes_queued_sends_and_those_of_a_success(shop, agent):
    async with shop.open(CHAINS) as app:
        shop.sidecar.json("send", "go", "--key", "k", "--topic", "first", "--queue")
        await until(lambda: len(shop.notes("ended")) == 2)
        await app.enqueue("go", key="late", ref="order-1", deadline=0)

        assert await shop.settled_notes("told") == [["late", "refused", "order-1"]]
        assert list(agent.tasks.values()) == [["go"], ["go 2"]]


async def test_an_answer_that_is_a_message_is_stored_like_any_other(shop, agent):
    async with shop.open(serve=False) as app:
        sent = await app.send("chat", key="k", context_id="talk")

        assert (sent.task_id, sent.context_id, sent.message.text) == (None, "talk", "Hello.")
        assert await app.send("chat", key="k", context_id="talk") == sent
        assert len(agent.calls("send")) == 1


async def test_every_kind_of_part_arrives_as_it_was_sent(shop):
    parts = [
        Part(text="wait é", metadata={"lang": "fr"}),
        Part(raw=b"\x00\xff", filename="a.bin", media_type="application/octet-stream"),
        Part(url="https://example.com/a.pdf", filename="a.pdf"),
        Part(data={"order": 7}),
    ]
    async with shop.open(serve=False) as app:
        sent = await app.send([*parts, {"kind": "text", "text": "x"}], key="k", metadata={"a": 1})

        [message] = (await app.get_task(sent.task_id)).history
        assert list(message.parts) == [*parts, Part(text="x")]
        assert message.metadata == {"a": 1}


async def test_cancel_is_safe_to_repeat_also_once_the_agent_has_purged_the_task(shop, agent):
    async with shop.open() as app:
        task_id = (await app.send("wait", key="k")).task_id
        await shop.reaches(task_id, "working")
        await app.cancel(task_id)
        await app.cancel(task_id)
        agent.steer(forget=task_id)
        await app.cancel(task_id)

        assert await shop.settled_notes("ended") == [["canceled", None, []]]


async def test_cancel_that_comes_too_late_records_how_the_task_ended(shop, agent):
    async with shop.open(serve=False) as app:
        task_id = (await app.send("go", key="k")).task_id
        await until(lambda: agent.state(task_id) == "completed")
        await app.cancel(task_id)

        assert (await app.get_task(task_id)).state == "completed"
