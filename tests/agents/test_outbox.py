"""A send's states: what each try proves, the queue, its limits, and the search for lost answers."""

import asyncio
import json
from collections import Counter

import httpx
import pytest

from receiver import AgentError, InvalidPayload, KeyConflict, ReceiverError, SetupError
from receiver.client.model import IDEMPOTENT_SEND
from tests.agents.scripted import card, error, forever, result
from tests.support import snapshot, status, until

DAY = 86400


def broken(request=None):
    raise httpx.ReadError("the connection was reset")


def down(request=None):
    raise httpx.ConnectError("connection refused")


LOST = [broken, httpx.Response(504), httpx.Response(500), error(-32603), error(-32050)]
NOT_NOW = [down, error(-31401), *(httpx.Response(each) for each in (401, 403, 408, 429, 503))]
REFUSED = [
    *(httpx.Response(each) for each in (400, 404, 409, 413, 501)),
    *(error(code) for code in (-32700, -32602, -32005, -32008)),
]


def sends_get(agent, *responses):
    """The next sends get these, and all else is answered as by a working agent."""
    waiting = list(responses)

    async def answer(params):
        if "message" in params and waiting:
            response = waiting.pop(0)
            return response() if callable(response) else response
        return await agent.working(params)

    agent.answer = answer


def guarded_card():
    extension = {"uri": IDEMPOTENT_SEND, "params": {"keep": 3600}}
    return card() | {"capabilities": {"extensions": [extension]}}


@pytest.mark.parametrize(
    ("response", "state"),
    [(each, "unsure") for each in LOST]
    + [(each, "queued") for each in NOT_NOW]
    + [(each, "refused") for each in REFUSED],
)
async def test_what_a_try_proves_decides_the_state_of_a_queued_send(quick, response, state):
    quick.serve_card(card())
    sends_get(quick, *[response] * 8)
    async with quick.open(still=True) as agents:
        sent = await agents.enqueue("go", key="k", ref="order-1")
        assert (sent.key, sent.task_id, quick.requests) == ("k", None, [])
        await quick.drain()

        send = await quick.send("k")
        assert (send.state, send.tries, send.ref) == (state, 1, "order-1")
        assert send.error
        assert [(each.key, each.state) for each in await quick.failures()] == (
            [] if state == "queued" else [("k", state)]
        )


@pytest.mark.parametrize("response", [*NOT_NOW, *REFUSED])
async def test_nothing_is_tried_behind_a_caller_who_saw_a_refusal(quick, response):
    quick.serve_card(card())
    sends_get(quick, *[response] * 8)
    async with quick.open(still=True) as agents:
        with pytest.raises(AgentError) as failure:
            await agents.send("go", key="k")
        tried, quick.answer = len(quick.messages), quick.working
        await quick.advance(2 * DAY)

        assert not failure.value.lost
        assert ((await quick.send("k")).state, len(quick.messages)) == ("refused", tried)
        assert await quick.failures() == []
        assert (await agents.send("corrected", key="k")).task_id
        assert quick.messages[-1]["parts"] == [{"text": "corrected"}]


@pytest.mark.parametrize("response", LOST)
async def test_a_send_whose_answer_was_lost_is_never_sent_again_by_itself(stand, response):
    sends_get(stand, response)
    async with stand.open(still=True) as agents:
        for _ in range(2):
            with pytest.raises(AgentError, match="may have started") as failure:
                await agents.send("go", key="k")
            assert failure.value.lost
            await agents.enqueue("go", key="k")
            await stand.advance(7200)
        with pytest.raises(KeyConflict):
            await agents.send("other", key="k")

        assert ((await stand.send("k")).state, len(stand.messages)) == ("unsure", 1)


async def test_one_http_400_from_an_agent_without_a_card_is_not_multiplied(quick):
    quick.always(httpx.Response(400, text="the prompt is too long"))
    async with quick.open(protocol=None) as agents:
        with pytest.raises(AgentError, match="too long") as failure:
            await agents.send("long", key="k")
        assert failure.value.status == 400
        assert len(quick.messages) <= 3  # in the other version, and without the push config

        quick.answer = quick.working
        assert (await agents.send("short", key="k")).task_id


async def test_a_queued_send_backs_off_until_it_is_taken(stand):
    sends_get(stand, down, httpx.Response(429, headers={"Retry-After": "90"}))
    async with stand.open(still=True) as agents:
        sent = await agents.enqueue("go", key="k", ref="order-1", topic="t")
        await stand.advance(80)
        assert len(stand.messages) == 2
        await stand.advance(20)

        task = await stand.components.results.get_task(sent)
        assert (task.ref, task.topic, (await stand.send("k")).tries) == ("order-1", "t", 3)
        assert (await agents.enqueue("go", key="k", ref="order-1", topic="t")).task_id == task.id


@pytest.mark.parametrize(("deadline", "waits"), [(30, 30), (None, DAY)])
async def test_a_send_that_stays_queued_is_refused_and_reported_once(stand, deadline, waits):
    stand.always(httpx.Response(503, headers={"Retry-After": "3600"}))
    async with stand.open(still=True) as agents:
        sent = await agents.enqueue("go", key="k", ref="r", topic="t", deadline=deadline)
        await stand.advance(waits - 1)
        assert (await stand.send("k")).state == "queued"
        await stand.advance(DAY)

        [failed] = await stand.failures()
        assert (failed.key, failed.state, failed.ref, failed.topic) == ("k", "refused", "r", "t")
        assert "still queued" in failed.error and "HTTP 503" in failed.error
        with pytest.raises(AgentError, match="was refused"):
            await stand.components.results.wait(sent)


async def test_an_unsure_send_is_reported_after_send_wait_and_settled_by_a_late_push(stand):
    sends_get(stand, httpx.Response(504))
    async with stand.open(still=True, send_wait=10) as agents:
        sent = await agents.enqueue("go", key="k", ref="order-1")
        await stand.advance(9)
        assert await stand.failures() == []
        await stand.advance(1000)
        assert [each.state for each in await stand.failures()] == ["unsure"]
        with pytest.raises(AgentError) as failure:
            await stand.components.results.wait(sent)
        assert failure.value.lost

        await stand.push(snapshot("late", at=1, artifacts={"a": "done"}), token=stand.token(0))
        task = await stand.components.results.wait(sent)
        assert (task.text, task.ref, (await stand.send("k")).state) == ("done", "order-1", "sent")


async def test_queued_sends_wait_after_an_unsure_try_until_the_agent_answers_a_read(quick):
    quick.always(httpx.Response(502))
    async with quick.open(still=True) as agents:
        await agents.enqueue("go", key="first")
        await quick.drain()
        for number in range(30):
            await agents.enqueue("go", key=str(number))
        await quick.advance(60)
        assert len(quick.messages) == 1

        async def answer(params):
            return await quick.working(params) if "message" in params else error(-32001)

        quick.answer = answer
        await quick.advance(120)
        assert Counter([(await quick.send(str(n))).state for n in range(30)]) == {"sent": 30}


async def test_the_search_reads_every_page_and_outlasts_errors(stand):
    pages = [httpx.Response(503), error(-32603)]

    async def answer(params):
        if "message" in params:
            return httpx.Response(504)
        if stand.method != "ListTasks":
            return error(-32001)
        if pages:
            return pages.pop()
        page = int(params.get("pageToken", 0))
        ours = snapshot("ours", "working", at=1, history=stand.messages)["task"]
        others = [snapshot(f"{page}-{n}", "working", at=2)["task"] for n in range(2)]
        return result({"tasks": [ours] if page == 3 else others, "nextPageToken": str(page + 1)})

    stand.has_list, stand.answer = True, answer
    async with stand.open(still=True, send_wait=10) as agents:
        sent = await agents.enqueue("go", key="k", ref="order-1", context_id="c")
        await stand.advance(60)

        task = await stand.components.results.get_task(sent)
        assert (task.id, task.ref, len(stand.messages)) == ("ours", "order-1", 1)
        assert stand.calls[-1]["contextId"] == "c"


async def test_if_unsure_resend_repeats_the_same_message_for_at_most_a_day(quick):
    async def answer(params):
        return httpx.Response(504) if "message" in params else error(-32001)

    quick.answer = answer
    async with quick.open(still=True, send_wait=10, source={"if_unsure": "resend"}) as agents:
        await agents.enqueue("go", key="k")
        await quick.advance(9)
        assert len(quick.messages) == 1
        await quick.advance(DAY - 3700)
        assert await quick.failures() == []
        await quick.advance(2 * 3700)
        tried = len(quick.messages)
        await quick.advance(DAY)

        assert 10 < tried == len(quick.messages) < 60
        assert len({json.dumps(each) for each in quick.messages}) == len(set(quick.keys)) == 1
        assert [each.state for each in await quick.failures()] == ["unsure"]


async def test_an_agent_that_recognises_repeats_gets_them_and_409_means_not_yet(stand):
    stand.serve_card(guarded_card())
    sends_get(stand, broken, httpx.Response(409), httpx.Response(401), httpx.Response(422))
    async with stand.open(still=True, send_wait=10) as agents:
        await agents.enqueue("go", key="k")
        await stand.advance(600)

        assert ((await stand.send("k")).state, await stand.failures()) == ("sent", [])
        assert (len(stand.keys), len(set(stand.keys))) == (5, 1)


async def test_a_caller_repeats_its_own_send_where_the_agent_recognises_it(quick):
    quick.serve_card(guarded_card())
    sends_get(quick, broken)
    async with quick.open() as agents:
        assert (await agents.send("go", key="k")).task_id
        assert len(quick.messages) == 2


@pytest.mark.parametrize("change", ["credentials", "card came later", "keep has passed"])
async def test_a_repeat_that_the_agent_might_not_recognise_is_not_made(quick, tmp_path, change):
    (secret := tmp_path / "secret").write_text("one")
    quick.serve_card(card() if change == "card came later" else guarded_card())
    sends_get(quick, broken)
    source = {"agent_headers": {"X-Api-Key": f"file:{secret}"}}
    async with quick.open(still=True, send_wait=10, source=source) as agents:
        await agents.enqueue("go", key="k")
        await quick.drain()
        quick.serve_card(guarded_card())
        await agents.check("default")
        if change == "credentials":
            secret.write_text("two")
        if change == "keep has passed":
            quick.components.clock.advance(3601)
        await quick.advance(60)

        assert (len(quick.messages), len(await quick.failures())) == (1, 1)


async def test_a_forced_resend_has_a_new_key_and_can_never_become_refused(stand):
    sends_get(stand, broken, httpx.Response(413))
    async with stand.open(still=True) as agents:
        sends = stand.components.ledger.sends
        await agents.enqueue("go", key="k")
        await stand.drain()
        seen = await stand.send("k")
        with pytest.raises(ReceiverError, match="--force"):
            await sends.resend(seen)
        for state in ("unsure", "sent"):
            assert await sends.resend(await stand.send("k"), force=True)
            await stand.advance(60)
            assert (await stand.send("k")).state == state

        assert not await sends.discard(seen)
        assert len(set(stand.keys)) == 3


async def test_cancelling_a_queued_send_discards_it_for_good(stand):
    async with stand.open(still=True) as agents:
        sent = await agents.enqueue("go", key="k")
        await agents.cancel(sent)
        await agents.cancel(sent)
        await agents.enqueue("go", key="k")
        await stand.drain()

        for call in (agents.send("go", key="k"), stand.components.results.wait(sent)):
            with pytest.raises(AgentError, match="discarded"):
                await call
        assert (stand.messages, await stand.failures()) == ([], [])


async def test_callers_that_time_out_before_the_answer_start_one_task(stand):
    may_answer = asyncio.Event()

    async def answer(params):
        await may_answer.wait()
        return await stand.working(params)

    stand.answer = answer
    async with stand.open() as agents:
        for _ in range(5):
            caller = asyncio.create_task(agents.send("go", key="k"))
            await until(lambda: stand.messages)
            await asyncio.sleep(0)
            caller.cancel()
            await asyncio.wait([caller])
        may_answer.set()

        assert (await agents.send("go", key="k")).task_id == "t1"
        assert len(stand.messages) == 1


@pytest.mark.parametrize(("grace", "state"), [(60, "sent"), (0, "unsure")])
async def test_a_stop_gives_a_call_its_grace(stand, grace, state):
    async def answer(params):
        await asyncio.sleep(0.2) if grace else await forever()
        return await stand.working(params)

    stand.answer = answer
    async with stand.open(shutdown_grace=grace) as agents, agents.following():
        await agents.enqueue("go", key="k")
        await until(lambda: stand.messages)
    async with stand.open():
        assert (await stand.send("k")).state == state


@pytest.mark.parametrize("call", ["send", "enqueue"])
async def test_a_burst_opens_a_bounded_number_of_calls(quick, call):
    at_once, most = 0, 0

    async def answer(params):
        nonlocal at_once, most
        at_once += 1
        most = max(most, at_once)
        await asyncio.sleep(0.05)
        at_once -= 1
        return result(snapshot(params["message"]["messageId"]))

    quick.answer = answer
    async with quick.open(still=True) as agents:
        await asyncio.gather(*(getattr(agents, call)("go", key=str(n)) for n in range(200)))
        await quick.drain()

        assert len(quick.messages) == len(set(quick.keys)) == 200
        assert 16 <= most <= 64


async def test_a_429_without_retry_after_pauses_the_queue_and_shrinks_the_bound(quick):
    quick.always(httpx.Response(429, json={"error": {"code": -32000, "message": "slow down"}}))
    async with quick.open(still=True) as agents:
        await asyncio.gather(*(agents.enqueue("go", key=str(n)) for n in range(200)))
        await quick.drain()
        assert len(quick.messages) == 16
        await quick.advance(60)
        assert len(quick.messages) < 45

        quick.answer = quick.working
        await quick.advance(70)
        assert len({each["messageId"] for each in quick.messages}) == 200


async def test_max_tasks_counts_only_the_tasks_that_the_agent_is_working_on(stand):
    async def answer(params):
        task_id = params.get("id") or params["message"]["parts"][0]["text"]
        return result(snapshot(task_id, "working", at=1))

    stand.answer = answer
    async with stand.open(still=True, source={"max_tasks": 3}) as agents:
        for number in range(10):
            await agents.enqueue(
                f"t{number}", key=str(number), deadline=60 if number == 2 else None
            )
        await stand.drain()
        assert len(stand.messages) == 3
        await stand.push(snapshot("t0", at=2))
        await stand.push(status("t1", "input-required", at=2))
        await stand.advance(61)

        assert sorted(each["parts"][0]["text"] for each in stand.messages) == [
            f"t{number}" for number in range(6)
        ]


async def test_limits_hold_over_processes_and_callers_wait_for_their_turn(stand):
    other, working, most = type(stand)(stand.ledger), set(), 0

    async def answer(params):
        nonlocal most
        if "message" not in params:
            working.discard(params["id"])
            return result(snapshot(params["id"], at=2))
        working.add(task_id := params["message"]["messageId"])
        most = max(most, len(working))
        return result(snapshot(task_id, "working", at=1))

    stand.answer = other.answer = answer
    limits = {"max_tasks": 2, "updates": "poll"}
    async with stand.open(source=limits) as here, other.open(source=limits) as there:
        sent = await asyncio.gather(
            *((here, there)[n % 2].send("go", key=str(n)) for n in range(6))
        )

        assert (len({each.task_id for each in sent}), most) == (6, 2)


async def test_send_rate_spaces_the_sends_of_all_accounts(stand):
    async with stand.open(still=True, source={"send_rate": "4/s"}) as agents:
        for number in range(20):
            await agents.enqueue("go", key=str(number), account=f"customer-{number % 3}")
        await stand.advance(1.9)
        assert len(stand.messages) == 8
        await stand.advance(100)
        assert len(stand.messages) == 20


async def test_a_lone_send_takes_three_commits(stand, monkeypatch):
    async with stand.open() as agents:
        await agents.send("go", key="the first also reads the card")
        db, commits = stand.components.ledger.db, []
        write = db.write
        monkeypatch.setattr(db, "write", lambda work: commits.append(work) or write(work))
        await agents.send("go", key="k")

    assert len(commits) == 3


@pytest.mark.parametrize("call", ["send", "enqueue"])
@pytest.mark.parametrize(
    ("arguments", "error_type", "words"),
    [
        ({"content": "x" * 2000}, InvalidPayload, "max_body_bytes"),
        ({"content": [{"data": {"a": float("nan")}}]}, InvalidPayload, "JSON"),
        ({"source": "typo"}, SetupError, "no source 'typo'"),
        ({"source": "mute"}, SetupError, "no agent"),
        ({"deadline": -1}, InvalidPayload, "deadline"),
        ({"account": "a\0b"}, InvalidPayload, "account"),
        ({"extensions": "urn:one"}, InvalidPayload, "list of texts"),
        ({"reff": "typo"}, TypeError, "reff"),
    ],
)
async def test_a_send_that_could_never_be_made_is_not_stored(
    quick, call, arguments, error_type, words
):
    async with quick.open(max_body_bytes=1000) as agents:
        with pytest.raises(error_type, match=words):
            await getattr(agents, call)(**{"content": "go", "key": "k"} | arguments)
        assert await quick.send("k") is None


async def test_a_send_that_the_agents_version_cannot_carry_stops_no_other(quick):
    quick.serve_card(card(version="0.3"))
    async with quick.open(still=True, protocol=None) as agents:
        await agents.enqueue([{"data": [1]}], key="list")
        await agents.enqueue("go", key="text", extensions=["urn:x"], reference_task_ids=["t0"])
        await quick.drain()

        assert [(each.key, "0.3" in each.error) for each in await quick.failures()] == [
            ("list", True)
        ]
        [message] = quick.messages
        assert (message["extensions"], message["referenceTaskIds"]) == (["urn:x"], ["t0"])


async def test_content_follows_keep_payloads_and_erase_but_waits_for_a_person(stand):
    sends_get(stand, result(snapshot("t", at=1)), httpx.Response(413), broken)
    async with stand.open(still=True) as agents:
        ledger, names = stand.components.ledger, ["sent", "refused", "unsure"]

        async def kept():
            sends = [await stand.send(name) for name in names]
            return [
                each and (each.state, bool(await ledger.sends.request(each.key))) for each in sends
            ]

        for name in names:
            await agents.enqueue("my secret", key=name, ref="customer")
            await stand.drain()
        for days, sent in [(8, ("sent", False)), (100, None)]:
            stand.components.clock.advance(days * DAY)
            await ledger.retention.prune(stand.components.settings)
            assert await kept() == [sent, ("refused", True), ("unsure", True)]

        await ledger.eraser.erase(ref="customer")
        assert await kept() == [None, ("discarded", False), ("discarded", False)]
        assert ((await stand.send("unsure")).ref, (await stand.send("unsure")).name) == (None, None)
