"""The store of keys: several processes, their deaths, outages, and expiry."""

import asyncio
import signal
from contextlib import AsyncExitStack
from unittest import mock

import httpx
import pytest

from receiver.guard import keys, middleware
from tests.guard.support import DIALECTS, MODES, Caller, command, process, task_id
from tests.ports import free_port
from tests.support import until


async def test_fifty_copies_race_across_two_processes_and_one_of_them_dies(
    guarded, ledger_url, tmp_path, short_wait, monkeypatch
):
    at, ports = await guarded(ledger_url, proxy=True), [free_port(), free_port()]
    async with AsyncExitStack() as stack:
        commands = [command(at.agent_url, port, tmp_path, "--ledger", ledger_url) for port in ports]
        doomed, other = await asyncio.gather(*map(stack.enter_async_context, commands))
        callers = [await stack.enter_async_context(Caller(f"http://127.0.0.1:{p}")) for p in ports]

        async def copy(number):
            form = {"dialect": DIALECTS[number // 2 % 4], "mode": MODES[number % 3]}
            while (answer := await callers[number % 2].say("one", **form)).status_code == 409:
                pass
            return task_id(answer)

        assert len(set(await asyncio.gather(*map(copy, range(50))))) == 1
        assert at.agent.heard == ["one"]

        lost = asyncio.create_task(callers[0].say("silent", "m2"))
        await until(lambda: "silent" in at.agent.heard)
        doomed.send_signal(signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            await lost

        async def is_unknown():
            answer = await at.caller.say("silent", "m2")
            assert answer.status_code == 409
            return "may be going on" in answer.text

        async def is_found():
            return (await at.caller.say("silent", "m2")).status_code == 200

        monkeypatch.setattr(keys, "TAKEOVER", 0)
        await until(is_unknown)
        at.agent.gate.set()
        await until(is_found)
        assert task_id(await callers[1].say("silent", "m2"))
        assert at.agent.heard == ["one", "silent"]
        other.send_signal(signal.SIGTERM)
        await until(lambda: other.poll() is not None)
        assert other.returncode == 0


async def test_a_send_whose_middleware_died_is_tried_anew(stored, store_url, short_wait):
    async def is_answered():
        stored.guard._keys.clock.advance(keys.TAKEOVER)
        return (await stored.caller.say("silent")).status_code == 200

    port = free_port()
    async with (
        process("tests.guard.replica", port, store_url, port=port) as replica,
        Caller(f"http://127.0.0.1:{port}") as caller,
    ):
        assert task_id(await caller.say("one", "m0"))
        lost = asyncio.create_task(caller.say("silent"))
        for text in ("one", "silent"):
            assert await asyncio.to_thread(replica.stdout.readline) == f"{text}\n"
        stored.agent.gate.set()
        assert not await is_answered()
        replica.kill()
        with pytest.raises(httpx.TransportError):
            await lost
    await until(is_answered)
    assert (await stored.caller.say("one", "m0")).status_code == 409  # its task died too
    assert stored.agent.heard == ["silent"]


async def test_an_outage_refuses_sends_and_forgets_no_call(
    guarded, postgres, postgres_url, monkeypatch
):
    one, two = await guarded(postgres_url), await guarded(postgres_url)
    slow = asyncio.create_task(one.caller.say("silent", "slow"))
    ending = asyncio.create_task(two.caller.say("silent", "ending"))
    await until(lambda: one.agent.heard and two.agent.heard)
    first_owner = (await one.guard._keys.open()).owner
    await asyncio.to_thread(postgres.stop)

    late = await guarded(postgres_url)
    for at in (one, late):
        refused = await at.caller.say("new", "new")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert (await at.caller.get("/.well-known/agent-card.json")).status_code == 200
    two.agent.gate.set()
    task = task_id(await ending)
    await asyncio.to_thread(postgres.start)

    async def has_its_task():
        answer = await two.caller.say("silent", "ending")
        return answer.status_code == 200 and task_id(answer) == task

    await until(has_its_task)
    [key] = one.guard._keys._calling.values()

    async def is_reclaimed():
        return (await two.guard._keys.find(key, "failed")).owner != first_owner

    await until(is_reclaimed)
    monkeypatch.setattr(middleware, "SHORT_WAIT", 0.05)
    assert (await two.caller.say("silent", "slow")).status_code == 409
    assert task_id(await late.caller.say("new", "new"))
    one.agent.gate.set()
    assert task_id(await slow)
    assert one.agent.heard == two.agent.heard == ["silent"]


async def test_a_replica_that_lost_its_connection_has_time_to_come_back(
    guarded, postgres_url, short_wait
):
    one, two = await guarded(postgres_url), await guarded(postgres_url)
    two.agent.gate.set()
    first = asyncio.create_task(one.caller.say("silent"))
    await until(lambda: one.agent.heard)
    database = await one.guard._keys.open()
    with mock.patch.object(one.guard._keys, "_catch_up"):
        owner = database.owner
        await database._writer.close()

        async def is_missing():
            return not await database.live_owners([owner])

        await until(is_missing)
        for seconds in (0, keys.TAKEOVER / 2):
            two.guard._keys.clock.advance(seconds)
            assert (await two.caller.say("silent")).status_code == 409
    await one.guard._keys._catch_up(database)
    two.guard._keys.clock.advance(keys.TAKEOVER)
    assert (await two.caller.say("silent")).status_code == 409
    one.agent.gate.set()
    assert task_id(await first)
    assert two.agent.heard == []


async def test_keys_last_for_keep_and_are_then_deleted(guarded, ledger_url, short_wait):
    at = await guarded(ledger_url, keep="1h")
    store = at.guard._keys
    first = task_id(await at.caller.say("one"))
    with mock.patch.object(store, "find", wraps=store.find) as find:
        await at.caller.say("chat", "m2")
    [chat, _] = find.call_args.args

    async def is_deleted():
        return not await database.read(lambda tx: tx.run("guard_key", key=chat, now=0.0))

    database, calling = await store.open(), asyncio.create_task(at.caller.say("silent", "m3"))
    await until(lambda: "silent" in at.agent.heard)
    store.clock.advance(3500)
    assert task_id(await at.caller.say("one")) == first
    assert await store._prune()
    assert not await is_deleted()

    store.clock.advance(101)
    assert task_id(await at.caller.say("other")) != first
    assert (await at.caller.say("silent", "m3")).status_code == 409
    at.agent.gate.set()
    await calling
    assert await store.find(chat, "failed") is None
    await until(is_deleted)
