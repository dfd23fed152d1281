import pytest

from receiver import Receiver, Task
from receiver.testing import Harness, artifact_update, status_update

app = Receiver()


@app.on_status("completed")
async def refund(task: Task, resources: list) -> None:
    resources.append((task.ref, task.text))


@app.on_overdue()
async def give_up(task: Task) -> None:
    await app.cancel(task.id, source=task.source)


@pytest.mark.asyncio
async def test_a_redelivery_refunds_once():
    refunds = []
    async with Harness(app, resources=refunds) as harness:
        await harness.push(artifact_update("12.50"), ref="order-17")
        completed = status_update("completed")
        await harness.push(completed)
        assert (await harness.push(completed)).result == "duplicate"
    assert refunds == [("order-17", "12.50")]


@pytest.mark.asyncio
async def test_a_task_that_hangs_is_cancelled():
    async with Harness(app) as harness:
        await app.send("Refund it", key="order-17", deadline=600)
        await harness.advance(600)
        assert [call.kind for call in harness.sent] == ["send", "cancel"]
