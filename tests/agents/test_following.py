"""Following tasks on the official SDKs by push, stream and polling, given only a URL."""

import asyncio

import pytest
from msgspec import Struct

from receiver import AgentError, Part
from tests.agents.script import CHUNKS
from tests.agents.support import FULL_TEXT, Shop
from tests.server.forked import Forked
from tests.support import until

both_bindings = pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
on_new_sdk = pytest.mark.parametrize("agent", ["1.0"], indirect=True)
COMPLETED = [["completed", None, [FULL_TEXT]]]


@both_bindings
async def test_an_agent_that_offers_push_pushes_and_is_not_streamed(sqlite_shop, agent, binding):
    agent.offer("pushNotifications", "streaming", binding=binding)
    async with sqlite_shop.open() as app:
        await app.send("wait", key="k")
        agent.steer(open_gate=True)

        assert await sqlite_shop.settled_notes("ended") == COMPLETED
        await until(sqlite_shop.has_had_a_push)
        status = await sqlite_shop.agent_status()
        assert (status.binding, status.version, status.updates) == (binding, agent.protocol, "push")
        assert not agent.calls("subscribe")


@both_bindings
@pytest.mark.parametrize(
    ("agent", "source"), [("1.0", ""), ("0.3 on 1.x", 'updates = "stream"')], indirect=["agent"]
)
async def test_a_stream_brings_each_chunk_once(sqlite_shop, agent, binding, source):
    agent.offer("streaming", binding=binding)
    async with sqlite_shop.open(serve=False, source=source) as app:
        sent = await app.send("paced", key="k")
        updates = asyncio.create_task(sqlite_shop.updates(sent))
        await until(lambda: agent.streams)
        for count in range(1, len(CHUNKS)):  # singly, so that no poll can find several at once
            agent.steer(steps=1)
            await sqlite_shop.has_text(sent.task_id, "".join(CHUNKS[:count]))
        agent.steer(steps=1)

        chunks = [update for update in await updates if update.kind == "artifact"]
        assert [chunk.text for chunk in chunks] == CHUNKS
        assert not any(chunk.ambiguous for chunk in chunks)
        assert (await app.wait(sent)).text == FULL_TEXT
        assert "ush" not in str(agent.calls("send"))


@both_bindings
async def test_an_agent_that_offers_nothing_is_polled_quickly(sqlite_shop, agent, binding):
    agent.offer(binding=binding)
    async with sqlite_shop.open(serve=False, reconcile_after="1h") as app:
        sent = await app.send("wait", key="k")
        waiting = asyncio.create_task(app.wait(sent, timeout=30))
        await until(lambda: len(agent.calls("get")) >= 3)
        agent.steer(open_gate=True)

        assert (await waiting).text == FULL_TEXT
        assert not agent.calls("subscribe")


@pytest.mark.parametrize("agent", ["0.3"], indirect=True)
async def test_the_old_sdk_is_not_subscribed_to_since_it_would_double_chunks(sqlite_shop, agent):
    agent.offer("streaming")
    async with sqlite_shop.open(serve=False) as app:
        sent = await app.send("wait", key="k")
        waiting = asyncio.create_task(app.wait(sent, timeout=30))
        await until(lambda: agent.calls("get") or agent.calls("subscribe"))
        agent.steer(open_gate=True)

        assert (await waiting).text == FULL_TEXT


class Order(Struct):
    id: int


@both_bindings
async def test_parts_come_back_as_they_were_sent(sqlite_shop, agent, binding):
    agent.offer(binding=binding)
    parts = [Part(text="echo é"), Part(url="https://example.com/a.pdf", filename="a.pdf")]
    async with sqlite_shop.open(serve=False) as app:
        task = await app.wait(await app.send([*parts, Order(id=7)], key="k"), timeout=30)

        assert list(task.artifacts[0].parts) == [*parts, Part(data={"id": 7})]
        assert task.parse(Order) == Order(id=7)


@on_new_sdk
@both_bindings
async def test_questions_replies_and_cancel_work_with_a_tenant(sqlite_shop, agent, binding):
    agent.offer("streaming", binding=binding, url=agent.url, tenant="shop")
    if binding == "HTTP+JSON":  # the SDK serves tenants at /TENANT/PREFIX
        agent.offer("streaming", binding=binding, url=agent.url + "shop", tenant="rest")
    async with sqlite_shop.open(serve=False) as app:
        sent = await app.send("ask", key="k")
        for number in (1, 2):
            assert (await app.wait(sent, timeout=30)).text == f"Question {number}?"
            await app.reply(sent.task_id, "red", key=f"r{number}")
        assert (await app.wait(sent, timeout=30)).text == FULL_TEXT

        other = await app.send("wait", key="k2")
        await app.cancel(other.task_id)
        await app.cancel(other.task_id)
        assert (await app.wait(other, timeout=30)).state == "canceled"
        for call in agent.steer()["calls"]:
            assert call["params"].get("tenant") == "shop" or call["path"].startswith("/shop/rest/")


async def half_streamed(shop, agent):
    """A task whose stream has brought "Well, ha". The next chunk is "ha" again."""
    task_id = (await shop.app.send("paced", key="k")).task_id
    await until(lambda: agent.streams)
    agent.steer(steps=2)
    await shop.has_text(task_id, "Well, ha")
    return task_id


async def streams_the_rest(shop, agent, task_id):
    await shop.has_text(task_id, "Well, haha")
    await until(lambda: len(agent.calls("subscribe")) > 1 and agent.streams)
    agent.steer(steps=2)

    assert await shop.settled_notes("ended") == COMPLETED
    chunks = [update.text for update in await shop.updates(task_id) if update.kind == "artifact"]
    assert "".join(chunks) == FULL_TEXT
    assert len(agent.calls("send")) == 1


@on_new_sdk
async def test_a_sidecar_that_is_killed_in_mid_stream_goes_on_after_a_restart(shop, agent):
    agent.offer("streaming")
    async with shop.open():
        task_id = await half_streamed(shop, agent)
        shop.sidecar.kill()
        await until(lambda: not agent.streams)
        agent.steer(steps=1)
        shop.sidecar.start()
        await streams_the_rest(shop, agent, task_id)


@on_new_sdk
@both_bindings
async def test_a_stream_that_breaks_is_opened_again(sqlite_shop, agent, binding):
    agent.offer("streaming", binding=binding)
    async with sqlite_shop.open(workers=0):
        task_id = await half_streamed(sqlite_shop, agent)
        agent.steer(break_streams=True, steps=1)
        await streams_the_rest(sqlite_shop, agent, task_id)


@on_new_sdk
async def test_a_replica_takes_over_a_stream(tmp_path, postgres_url, agent):
    agent.offer("streaming")
    shop = Shop(tmp_path, postgres_url, agent)
    try:
        async with shop.open(workers=0):
            task_id = await half_streamed(shop, agent)
            with Forked(tmp_path, None, ledger=postgres_url):
                assert len(agent.calls("subscribe")) == 1
                shop.sidecar.kill()
                agent.steer(steps=1)
                await streams_the_rest(shop, agent, task_id)
    finally:
        shop.close()


@on_new_sdk
async def test_tasks_beyond_max_streams_are_polled(sqlite_shop, agent):
    agent.offer("streaming")
    async with sqlite_shop.open(serve=False, max_streams=2) as app:
        sent = [await app.send("wait", key=str(number)) for number in range(4)]
        waiting = asyncio.gather(*(app.wait(each, timeout=30) for each in sent))
        await until(lambda: agent.streams == 2 and len(agent.calls("get")) > 4)
        assert len(agent.calls("subscribe")) == 2
        agent.steer(open_gate=True)

        assert [task.text for task in await waiting] == [FULL_TEXT] * 4


@on_new_sdk
async def test_track_adopts_tasks_that_are_running_or_have_ended(shop, agent, tmp_path):
    agent.offer("streaming")
    (tmp_path / "elsewhere").mkdir()
    elsewhere = Shop(tmp_path / "elsewhere", str(tmp_path / "elsewhere.db"), agent)
    async with elsewhere.open(serve=False) as app:
        ended = (await app.wait(await app.send("go", key="1"), timeout=30)).id
        running = (await app.send("wait", key="2")).task_id
    elsewhere.close()

    async with shop.open(workers=0) as app:
        for _ in range(2):
            await app.track(ended, ref="ended")
            sent = await app.track(running, ref="running", topic="t")
        await until(lambda: agent.streams)
        agent.steer(open_gate=True)
        assert (await app.wait(sent, timeout=30, handled=True)).topic == "t"

        notes = await shop.settled_notes("ended")
        assert notes == [["completed", ref, [FULL_TEXT]] for ref in ("ended", "running")]
        with pytest.raises(AgentError, match="not found") as unknown:
            await app.track("typo")
        assert unknown.value.code == -32001


@on_new_sdk
@both_bindings
async def test_many_open_tasks_are_listed_at_start(sqlite_shop, agent, binding):
    agent.offer(binding=binding)
    async with sqlite_shop.open(serve=False) as app:
        sent = await asyncio.gather(*(app.send("wait", key=str(n)) for n in range(110)))
        agent.steer(open_gate=True)
        await until(lambda: all(agent.state(each.task_id) == "completed" for each in sent))
        sqlite_shop.components.clock.advance(5)

        async def all_completed():
            return len(await app.get_tasks(state="completed")) == len(sent)

        async with sqlite_shop.components.agents.following():
            await until(all_completed)
        assert (await app.get_task(sent[0].task_id)).text == FULL_TEXT
        assert (len(agent.calls("list")), len(agent.calls("get"))) == (2, 0)
