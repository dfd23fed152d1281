"""One trace from the caller of `send` to the handler, with the real OpenTelemetry SDK."""

import json
import subprocess
import sys

import pytest

from tests.support import environment

CALLER = """
import asyncio, json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from receiver import Receiver

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
app = Receiver()

@app.on_status("completed")
async def handle():
    pass

async def main():
    async with app.running():
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            sent = await app.send("go", key="k")
        await app.wait(sent, handled=True)

asyncio.run(main())
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


@pytest.mark.parametrize("agent", ["1.0"], indirect=True)
def test_a_callers_trace_leads_to_the_agent_and_to_the_handler(tmp_path, agent):
    agent.offer("streaming")
    (tmp_path / "receiver.toml").write_text(f"sources.default.agent = '{agent.url}'")
    printed = subprocess.check_output(
        [sys.executable, "-c", CALLER], cwd=tmp_path, env=environment()
    )
    spans = json.loads(printed.splitlines()[-1])

    caller, call = (next(s for s in spans if s["name"] == n) for n in ("checkout", "SendMessage"))
    [attempt] = (span for span in spans if span["kind"] == "SpanKind.CONSUMER")
    assert call["parent_id"] == attempt["parent_id"] == caller["context"]["span_id"]
    header = agent.steer()["calls"][0]["traceparent"]
    assert header.split("-")[1:3] == [call["context"][each][2:] for each in ("trace_id", "span_id")]
