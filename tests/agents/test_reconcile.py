"""Finding what agents on the official SDKs never pushed."""

import pytest

from tests.agents.support import FULL_TEXT
from tests.support import until

ALWAYS_FAILS = """
@app.on_update(max_attempts=1)
async def fails(update):
    note("attempts", update.id)
    raise ValueError("a redelivery would give this run another attempt")
"""


async def test_a_task_that_completed_while_the_sidecar_was_down_is_handled_once(shop, agent):
    async with shop.open() as app:
        task_id = (await app.send("wait", key="k", ref="order-1")).task_id
        await shop.reaches(task_id, "working")
        assert shop.sidecar.stop() == 0
        agent.steer(open_gate=True)
        await until(lambda: agent.state(task_id) == "completed")
        shop.sidecar.start()

        assert await shop.settled_notes("ended") == [["completed", "order-1", [FULL_TEXT]]]


# SDK 0.3 itself does not notice such a crash: its GetTask says `working` for good.
@pytest.mark.parametrize("agent", ["1.0", "0.3 on 1.x"], indirect=True)
async def test_the_failed_handler_runs_for_an_executor_that_raised(shop, agent):
    async with shop.open(reconcile_after="0.2s") as app:
        task_id = (await app.send("crash", key="k")).task_id
        await shop.reaches(task_id, "working")
        agent.steer(open_gate=True)

        assert await shop.settled_notes("ended") == [["failed", None, []]]
        assert shop.sidecar.events("reconcile.found")


async def test_a_task_that_goes_quiet_is_asked_for(shop, agent):
    async with shop.open(reconcile_after="0.2s") as app:
        agent.steer(pushes="drop")
        await app.send("wait", key="k")
        await until(lambda: agent.calls("get"))
        agent.steer(open_gate=True)

        assert await shop.settled_notes("ended") == [["completed", None, [FULL_TEXT]]]


async def test_doubled_chunks_are_put_right_before_the_completed_handler_runs(shop, agent):
    async with shop.open(reconcile_hold="60s") as app:
        agent.steer(pushes="twice")
        task_id = (await app.send("go", key="k")).task_id

        assert await shop.settled_notes("ended") == [["completed", None, [FULL_TEXT]]]
        if agent.protocol == "1.0":  # 0.3 pushes whole tasks, which leave no doubt
            assert {"id": task_id} in agent.calls("get")


async def test_reconciling_a_task_whose_pushes_all_arrived_changes_nothing(shop, agent):
    async with shop.open(ALWAYS_FAILS) as app:
        task_id = (await app.send("ask", key="k")).task_id
        await shop.reaches(task_id, "input-required")
        await until(lambda: not agent.steer()["pushing"])
        attempts = await shop.settled_notes("attempts")
        before = await shop.summary()

        result = shop.sidecar.json("reconcile")

        assert (result["tasks"], result["updates"], result["failed"]) == (1, 0, 0)
        assert await shop.settled_notes("attempts") == attempts
        after = await shop.summary()
        assert (after.updates, after.runs) == (before.updates, before.runs)


async def test_a_task_that_the_agent_has_purged_is_shown_as_gone(shop, agent):
    async with shop.open(serve=False) as app:
        task_id = (await app.send("ask", key="k")).task_id
        await until(lambda: agent.state(task_id) == "input-required")
        await shop.components.agents.reconcile_now()
        agent.steer(forget=task_id)

        assert (await shop.components.agents.reconcile_now()).gone == 1
        assert shop.sidecar.json("show", task_id)["gone"]
