"""The harness with topics, waiting, deadlines, limits and a host app."""

import asyncio
import warnings
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI

from receiver import Receiver
from receiver.testing import Harness, artifact_update, status_update

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Using `httpx` with")  # it would rather use httpx2
    from fastapi.testclient import TestClient


@pytest.fixture
def app():
    return Receiver()


@pytest.fixture
def seen():
    return []


async def test_a_topic_comes_from_a_push_a_send_or_tracking(app, seen):
    app.on_status("completed", topic="score", name="scored")(lambda task: seen.append(task.id))
    async with Harness(app) as harness:
        await harness.push(status_update("working", task_id="pushed"), topic="score")
        await app.send("Score it", key="a", topic="score")
        await app.send("Refund it", key="b", topic="refund")
        await app.track("adopted", topic="score")
        for task_id in ("pushed", "sent-1", "sent-2", "adopted", "plain"):
            await harness.push(status_update("completed", task_id=task_id))
        assert [task.id for task in await app.get_tasks(topic="score")] == seen
    assert seen == ["pushed", "sent-1", "adopted"]


async def test_wait_returns_a_question_only_while_it_has_no_reply(app):
    async with Harness(app) as harness:
        sent = await app.send("Refund it", key="k")
        await harness.push(status_update("input-required", "Why?", task_id=sent.task_id))
        assert (await app.wait(sent)).text == "Why?"
        waiting = asyncio.create_task(app.wait(await app.reply(sent.task_id, "Broken", key="r")))
        with pytest.raises(TimeoutError, match="is input-required"):
            await app.wait(sent, timeout=0.05)
        await harness.push(status_update("auth-required", "Who?", task_id=sent.task_id))
        assert (await waiting).text == "Who?"


async def test_handled_passes_over_a_question_that_a_handler_answers(app):
    @app.on_status("input-required")
    async def confirm(run):
        await run.reply("Yes")

    async with Harness(app) as harness:
        waiting = asyncio.create_task(app.wait("task-1", handled=True))
        await harness.push(status_update("input-required", "Sure?"))
        await harness.push(artifact_update("Refunded"))
        await harness.push(status_update("completed"))
        assert (await waiting).text == "Refunded"


async def test_advance_fires_each_deadline_at_its_time(app, seen):
    @app.on_overdue()
    async def try_once_more(task):
        seen.append(task.ref)
        if task.ref == "first":
            await app.send("Again", key="again", ref="again", deadline=60)

    async with Harness(app) as harness:
        await app.send("Score it", key="a", ref="first", deadline=60)
        await app.track("adopted", ref="adopted", deadline=130)
        await harness.advance(59)
        assert seen == []
        await harness.advance(70)
        assert seen == ["first", "again"]
        await harness.advance(86400)
    assert seen == ["first", "again", "adopted"]


async def test_advance_keeps_to_a_rate_and_leaves_paused_runs_waiting(app, seen):
    app.on_status("completed", rate="2/m", name="mail")(lambda task: seen.append(task.id))
    async with Harness(app) as harness:
        for number in range(6):
            await harness.push(status_update("completed", task_id=f"t{number}"))
        assert len(seen) == 1
        await harness.advance(61)
        assert len(seen) == 3
        await harness.pause("mail")
        await harness.advance(86400)
        assert len(await harness.runs(state="pending")) == 3
        await harness.resume("mail")
        assert len(seen) == 4
        await harness.advance(61)
        assert len(seen) == 6
        with pytest.raises(ValueError, match="no handler 'mial'"):
            await harness.pause("mial")


@pytest.fixture
def host(app, seen, tmp_path, monkeypatch):
    """A FastAPI app with the documented lifespan."""
    monkeypatch.chdir(tmp_path)
    app.on_status("completed", name="book")(lambda task: seen.append((task.ref, task.text)))

    @asynccontextmanager
    async def lifespan(host):
        async with app.running():
            yield

    host = FastAPI(lifespan=lifespan)
    host.mount("/a2a", app.asgi)

    @host.post("/orders/{order}")
    async def place(order: str):
        return (await app.send("Score it", key=order, ref=order)).task_id

    @host.delete("/tasks/{task_id}")
    async def cancel(task_id: str):
        await app.cancel(task_id)

    yield host
    assert not list(tmp_path.iterdir())


async def test_a_hosts_lifespan_runs_inside_the_harness(app, host, seen):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://host")
    async with Harness(app) as harness:
        async with host.router.lifespan_context(host), client:
            task_id = (await client.post("/orders/17")).json()
        await harness.push(status_update("completed", "Fine", task_id=task_id))
    assert seen == [("17", "Fine")]


async def test_a_test_client_that_blocks_the_loop_works_too(app, host, seen):
    async with Harness(app) as harness:
        token = {"X-A2A-Notification-Token": (await app.push_config())["token"]}
        with TestClient(host) as client:
            kept, dropped = (client.post(f"/orders/{order}").json() for order in (17, 18))
            client.delete(f"/tasks/{dropped}").raise_for_status()
            ending = status_update("completed", "Fine", task_id=kept)
            client.post("/a2a/push", json=ending, headers=token).raise_for_status()
            await harness.drain()
        assert (await app.get_task(dropped)).state == "canceled"
    assert seen == [("17", "Fine")]
