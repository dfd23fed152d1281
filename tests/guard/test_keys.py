"""The store of keys: several processes, their deaths, outages, and expiry."""

import asyncio
from contextlib import AsyncExitStack
from unittest import mock

import httpx
import pytest

from receiver.guard import middleware
from tests.guard.support import DIALECTS, MODES, Caller, process, task_id
from tests.ports import free_port
from tests.support import until


def command(at, port, ledger):
    args = ("guard", "--agent", at.agent_url, "--port", port, "--ledger", ledger)
    return process("receiver", *args, port=port)


async def test_fifty_copies_race_across_two_processes_and_one_of_them_dies(guarded, ledger_url):
    at, ports = await guarded(ledger_url, proxy=True), [free_port(), free_port()]
    async with AsyncExitStack() as stack:
        doomed, other = [
            await stack.enter_async_context(command(at, port, ledger_url)) for port in ports
        ]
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
        doomed.kill()
        with pytest.raises(httpx.TransportError):
            await lost

        async def is_unknown():
            answer = await at.caller.say("silent", "m2")
            assert answer.status_code == 409
            return "may be going on" in answer.text

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(middleware, "SHORT_WAIT", 0.05)
            await until(is_unknown)
        at.agent.gate.set()

        async def is_found():
            return (await callers[1].say("silent", "m2")).status_code == 200

        await until(is_found)
        assert at.agent.heard == ["one", "silent"]
        other.terminate()
        await until(lambda: other.poll() is not None)
        assert other.returncode == 0


async def test_a_send_whose_middleware_died_is_tried_anew(stored, ledger_url, short_wait):
    async def is_answered():
        return (await stored.caller.say("silent")).status_code == 200

    port = free_port()
    async with (
        process("tests.guard.agent", port, ledger_url, port=port) as replica,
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
    [mine] = one.guard._keys._calling.values()

    async def is_reclaimed():
        return (await two.guard._keys.find(mine.key)).owner != first_owner

    await until(is_reclaimed)
    monkeypatch.setattr(middleware, "SHORT_WAIT", 0.05)
    assert (await two.caller.say("silent", "slow")).status_code == 409
    assert task_id(await late.caller.say("new", "new"))
    one.agent.gate.set()
    assert task_id(await slow)
    assert one.agent.heard == two.agent.heard == ["silent"]


async def test_keys_last_for_keep_and_are_then_deleted(guarded, ledger_url, short_wait):
    at = await guarded(ledger_url, keep="1h")
    keys = at.guard._keys
    first = task_id(await at.caller.say("one"))
    with mock.patch.object(keys, "find", wraps=keys.find) as find:
        await at.caller.say("chat", "m2")
    [chat] = find.call_args.args

    async def is_deleted():
        return not await database.read(lambda tx: tx.run("guard_key", key=chat, now=0.0))

    database, calling = await keys.open(), asyncio.create_task(at.caller.say("silent", "m3"))
    await until(lambda: "silent" in at.agent.heard)
    keys.clock.advance(3500)
    assert task_id(await at.caller.say("one")) == first
    assert await keys._prune(database)
    assert not await is_deleted()

    keys.clock.advance(101)
    assert task_id(await at.caller.say("other")) != first
    assert (await at.caller.say("silent", "m3")).status_code == 409
    at.agent.gate.set()
    await calling
    assert await keys.find(chat) is None
    await until(is_deleted)
