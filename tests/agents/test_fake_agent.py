"""The harness's agent, under the calls that take labels and questions."""

from msgspec import Struct

from receiver import Receiver
from receiver.testing import Harness
from tests.support import status


class Order(Struct):
    id: int


async def test_sent_and_tracked_tasks_reach_the_handlers_of_their_topic():
    app, seen = Receiver(), []

    @app.on_status("completed", topic="score")
    async def scored(task):
        seen.append(("scored", task.ref))

    @app.on_overdue()
    async def late(task):
        seen.append(("late", task.ref))

    async with Harness(app) as harness:
        sent = await app.send(Order(id=7), key="k", ref="sent", topic="score")
        await app.track("elsewhere", ref="tracked", topic="score", deadline=60)
        await harness.push(status(sent.task_id))
        await harness.advance(61)
        await harness.push(status("elsewhere"))

        assert seen == [("scored", "sent"), ("late", "tracked"), ("scored", "tracked")]
        assert [call.message.parts[0].data for call in harness.sent] == [{"id": 7}]


async def test_only_a_reply_to_the_current_question_is_sent():
    app = Receiver()
    async with Harness(app) as harness:
        first = await harness.push(status("t", "input-required", at=1, text="Spend $5?"))
        second = await harness.push(status("t", "input-required", at=2, text="Spend $5000?"))

        assert await app.reply("t", "yes", key="1", question=first.update) is None
        assert await app.reply("t", "no", key="2", question=second.update)
        assert await app.reply("unknown", "yes", key="3") is None
        assert [call.text for call in harness.sent] == ["no"]
