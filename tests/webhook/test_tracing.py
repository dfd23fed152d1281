"""The span of a delivery, with the real OpenTelemetry SDK in a host program."""

import json
import subprocess
import sys

from tests.support import TOKEN, environment

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

HOST = f"""
import asyncio, json, httpx
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from receiver import Receiver
from tests.support import status

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
app, handled = Receiver(), asyncio.Event()

@app.on_status("completed")
async def handle():
    handled.set()

async def main():
    transport = httpx.ASGITransport(app.asgi)
    async with app.running(), httpx.AsyncClient(transport=transport) as http:
        for token, body, parent in [
            ("wrong", status(), "00-{TRACE}-{CALLER}-01"),
            ("{TOKEN}", [], "nonsense"),
            ("{TOKEN}", status(), "00-{TRACE}-{CALLER}-01"),
        ]:
            headers = {{"Authorization": token, "traceparent": parent}}
            await http.post("http://localhost/push", json=body, headers=headers)
        await handled.wait()

asyncio.run(main())
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


def test_a_senders_trace_leads_through_the_delivery_to_the_handler(tmp_path):
    env = environment({"RECEIVER_TOKEN": TOKEN})
    printed = subprocess.check_output([sys.executable, "-c", HOST], cwd=tmp_path, env=env)
    spans = json.loads(printed)
    refused, accepted = (span for span in spans if span["name"] == "delivery")
    assert (refused["parent_id"], refused["status"]["status_code"]) == (None, "ERROR")
    assert (accepted["context"]["trace_id"], accepted["parent_id"]) == (f"0x{TRACE}", f"0x{CALLER}")
    assert accepted["attributes"] == {"a2a.source": "default"}
    (attempt,) = (span for span in spans if span["kind"] == "SpanKind.CONSUMER")
    assert attempt["parent_id"] == accepted["context"]["span_id"]
