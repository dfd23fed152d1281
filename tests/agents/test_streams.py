"""Streams that no SDK can be made to send."""

import asyncio

import httpx
import pytest

from tests.agents.scripted import URL, card, error, forever, result, stream
from tests.support import artifact, message, snapshot, status, until

WORKING = snapshot("t", "working", at=1)
DONE = snapshot("t", at=2, artifacts={"a": "abc"})


def streaming_agent(quick, subscription, *, task=DONE):
    """It starts the task "t". `subscription` makes the response to each subscribe."""

    async def answer(params):
        if quick.method == "SubscribeToTask":
            quick.subscriptions += 1
            return subscription()
        return result(task if quick.method == "GetTask" else WORKING)

    quick.serve_card(card("streaming"))
    quick.answer, quick.subscriptions = answer, 0


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([b"data: {\n\n"], "not JSON"),
        ([b'data: {"result": "\xff"}\n\n'], "not UTF-8"),
        ([{"statusUpdate": {"taskId": 7}}], "taskId"),
        ([status("another")], "another task"),
        ([b"data: ", *[b"x" * 100] * 20, forever], "max_body_bytes"),
        ([*[b"data: x\n"] * 200, forever], "max_body_bytes"),
        ([b"da", b"ta: {", forever], "did not finish an event"),
        ([b"event: error\ndata: %s\n\n" % error(-32603, "out of memory").content], "out of memory"),
    ],
)
async def test_a_bad_event_is_named_and_the_task_is_polled(quick, logged, events, words):
    streaming_agent(quick, lambda: stream(WORKING, *events))
    async with quick.open(max_body_bytes=1000, agent_timeout=1) as agents, agents.following():
        await agents.send("go", key="k")

        assert (await quick.ended("t")).text == "abc"
        await until(lambda: words in str(logged("stream.failed")))
        assert await quick.task("another") is None


async def test_pings_and_odd_line_ends_are_no_events(quick):
    events = [
        b"\xef\xbb\xbfdata: %s\r\n\r" % result(WORKING).content,
        b"\n: ping\r\n\r\n" * 50,
        b"event: ping\ndata: 12:00\n\nid: 1\n\n" * 20,
        b"data: %s\r\r"
        % result(artifact("t", "Å\u2028")).content.decode("unicode_escape").encode(),
        status("t", at=2),
    ]
    streaming_agent(quick, lambda: stream(*events), task=WORKING)
    async with quick.open(max_body_bytes=500) as agents, agents.following():
        await agents.send("go", key="k")

        assert (await quick.ended("t")).text == "Å\u2028"
        assert quick.subscriptions == 1


@pytest.mark.parametrize(
    "events",
    [
        [snapshot("t", "working", at=1, artifacts={"a": "ab"}), artifact("t", "b", append=True)],
        [WORKING, artifact("t", "c", append=True)],
        [artifact("t", "z", artifact_id="a")],
        [WORKING],
    ],
    ids=["chunk repeated", "chunk missed", "no opening snapshot", "artifact missed"],
)
async def test_a_result_that_the_stream_may_have_garbled_is_fetched_first(quick, events):
    streaming_agent(quick, lambda: stream(*events, status("t", at=2)))
    async with quick.open() as agents, agents.following():
        await agents.send("go", key="k")

        assert (await quick.ended("t")).text == "abc"


@pytest.mark.parametrize("events", [[forever], [WORKING, forever]], ids=["mute", "missed the end"])
async def test_a_stream_that_stays_silent_does_not_hide_the_ending(quick, events):
    streaming_agent(quick, lambda: stream(*events))
    async with quick.open(reconcile_after=3600) as agents, agents.following():
        await agents.send("go", key="k")

        assert (await quick.ended("t")).text == "abc"


async def test_an_agent_that_does_not_stream_after_all_is_polled_from_then_on(quick):
    streaming_agent(quick, lambda: error(-32601, "Method not found"), task=WORKING)
    async with quick.open() as agents, agents.following():
        await agents.send("go", key="k")
        await until(lambda: quick.asked("t") > 4)

        assert quick.subscriptions == 1
        found = (await quick.components.ledger.following.agents())[0]
        assert (found.updates, found.last_error) == ("poll", None)


async def test_a_stream_is_dropped_once_its_task_is_pushed(quick):
    pushed = asyncio.Event()
    chunk = artifact("t", "b", append=True)
    streaming_agent(
        quick,
        lambda: stream(WORKING, artifact("t", "a"), pushed.wait, chunk, forever),
        task=WORKING,
    )
    async with quick.open() as agents, agents.following():
        await agents.send("go", key="k")

        async def has_text():
            return (await quick.task("t")).text

        await until(has_text)
        calls = quick.asked("t")
        await quick.push(chunk)
        pushed.set()
        await until(lambda: quick.asked("t") > calls)

        assert (await quick.task("t")).text == "ab"
        assert (await quick.components.ledger.following.task("default", "t")).follow is None


def like_agno(quick, url, *events):
    """Its URL takes only streaming sends, and its answer is a message in the stream."""

    async def answer(params):
        if quick.method == "message/stream":
            return stream(status("t", "working"), *events)
        if quick.request.url.path.endswith("/v1/tasks:get") and params["contextId"] == "c1":
            return result(DONE)
        return httpx.Response(400, json={"detail": "Input should be 'message/stream'"})

    quick.serve_card({"url": url, "protocolVersion": "0.3.0", "capabilities": {"streaming": True}})
    quick.answer = answer


@pytest.mark.parametrize("url", [f"{URL}/v1/message:stream", URL])
async def test_an_agent_that_takes_only_streaming_sends_gets_one_held_to_its_end(stand, url):
    working = asyncio.Event()
    chunks = [message("m", text, taskId="t") for text in ("echo: ", "hello")]
    whole = snapshot("t", history=[message("m", "echo: hello", taskId="t")["message"]])
    like_agno(stand, url, working.wait, *chunks, status("t"), whole)
    async with stand.open(protocol=None) as agents:
        sending = asyncio.create_task(agents.send("hello", key="k", ref="order-1"))
        await until(lambda: stand.task("t"))
        async with agents.following():
            assert (await agents.send("hello", key="k", ref="order-1")).task_id == "t"
            assert not sending.done()
            working.set()
            task = await stand.ended("t")

        assert (task.text, task.ref, (await sending).task_id) == ("echo: hello", "order-1", "t")
        streamed = [each for each in stand.requests if b'"message/stream"' in each.content]
        assert len(streamed) == 1


async def test_a_streaming_send_that_breaks_is_not_repeated_and_its_task_is_fetched(quick):
    async def breaks():
        raise httpx.ReadError("reset")

    like_agno(quick, f"{URL}/v1/message:stream", breaks)
    async with quick.open(protocol=None) as agents, agents.following():
        assert (await agents.send("hello", key="k")).task_id == "t"

        assert (await quick.ended("t")).text == "abc"
        assert sum("message" in call for call in quick.calls) == 1


@pytest.mark.parametrize("events", [[], [snapshot("t", "input-required", at=0)]])
async def test_a_stream_that_keeps_ending_at_once_is_tried_less_and_less_often(quick, events):
    streaming_agent(quick, lambda: stream(WORKING, *events), task=WORKING)
    async with quick.open() as agents, agents.following():
        await agents.send("go", key="k")

        async def has_backed_off():
            quick.components.clock.advance(0.5)
            return (
                (await quick.components.ledger.following.task("default", "t")).quiet_for or 0
            ) > 3

        await until(has_backed_off)
        assert quick.asked("t") >= 2 * quick.subscriptions - 1
