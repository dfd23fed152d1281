"""The harness with queued sends, and with an agent that fails."""

import pytest

from receiver import AgentError, Receiver
from receiver.testing import Harness, status_update


@pytest.fixture
def failures():
    return []


@pytest.fixture
def app(failures):
    app = Receiver()
    app.on_send_failure(name="note")(lambda send: failures.append((send.key, send.state)))
    return app


def test_a_queued_send_is_made_before_a_push_and_so_is_a_handlers(app):
    @app.on_status("completed", topic="draft")
    def review(task, run):
        run.send_on_success(f"Review {task.text}")

    with Harness(app) as harness:
        sent = app.sync.enqueue("Draft it", key="k", topic="draft")
        assert harness.sent == []
        harness.sync.push(status_update("completed", "this", task_id="sent-1"))
        assert app.sync.wait(sent).text == "this"
    assert [call.text for call in harness.sent] == ["Draft it", "Review this"]


@pytest.mark.parametrize("status", [400, 404, 422])
async def test_a_refusal_reaches_the_caller_or_the_handler(app, failures, status):
    async with Harness(app) as harness:
        harness.refuse_next_send(status)
        with pytest.raises(AgentError) as raised:
            await app.send("Called", key="called")
        assert raised.value.status == status
        harness.refuse_next_send(status)
        await app.enqueue("Queued", key="queued")
        await harness.advance(3600)
        assert (harness.sent, failures) == ([], [("queued", "refused")])
        with pytest.raises(ValueError, match="not 500"):
            harness.refuse_next_send(500)


async def test_a_busy_agent_gets_the_send_later(app, failures):
    async with Harness(app) as harness:
        harness.refuse_next_send(429)
        await app.enqueue("Queued", key="k")
        await harness.drain()
        assert harness.sent == []
        await harness.advance(60)
        assert (len(harness.sent), failures) == (1, [])


async def test_a_lost_answer_is_reported_and_not_sent_again(app, failures):
    async with Harness(app) as harness:
        harness.lose_next_answer()
        await app.enqueue("Lost", key="lost")
        await harness.advance(3600)
        assert failures == [("lost", "unsure")]
        harness.lose_next_answer()
        for _ in range(2):
            with pytest.raises(AgentError, match="may have started"):
                await app.send("Lost too", key="called")
        await app.enqueue("Fine", key="fine")
        await harness.drain()
    assert [call.text for call in harness.sent] == ["Lost", "Lost too", "Fine"]


def test_a_batch_is_done_once_its_items_have_ended_or_failed(app):
    done = []
    app.on_batch_done(name="report")(lambda batch: done.append(batch.counts))
    with Harness(app) as harness:
        harness.refuse_next_send()
        app.sync.send_batch("scores", {"a": "One", "b": "Two"})
        harness.sync.drain()
        assert done == []
        harness.sync.push(status_update("completed", task_id=harness.sent[0].task_id))
        assert done == [app.sync.get_batch("scores").counts] == [{"completed": 1, "refused": 1}]
