"""What a call carries, and how gets and lists cope with an agent's limits."""

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from receiver import AgentError, InvalidPayload
from receiver.client.errors import AnswerTooLarge
from receiver.util import tracing
from tests.client.support import URL, card, error, get, result, send, working
from tests.support import snapshot

SAID = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}


@pytest.mark.parametrize(
    ("version", "header", "blocking"),
    [
        ("1.0", "A2A-Extensions", {"returnImmediately": False}),
        ("0.3", "X-A2A-Extensions", {"blocking": True}),
    ],
)
async def test_a_send_carries_its_options(server, version, header, blocking):
    source = {"agent_protocol": version, "agent_extensions": ("urn:a",)}
    async with server.client(source=source | {"agent_headers": {header: "urn:c"}}) as client:
        await send(
            client,
            message={"extensions": ["urn:b", "urn:a"], "referenceTaskIds": ["t0"]},
            idempotency_key="k",
            accepted_output_modes=("text/plain",),
            blocks=True,
            omits_history=True,
        )
        sent = server.last
        await get(client)

    assert (sent.headers[header], sent.headers["Idempotency-Key"]) == ("urn:a,urn:b,urn:c", "k")
    assert sent.params["message"]["referenceTaskIds"] == ["t0"]
    modes = {"acceptedOutputModes": ["text/plain"], "historyLength": 0}
    assert sent.params["configuration"] == modes | blocking
    assert server.last.headers[header] == "urn:a,urn:c"


@pytest.mark.parametrize("uri", ["urn:a\r\nX-Other: 1", "urn:a,urn:b", "urn:é"])
async def test_an_extension_that_no_header_can_carry_is_refused(server, uri):
    async with server.client() as client:
        with pytest.raises(InvalidPayload, match="extensions must be"):
            await send(client, message={"extensions": [uri]})


async def test_a_task_id_stays_one_segment_of_a_path(server):
    server.serve_card(card(binding="HTTP+JSON"))
    server.always(httpx.Response(404))
    async with server.client() as client:
        for task_id, segment in (("..", b"%2E%2E"), ("a/b?c#d", b"a%2Fb%3Fc%23d")):
            with pytest.raises(AgentError, match="HTTP 404"):
                await get(client, task_id)
            assert b"/a2a/tasks/" + segment in [each.url.raw_path for each in server.requests]


async def test_a_file_that_the_old_sdk_encodes_twice_is_decoded(server):
    task = snapshot("t")["task"]
    task["artifacts"] = [{"artifactId": "a", "parts": [{"file": {"fileWithBytes": "QVA4PQ=="}}]}]
    server.serve_card(card(binding="HTTP+JSON", version="0.3"))
    server.pages[f"{URL}/v1/tasks/t"] = lambda _: httpx.Response(200, json=task)
    async with server.client() as client:
        assert (await get(client)).artifacts[0].parts[0].raw == b"\x00\xff"


@pytest.mark.parametrize(("version", "fits"), [("1.0", 0), ("0.3", 0), ("0.3", 1)])
async def test_a_task_that_is_too_large_is_fetched_without_history(server, version, fits):
    large = httpx.Response(200, content=b" " * 2000)
    server.answer = lambda c: working(c) if c.params.get("historyLength") == fits else large
    async with server.client(source={"agent_protocol": version}, max_body_bytes=1000) as client:
        assert (await get(client)).task_id == "t"
        server.always(large)
        with pytest.raises(AnswerTooLarge, match="max_body_bytes"):
            await get(client)


async def test_a_refused_history_length_is_left_out_from_then_on(server):
    server.answer = lambda call: error(-32602) if "historyLength" in call.params else working(call)
    async with server.client(source={"agent_protocol": "0.3"}) as client:
        await get(client)
        await get(client)
    assert [len(each.params) for each in server.posts] == [2, 1, 1]


def page(count=1, **fields):
    return result({"tasks": [snapshot(f"t{n}")["task"] | fields for n in range(count)]})


async def list_tasks(client, **options):
    return await client.list_tasks(context_id="c", since=61.5, with_artifacts=True, **options)


@pytest.mark.parametrize(
    ("refused", "words", "kept"),
    [
        ("historyLength", "historyLength cannot exceed 10", {"contextId", "statusTimestampAfter"}),
        ("statusTimestampAfter", "no status_timestamp_after", {"contextId", "historyLength"}),
        ("statusTimestampAfter", "Invalid params", {"contextId"}),
        ("pageSize", "Page size is at most 50", {"contextId", "historyLength"}),
    ],
)
async def test_a_list_leaves_out_what_the_agent_refuses(server, refused, words, kept):
    server.answer = lambda c: error(-32602, words) if refused in c.params else page(history=[SAID])
    for _ in range(2):
        server.requests.clear()
        async with server.client() as client:
            assert (await list_tasks(client)).tasks[0].history[0].id == "m"

    [only] = server.requests
    assert kept <= only.params.keys()
    assert only.params.get("statusTimestampAfter") in (None, "1970-01-01T00:01:00Z")


async def test_a_list_has_a_short_history_where_the_agent_gives_no_other(server):
    def answer(call):
        length = call.params.get("historyLength", 0)
        return error(-32602) if length > 10 else page(history=[SAID][:length])

    server.answer = answer
    async with server.client() as client:
        assert (await list_tasks(client)).tasks[0].history


async def test_a_page_that_is_too_large_shrinks_and_grows_again(server):
    server.answer = lambda call: page(call.params["pageSize"], metadata={"x": "x" * 1000})
    async with server.client(max_body_bytes=10_000) as client:
        for _ in range(2):
            assert len((await list_tasks(client)).tasks) == 4
        server.always(page())
        for _ in range(3):
            await list_tasks(client)
    assert [each.params["pageSize"] for each in server.posts] == [100, 20, 4, 4, 4, 20, 100]


async def test_a_task_that_is_too_large_does_not_end_the_list(server):
    server.answer = lambda c: page(metadata={"x": "x" * 2000 * bool(c.params["historyLength"])})
    async with server.client(max_body_bytes=1000) as client:
        assert (await list_tasks(client, page_token="7")).tasks


@pytest.mark.parametrize(
    ("response", "lists"),
    [(error(-32601), False), (error(-32004), False), (error(-32603), True), (error(-32602), True)],
)
async def test_only_an_unknown_method_rules_out_lists(server, response, lists):
    server.always(response)
    async with server.client() as client:
        with pytest.raises(AgentError):
            await list_tasks(client)
        assert (client.known.lists, client.known.refused_options) == (lists, ())


async def test_a_call_continues_a_stored_trace_with_its_state_and_baggage(server, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    given = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b", "baggage": "c=d"}
    with tracing.span("checkout", "SERVER", tracing.context(given)):
        stored = tracing.context()

    async with server.client() as client:
        with tracing.continuing(stored):
            await get(client)

    checkout, *_, call = exporter.get_finished_spans()
    assert (call.parent.span_id, call.attributes["a2a.task.id"]) == (checkout.context.span_id, "t")
    expected = given | {"traceparent": f"00-{'1' * 32}-{call.context.span_id:016x}-01"}
    assert {name: server.last.headers[name] for name in given} == expected
