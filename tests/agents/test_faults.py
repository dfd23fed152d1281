"""Agents that misbehave as no SDK can be made to, the schedule, retention and wrong calls."""

import asyncio
import socket
from email.utils import formatdate

import httpx
import pytest

from receiver import AgentError, KeyConflict
from receiver.errors import InvalidPayload, SetupError
from receiver.ledger.sends.model import Limits, Try
from tests.agents.scripted import error, result
from tests.support import artifact, encode, snapshot, status, until

DAY = 86400


@pytest.mark.parametrize(
    ("response", "words", "lost"),
    [
        (httpx.Response(401), "agent_headers", False),
        (httpx.Response(302, headers={"Location": "http://127.0.0.1/other"}), "exact URL", False),
        (httpx.Response(502, json={"error": {"code": 502}}), "HTTP 502", True),
        (httpx.Response(200, text="<html>"), "not JSON", True),
        (httpx.Response(200, json=[1]), "no result", True),
        (httpx.Response(200, content=b"[" * 900), "no JSON-RPC answer", True),
        (httpx.Response(200, content=b" " * 2000), "max_body_bytes", True),
        (result({"task": {"id": 5}}), "task.id", True),
        (result(None), "invalid answer", True),
        (result(status()), "neither a task nor a message", True),
        (error(-32602, "\x1b[2J s3cret"), r"-32602: '\\x1b\[2J \*\*\*'", False),
    ],
)
async def test_a_bad_answer_is_named_and_never_stored(quick, response, words, lost):
    async with quick.open(max_body_bytes=1000) as agents:
        quick.always(response)
        with pytest.raises(AgentError, match=words) as failure:
            await agents.send("go", key="k")
        assert failure.value.lost == lost

        quick.answer = quick.working
        assert (await quick.send("k")).state == ("unsure" if lost else "refused")
        assert (await agents.send("go", key="k2")).task_id == f"t{len(quick.calls)}"
        assert quick.request.headers["Authorization"] == "Bearer s3cret"


async def test_an_agent_that_is_down_or_silent_is_told_apart(quick):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://user:s3cret@127.0.0.1:{port.getsockname()[1]}/"
        # Connecting gets half of the timeout, and must not run out of it on a busy machine.
        async with quick.open(url=url, mock=False, agent_timeout=3, send_timeout=3) as agents:
            with pytest.raises(AgentError, match="cannot be reached") as down:
                await agents.send("go", key="k")
            port.listen()
            with pytest.raises(AgentError, match="within 3 s") as silent:
                await agents.send("go", key="k")

    assert (down.value.lost, silent.value.lost) == (False, True)
    assert "s3cret" not in f"{down.value} {silent.value}"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"key": ""}, "key"),
        ({"key": 7}, "key"),
        ({"ref": 7}, "ref"),
        ({"content": []}, "one or more parts"),
        ({"content": b"go"}, "not bytes"),
        ({"content": [7]}, r"parts\[0\]"),
        ({"content": [{"txet": "go"}]}, r"parts\[0\]"),
        ({"content": [{"data": [1]}]}, "0.3"),
        ({"metadata": {"a": object()}}, "JSON"),
        ({"content": [{"data": {"a": float("nan")}}]}, "JSON"),
        ({"context_id": 7}, "contextId"),
    ],
)
async def test_a_wrong_call_sends_nothing_and_leaves_its_key_free(quick, arguments, words):
    async with quick.open(protocol="0.3") as agents:
        with pytest.raises(InvalidPayload, match=words):
            await agents.send(**{"content": "go", "key": "k"} | arguments)
        assert (await agents.send("other", key="k")).task_id == "t1"


async def test_a_source_without_an_agent_says_what_to_set(quick):
    async with quick.open() as agents:
        with pytest.raises(SetupError, match=r"\[sources.mute\]"):
            await agents.send("go", key="k", source="mute")


async def test_odd_text_survives_and_keys_are_scoped_by_source(stand):
    odd = "a\x00'\ud83d"
    async with stand.open() as agents:
        stand.always(result(snapshot(odd, "working")))
        for source in ("default", "default", "other"):
            assert (await agents.send(odd, key=odd, ref=odd, source=source)).task_id == odd

        assert [call["message"]["parts"] for call in stand.calls] == [[{"text": odd}]] * 2
        assert (await stand.components.ledger.tasks.load("other", odd)).ref == odd
        assert (await agents.reconcile_now()).failed == 0
        assert stand.asked(odd) == 2


async def test_an_answer_is_older_than_a_push_that_overtook_it(stand):
    async def answer(params):
        await stand.push(status("t", "input-required"))
        return result(snapshot("t", "working"))

    async with stand.open() as agents:
        stand.answer = answer
        await agents.send("go", key="k")

        assert (await stand.components.ledger.tasks.load("default", "t")).state == "input-required"


@pytest.mark.parametrize("first", [status("t", "submitted"), status("t", "working", at=1)])
async def test_an_overtaken_answer_does_not_use_up_the_push_that_follows(quick, first):
    async def answer(params):
        await quick.push(first)
        return result(snapshot("t", "input-required", at=1))

    async with quick.open() as agents:
        quick.answer = answer
        await agents.send("go", key="k")
        question = encode(status("t", "input-required", at=1))
        await quick.components.intake.receive(question, source="default")

        assert (await quick.components.ledger.tasks.load("default", "t")).state == "input-required"


async def test_a_call_is_waited_for_while_its_process_lives_and_is_unsure_once_it_dies(stand):
    other = type(stand)(stand.ledger)
    async with stand.open() as agents:
        async with other.open() as others:
            await others.enqueue("go", key="k")
            db, send = other.components.ledger.db, await other.send("k")
            planned = Try(
                id="t",
                follow="poll",
                labels=send.labels,
                is_only_reply=False,
                repeat_as=None,
                repeat_until=None,
            )
            owner = await db.register_owner()
            assert await other.components.ledger.sends.begin(send, planned, owner, Limits())
            waiting = asyncio.create_task(agents.send("go", key="k"))
            stand.components.clock.advance(DAY)
            assert not (await asyncio.wait([waiting], timeout=0.2))[0]

        with pytest.raises(AgentError, match="process ended") as failure:
            await waiting
        assert (failure.value.lost, stand.messages) == (True, [])


async def test_a_send_key_stays_as_long_as_its_task(stand):
    async with stand.open() as agents:
        components = stand.components
        await agents.send("go", key="k")
        components.clock.advance(80 * DAY)
        await stand.push(status("t1", "completed", at=2))
        components.clock.advance(80 * DAY)
        await components.ledger.retention.prune(components.settings)
        with pytest.raises(KeyConflict):
            await agents.send("other", key="k")

        components.clock.advance(11 * DAY)
        await components.ledger.retention.prune(components.settings)
        assert (await agents.send("other", key="k")).task_id == "t2"


async def test_a_task_that_cannot_be_stopped_is_an_error(quick):
    async def answer(params):
        quick.answer = quick.working
        return error(-32002, "too busy to stop")

    async with quick.open() as agents:
        quick.answer = answer
        with pytest.raises(AgentError, match="too busy"):
            await agents.cancel("t")


async def test_an_answer_about_another_task_is_not_recorded(quick):
    async with quick.open() as agents:
        await quick.push(status("t", "working", at=1))
        quick.always(result(snapshot("another")))

        assert (await agents.reconcile_now()).failed == 1
        assert await quick.components.ledger.tasks.load("default", "another") is None


async def test_a_gap_in_generations_is_filled(stand):
    async with stand.reconciling():
        truth = snapshot("t", "working", at=1, artifacts={"a": "one two three"}, generation="4")
        stand.always(result(truth))
        await stand.push(status("t", "working", at=1, generation="1"))
        await stand.push(artifact("t", "one ", generation="2"))
        await stand.push(artifact("t", "three", append=True, generation="4"))

        async def filled():
            task = await stand.components.ledger.tasks.load("default", "t")
            return task.artifacts[0].text == "one two three"

        await until(filled)
        assert stand.asked("t") == 1


async def test_a_hanging_agent_gets_few_calls_and_holds_up_nothing_else(stand):
    async def answer(params):
        if params["id"].startswith("hangs"):
            await asyncio.Event().wait()
        return await stand.working(params)

    stand.answer = answer
    async with stand.reconciling(reconcile_concurrency=3, reconcile_hold=600, reconcile_after=600):
        for number in range(10):
            await stand.push(status(f"hangs-{number}", "working", at=1))
        stand.components.clock.advance(61)
        await until(lambda: sum("hangs" in call["id"] for call in stand.calls) == 3)

        await stand.push(status("elsewhere", "working", at=1), source="other")
        stand.components.clock.advance(61)
        await until(lambda: stand.asked("elsewhere"))
        assert sum("hangs" in call["id"] for call in stand.calls) == 3


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_silences_the_whole_source_for_that_long(stand, as_date):
    async def answer(params):
        stand.answer = stand.working
        later = formatdate(stand.components.clock.now() + 900, usegmt=True) if as_date else "900"
        return httpx.Response(429, headers={"Retry-After": later})

    stand.answer = answer
    async with stand.reconciling():
        await stand.push(status("second", "working", at=1))
        await stand.push(status("elsewhere", "working", at=1), source="other")
        stand.components.clock.advance(800)
        await until(lambda: stand.asked("elsewhere"))
        assert len(stand.calls) == 2

        stand.components.clock.advance(101)
        await until(lambda: stand.asked("second") and stand.asked("at-start") == 2)


@pytest.mark.parametrize(("retry_after", "calls", "failed"), [("1", 4, 0), ("900", 1, 3)])
async def test_reconciling_now_sits_out_only_a_short_retry_after(quick, retry_after, calls, failed):
    async def answer(params):
        quick.answer = quick.working
        return httpx.Response(429, headers={"Retry-After": retry_after})

    async with quick.open(reconcile_concurrency=1) as agents:
        for task_id in "abc":
            await quick.push(status(task_id, "working", at=1))
        quick.answer = answer
        done = await agents.reconcile_now()

        assert (len(quick.calls), done.failed, bool(done.errors)) == (calls, failed, bool(failed))
