"""What a repeat gets from an agent on the Python SDK."""

import asyncio
import itertools
from datetime import UTC, datetime

import pytest
from a2a.client import ClientConfig, create_client
from a2a.client.errors import A2AClientError
from a2a.helpers import new_text_message
from a2a.server.context import ServerCallContext
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Role, SendMessageRequest, Task
from a2a.types import TaskState as States

from receiver.errors import LedgerUnavailable
from tests.guard.agent import Named
from tests.guard.support import DIALECTS, MODES, documents, events, request, task_id
from tests.support import until


async def sdk_send(at, dialect, mode, text, key, **fields):
    """The events that the SDK's own client makes of the answer."""
    binding, version = dialect.split()
    name, url = ("JSONRPC", at.url + "/") if binding == "rpc" else ("HTTP+JSON", at.url + "/rest")
    card = AgentCard(
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding=name, protocol_version=version)
        ],
        capabilities=AgentCapabilities(streaming=True),
    )
    at.caller.headers.pop("A2A-Version", None)
    config = ClientConfig(
        streaming=mode == "streamed",
        polling=mode == "at once",
        httpx_client=at.caller,
        supported_protocol_bindings=[name],
    )
    message = new_text_message(text, role=Role.ROLE_USER, **fields)
    message.message_id = key
    client = await create_client(card, config)
    return [each async for each in client.send_message(SendMessageRequest(message=message))]


async def state_of(at, task):
    found = await at.agent.tasks.get(task, ServerCallContext(user=Named("")))
    return found.status.state


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_sdks_client_repeats_a_message_and_a_reply(both, dialect):
    for mode in MODES:
        both.agent.heard.clear()
        task = (await sdk_send(both, dialect, mode, "ask", f"q {mode}"))[0].task
        await reaches(both, task.id, States.TASK_STATE_INPUT_REQUIRED)
        [again] = await sdk_send(both, dialect, mode, "ask", f"q {mode}")
        assert again.task.id == task.id
        assert again.task.status.state == States.TASK_STATE_INPUT_REQUIRED

        ids = {"task_id": task.id, "context_id": task.context_id}
        await sdk_send(both, dialect, mode, "blue", f"r {mode}", **ids)
        await reaches(both, task.id, States.TASK_STATE_COMPLETED)
        [again] = await sdk_send(both, dialect, mode, "blue", f"r {mode}", **ids)
        assert again.task.id == task.id
        assert [part.text for part in again.task.artifacts[0].parts] == ["echo: ", "blue"]
        assert both.agent.heard == ["ask", "blue"]


async def reaches(at, task, state):
    async def has():
        return await state_of(at, task) == state

    await until(has)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_repeat_of_running_work_comes_in_the_form_that_it_asks_for(guarded, dialect):
    at = await guarded()
    task = task_id(await at.caller.say("wait", mode="at once"))
    await reaches(at, task, States.TASK_STATE_WORKING)
    [now] = await sdk_send(at, dialect, "at once", "wait", "m1")
    assert (now.task.id, now.task.status.state) == (task, States.TASK_STATE_WORKING)

    waiting = []
    for mode in ("blocking", "streamed"):
        gets = len(at.agent.calls("get"))
        waiting.append(asyncio.create_task(sdk_send(at, dialect, mode, "wait", "m1")))
        await until(lambda gets=gets: len(at.agent.calls("get")) > gets + 3)
    at.agent.gate.set()
    [blocked], streamed = await asyncio.gather(*waiting)

    assert blocked.task.status.state == States.TASK_STATE_COMPLETED
    first, chunk, last = streamed
    assert [part.text for part in first.task.artifacts[0].parts] == ["echo: "]
    assert chunk.artifact_update.append
    assert [part.text for part in chunk.artifact_update.artifact.parts] == ["wait"]
    assert last.status_update.status.state == States.TASK_STATE_COMPLETED
    assert at.agent.heard == ["wait"]


async def test_a_message_alone_is_kept_and_given_in_every_form(stored):
    [first] = events(await stored.caller.say("chat"))
    for dialect, mode in itertools.product(DIALECTS, ("blocking", "streamed")):
        [again] = await sdk_send(stored, dialect, mode, "chat", "m1")
        assert again.message.message_id == first.message.id
        assert (again.message.role, again.message.parts[0].text) == (Role.ROLE_AGENT, "Hello.")
    assert stored.agent.heard == ["chat"]


async def test_what_counts_as_the_key_and_as_the_content(stored):
    say = stored.caller.say
    first = task_id(await say("one", "m1", headers={"Idempotency-Key": "k1"}))
    config = {"taskPushNotificationConfig": {"url": stored.url, "token": "new"}, "historyLength": 0}
    repeat = request("one", "m2", headers={"Idempotency-Key": '"k1"'}, options=config)
    [answer] = documents(await stored.caller.request(**repeat))
    assert (answer["id"], answer["result"]["task"]["id"]) == (repeat["json"]["id"], first)
    assert not answer["result"]["task"].get("history")

    for changed in ({"text": "two"}, {"metadata": {"a": 1}}, {"contextId": "c"}):
        other = await say(**{"text": "one"} | changed, headers={"Idempotency-Key": "k1"})
        assert other.status_code == 422
    assert stored.agent.heard == ["one"]

    forced = task_id(await say("one", "m1", headers={"Idempotency-Key": "k2"}))
    assert len({first, forced, task_id(await say("one", "m3"))}) == 3


async def test_a_repeat_waits_for_the_first_trys_task(stored):
    first = asyncio.create_task(stored.caller.say("silent"))
    await until(lambda: stored.agent.heard)
    repeat = asyncio.create_task(stored.caller.say("silent"))
    await until(lambda: stored.agent.calls("get"))
    assert (await stored.caller.say("other")).status_code == 422
    stored.agent.gate.set()
    assert task_id(await first) == task_id(await repeat)
    assert stored.agent.heard == ["silent"]


@pytest.mark.parametrize("mode", ["blocking", "streamed"])
async def test_the_answer_to_a_caller_that_hung_up_is_there_for_its_repeat(both, mode, short_wait):
    first = asyncio.create_task(both.caller.say("silent", mode=mode))
    await until(lambda: both.agent.heard)
    first.cancel()
    early = await both.caller.say("silent")
    assert (early.status_code, early.headers["Retry-After"]) == (409, "1")
    both.agent.gate.set()

    async def answered():
        return (response := await both.caller.say("silent")).status_code == 200 and response

    assert events(await until(answered))[0].status.state == "completed"
    assert both.agent.heard == ["silent"]


async def test_a_refused_key_is_free_even_for_other_content(stored):
    assert documents(await stored.caller.say("picky"))[0]["error"]["code"] == -32602
    assert (await stored.caller.say("picky", dialect="rest 1.0")).status_code == 400
    assert "error" in documents(await stored.caller.say("picky", mode="streamed"))[0]
    stored.agent.faults["send"] = [429, 503]
    assert [(await stored.caller.say("one")).status_code for _ in range(2)] == [429, 503]
    assert task_id(await stored.caller.say("two"))
    assert stored.agent.heard == ["picky"] * 3 + ["two"]


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_after_an_internal_error_a_listed_task_is_the_answer(stored, dialect):
    failed = await stored.caller.say("crash", dialect=dialect)
    assert failed.status_code == 500 or failed.json()["error"]["code"] == -32603
    stored.agent.faults["list"] = [429]
    assert (await stored.caller.say("crash", dialect=dialect)).status_code == 503
    for _ in range(2):
        [task] = events(await stored.caller.say("crash", dialect=dialect))
        assert task.status.state == "failed"
    assert stored.agent.heard == ["crash"]
    assert len(stored.agent.calls("list")) == 2


async def test_after_an_internal_error_without_a_task_the_send_is_tried_anew(stored):
    stored.agent.faults["send"] = [500]
    assert (await stored.caller.say("one")).status_code == 500
    assert (await stored.caller.say("two")).status_code == 422
    answers = await asyncio.gather(*(stored.caller.say("one") for _ in range(5)))
    assert len({task_id(each) for each in answers if each.status_code != 409}) == 1
    assert stored.agent.heard == ["one"]


async def test_after_a_gateways_error_the_work_is_never_started_again(stored):
    stored.agent.faults["send"], stored.agent.lists = [504], False
    assert (await stored.caller.say("one")).status_code == 504
    unknown = await stored.caller.say("one")
    assert unknown.status_code == 409
    assert "may be going on" in unknown.json()["error"]["message"]
    stored.agent.lists = True
    assert task_id(await stored.caller.say("one"))
    assert stored.agent.heard == ["one"]


async def test_the_search_takes_no_task_of_another_key_with_the_same_message_id(stored):
    say, keyed = stored.caller.say, {"headers": {"Idempotency-Key": "forced"}}
    first = task_id(await say("one"))
    stored.agent.faults["send"] = [504, 500]
    await say("two", headers={"Idempotency-Key": "lost"})
    assert (await say("one", **keyed)).status_code == 500
    assert task_id(await say("one", **keyed)) != first
    assert stored.agent.heard == ["one", "two", "one"]


async def test_the_search_reads_every_page(guarded):
    at = await guarded()
    at.agent.faults["send"] = [502]
    await at.caller.say("one")
    for number in range(101):
        task = Task(id=str(number), status={"timestamp": datetime.now(UTC)})
        await at.agent.tasks.save(task, ServerCallContext(user=Named("")))
    assert events(await at.caller.say("one"))[0].history[0].id == "m1"
    assert len(at.agent.calls("list")) == 2


async def test_a_reply_whose_answer_was_lost_is_found_in_its_tasks_history(stored):
    task = task_id(await stored.caller.say("ask"))
    stored.agent.faults["send"], stored.agent.lists = [500, 502], False
    statuses = [(await stored.caller.say("blue", "r1", taskId=task)).status_code for _ in range(3)]
    assert statuses == [500, 502, 200]
    assert stored.agent.heard == ["ask", "blue"]


async def test_a_task_that_the_agent_has_lost_is_not_started_again(guarded):
    at = await guarded()
    task = task_id(await at.caller.say("one"))
    await at.agent.tasks.delete(task, ServerCallContext(user=Named("")))
    assert (await at.caller.say("one")).status_code == 409
    assert at.agent.heard == ["one"]


async def test_each_tenant_has_its_own_keys_in_both_bindings(guarded):
    at, tasks = await guarded(), set()
    for tenant in ("acme", "zenith"):
        rpc, rest = request("one"), request("one", dialect="rest 1.0")
        rpc["json"]["params"]["tenant"], rest["url"] = tenant, f"/{tenant}/message:send"
        [task] = {task_id(await at.caller.request(**each)) for each in (rpc, rest, rpc)}
        tasks.add(task)
    assert len(tasks) == len(at.agent.heard) == 2


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_sdks_client_reports_the_guards_errors_by_their_status(
    guarded, dialect, short_wait, monkeypatch
):
    async def expect(status, text):
        for mode in ("blocking", "streamed"):
            with pytest.raises(A2AClientError, match=f"HTTP Error:? {status}"):
                await sdk_send(at, dialect, mode, text, "m1")

    async def down(*key):
        raise LedgerUnavailable("down")

    at = await guarded()
    first = asyncio.create_task(at.caller.say("silent"))
    await until(lambda: at.agent.heard)
    await expect(409, "silent")
    await expect(422, "other")
    monkeypatch.setattr("receiver.guard.asgi.MAX_BODY_BYTES", 1000)
    await expect(413, "long" * 250)
    monkeypatch.setattr(at.guard._keys, "find", down)
    await expect(503, "silent")
    at.agent.gate.set()
    await first
