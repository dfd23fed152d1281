"""Sends while something else happens: an outage, an erase, a reload, other callers."""

import asyncio
import sys

import httpx
import pytest
from msgspec.structs import replace

from receiver import AgentError, ReceiverError, Sent
from receiver.errors import CommitUnknown
from receiver.ledger.sends.outbox import tasks_arrived
from receiver.settings.model import Command
from tests.agents.scripted import ScriptedAgent, error, forever, result
from tests.agents.test_outbox import broken, guarded_card, sends_get
from tests.support import snapshot, status, until


def hold_sends(agent, then=None):
    """Sends are answered once the returned event is set: with `then`, or else with a task."""
    may_answer = asyncio.Event()

    async def answer(params):
        if "message" in params:
            await may_answer.wait()
            if then:
                return then
        return await agent.working(params)

    agent.answer = answer
    return may_answer


async def reaches(agent, key, state):
    async def is_there():
        send = await agent.send(key)
        return send and send.state == state and send

    return await until(is_there)


async def lose_connection(db):
    async with db.separate_connection() as connection:
        await connection.execute("SELECT pg_terminate_backend($1)", db._writer.get_server_pid())
    await until(lambda: db.owner is None)


@pytest.mark.parametrize("is_prompt", [True, False])
async def test_a_call_outlasts_a_lost_database_connection(postgres_url, is_prompt):
    agent = ScriptedAgent(postgres_url)
    may_answer = hold_sends(agent, httpx.Response(429))
    async with agent.open(still=True) as agents:
        ledger = agent.components.ledger
        await agents.enqueue("go", key="k")
        draining = asyncio.create_task(agent.drain())
        await until(lambda: agent.messages)
        await lose_connection(ledger.db)
        await ledger.sends.recover("default")  # as another replica would
        if not is_prompt:
            assert (await reaches(agent, "k", "sending")).unsure_at is None
        may_answer.set()
        await draining

        send = await agent.send("k")
        assert (send.state, send.unsure_at, await agent.failures()) == ("queued", None, [])


async def test_a_caller_hands_on_its_unsure_send_after_a_lost_database_connection(postgres_url):
    agent = ScriptedAgent(postgres_url)
    may_answer = hold_sends(agent, httpx.Response(504))
    async with agent.open() as agents:
        db = agent.components.ledger.db
        caller = asyncio.create_task(agents.send("go", key="k"))
        await until(lambda: agent.messages)
        await lose_connection(db)
        await db.register_owner()
        may_answer.set()
        with pytest.raises(AgentError, match="may have started"):
            await caller

        await until(lambda: agent.components.ledger.sends.next_unsure("default", 1))


@pytest.mark.parametrize("commit", [2, 3])  # the try's beginning, and its answer
@pytest.mark.parametrize("is_kept", [True, False])
async def test_a_commit_without_an_answer_leaves_no_send_unsure(
    quick, monkeypatch, commit, is_kept
):
    async with quick.open(still=True) as agents:
        await agents.send("go", key="the first also reads the card")
        db, commits = quick.components.ledger.db, []
        write = db.write

        async def failing(work):
            commits.append(work)
            if len(commits) != commit:
                return await write(work)
            if is_kept:
                await write(work)
            raise CommitUnknown("no answer")

        monkeypatch.setattr(db, "write", failing)
        await asyncio.gather(*(agents.enqueue("go", key=key) for key in "ab"))
        await quick.advance(0.6)

        assert [(await quick.send(key)).state for key in "ab"] == ["sent", "sent"]
        assert len(quick.messages) == 3


async def test_a_repeat_is_not_made_with_credentials_that_were_renewed_for_it(quick, tmp_path):
    program = 'import os; print(\'{"headers": {"X-Api-Key": "%d"}}\' % os.getpid())'
    command = Command(arguments=(sys.executable, "-Sc", program), folder=str(tmp_path))
    quick.serve_card(guarded_card())
    sends_get(quick, broken, httpx.Response(401))
    async with quick.open(still=True, source={"agent_credentials": command}) as agents:
        await agents.enqueue("go", key="k")
        await quick.advance(60)

        sends = [each for each in quick.requests if "Idempotency-Key" in each.headers]
        assert len({each.headers["X-Api-Key"] for each in sends}) == 1
        assert [each.state for each in await quick.failures()] == ["unsure"]


async def test_a_repeat_is_not_made_to_another_agent(quick):
    quick.serve_card(guarded_card())
    quick.serve_card(guarded_card(), at="http://127.0.0.1/new/.well-known/agent-card.json")
    sends_get(quick, broken)
    async with quick.open(still=True, send_wait=10) as agents:
        await agents.enqueue("go", key="k")
        await quick.drain()
    async with quick.open(still=True, send_wait=10, url="http://127.0.0.1/new"):
        await quick.advance(60)

        assert (len(quick.messages), len(await quick.failures())) == (1, 1)


async def test_a_caller_behind_another_meets_its_deadline_and_notices_a_cancel(quick):
    async with quick.open(source={"max_tasks": 1}) as agents, asyncio.timeout(20):
        await agents.send("go", key="takes the place")
        first = asyncio.create_task(agents.send("go", key="first"))
        await reaches(quick, "first", "queued")
        with pytest.raises(AgentError, match="still queued at its deadline"):
            await agents.send("go", key="second", deadline=0.1)

        await agents.cancel(Sent(None, None, key="first"))
        with pytest.raises(AgentError, match="discarded"):
            await first
        assert (len(quick.messages), await quick.failures()) == (1, [])


async def test_a_caller_who_cannot_begin_keeps_one_place_and_not_the_whole_queue(quick):
    async with quick.open(still=True, source={"max_tasks": 3}) as agents:
        ledger = quick.components.ledger
        stuck = quick.components.new_send("go", "stuck", {})
        await ledger.sends.enqueue(stuck, owner=await ledger.db.register_owner())
        for key in "abc":
            await agents.enqueue("go", key=key)
        await quick.drain()

        assert len(quick.messages) == 2


async def test_a_reply_does_not_wait_behind_sends_that_block(quick):
    may_answer = asyncio.Event()

    async def answer(params):
        if "taskId" not in params.get("message", {"taskId": ""}):
            await may_answer.wait()
        return result(snapshot("t", "input-required" if "id" in params else "working", at=1))

    quick.answer = answer
    async with quick.open() as agents, asyncio.timeout(20):
        agents._sender("default").calls("").bound = 64
        sends = asyncio.gather(*(agents.send("go", key=str(n)) for n in range(64)))
        await until(lambda: len(quick.messages) == 64)
        assert await agents.reply("t", "blue", key="r")
        may_answer.set()
        await sends


async def test_erase_waits_for_a_call_whose_answer_would_bring_the_content_back(stand):
    may_answer = hold_sends(stand)
    async with stand.open() as agents:
        eraser = stand.components.ledger.eraser
        caller = asyncio.create_task(agents.send("my secret", key="k", ref="customer"))
        await until(lambda: stand.messages)
        with pytest.raises(ReceiverError, match="under way"):
            await eraser.erase(ref="customer")
        may_answer.set()
        await caller

        assert (await eraser.erase(ref="customer")).tasks == 1


async def test_after_a_reload_a_waiting_caller_keeps_no_scheduler_with_the_old_settings(quick):
    async with quick.open(source={"max_tasks": 1}) as agents, quick.components.background():
        components, source = quick.components, quick.components.settings.source("default")
        await agents.send("go", key="takes the place")
        caller = asyncio.create_task(agents.send("go", key="waits"))
        await until(lambda: agents._followers["default"] == 2)
        await components.reload(replace(components.settings, sources={"default": source}))

        assert agents._schedulers["default"].done()
        await quick.push(status("t1", "completed", at=2))
        assert (await caller).task_id


async def test_a_listed_task_that_cannot_be_fetched_still_shows_that_its_send_arrived(quick):
    async def answer(params):
        if quick.method != "ListTasks":
            return httpx.Response(500)
        return result({"tasks": [snapshot("ours", at=1, history=quick.messages)["task"]]})

    quick.has_list, quick.answer = True, answer
    async with quick.open(still=True, send_wait=10) as agents:
        await agents.enqueue("go", key="k")
        await quick.advance(20)

        assert ((await quick.send("k")).state, await quick.failures()) == ("sent", [])


async def test_a_deadline_fires_although_asking_for_its_task_breaks(quick, logged):
    async with quick.open(still=True) as agents:
        await agents.send("go", key="k", deadline=5)
        quick.answer = lambda params: 1 / 0
        async with asyncio.timeout(20):
            await quick.advance(6)

        assert (len(logged("task.overdue")), len(logged("background.failed"))) == (1, 1)


async def test_a_failing_agent_is_probed_with_the_account_whose_call_failed(quick, tmp_path):
    program = 'test -n "$RECEIVER_ACCOUNT" && echo \'{"headers": {"X-Api-Key": "1"}}\''
    command = Command(arguments=("sh", "-c", program), folder=str(tmp_path))
    quick.always(httpx.Response(503))
    async with quick.open(source={"agent_credentials": command}) as agents:
        following = quick.components.ledger.following
        with pytest.raises(AgentError):
            await agents.send("go", key="k", account="customer")
        assert await following.is_failing("default")
        quick.always(error(-32001))
        await agents._sender("default").agent.recheck()

        assert not await following.is_failing("default")


async def test_a_result_that_was_recorded_before_a_crash_settles_its_send(quick, monkeypatch):
    message = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "Hello."}]}
    quick.always(result({"message": message}))
    async with quick.open(still=True, send_wait=10) as agents:
        sends = quick.components.ledger.sends
        mark_sent = sends.mark_sent

        async def break_once(*arguments):
            monkeypatch.setattr(sends, "mark_sent", mark_sent)
            raise RuntimeError

        monkeypatch.setattr(sends, "mark_sent", break_once)
        sent = await agents.enqueue("go", key="k")
        await quick.advance(20)

        assert await quick.failures() == []
        assert (await quick.components.results.wait(sent)).text == "Hello."


async def test_accounts_whose_calls_hang_do_not_stop_another(quick):
    command = Command(arguments=("echo", '{"headers": {}}'))

    async def answer(params):
        if "message" in params and params["message"]["parts"] == [{"text": "hangs"}]:
            await forever()
        return await quick.working(params)

    quick.answer, source = answer, {"agent_credentials": command}
    async with quick.open(source=source, shutdown_grace=0) as agents, agents.following():
        await asyncio.gather(
            *(agents.enqueue("hangs", key=str(n), account=str(n % 4)) for n in range(80))
        )
        await until(lambda: len(quick.messages) == 64)
        for key in "abc":
            await agents.enqueue("go", key=key, account="well")

        await reaches(quick, "c", "sent")


async def test_pushes_and_the_outbox_do_not_deadlock_over_the_same_sends(postgres, postgres_url):
    stand, replica = ScriptedAgent(postgres_url), ScriptedAgent(postgres_url)
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    async with stand.open(still=True), replica.open(still=True):
        ledger = stand.components.ledger
        for name in "ab":
            await stand.app.enqueue("go", key=name)
        first, second = [await stand.send(name) for name in "ab"]
        discards = []

        async def record_in_the_other_order(tx):
            await tasks_arrived(tx, [(second.key, "key of b", "b", None)], 0)
            discards.append(asyncio.gather(*map(ledger.sends.discard, (first, second))))
            await until(lambda: asyncio.to_thread(postgres.sql, postgres_url, waiting))
            await tasks_arrived(tx, [(first.key, "key of a", "a", None)], 0)

        await replica.components.ledger.db.write(record_in_the_other_order)

        assert await discards[0] == [False, False]
