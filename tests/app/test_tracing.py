"""Spans, with the real OpenTelemetry SDK, its OTLP exporter and a collector on loopback."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from receiver.util import tracing
from tests.docs.pages import examples
from tests.ports import is_listening
from tests.support import ROOT, cli, environment, eventually, free_port, status

HANDLERS = """
    from receiver import Receiver

    app = Receiver()

    @app.on_status("completed", backoff=0)
    def work(run):
        if run.attempt == 1:
            raise ValueError("private words")
"""
CALLER = """
import asyncio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from receiver import Receiver

trace.set_tracer_provider(TracerProvider())
with trace.get_tracer("shop").start_as_current_span("checkout") as span:
    asyncio.run(Receiver().send("private words", key="k"))
    print(f"{span.get_span_context().trace_id:032x}")
"""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans = []
        server.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": 50,
            "OTEL_SDK_DISABLED": None,
            "NO_PROXY": "127.0.0.1",
        }
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def attempts(collector):
    return eventually(
        lambda: (found := [s for s in collector.spans if s.name == "handle work"])[1:] and found
    )


def test_a_pushs_trace_leads_to_each_attempt(sidecar, collector):
    served, trace_id = sidecar(HANDLERS, env=collector.env), "ab" * 16
    served.push(status("\ud800"), headers={"traceparent": f"00-{trace_id}-{'cd' * 8}-01"})
    failed, succeeded = attempts(collector)
    [delivery] = eventually(lambda: [s for s in collector.spans if s.kind == Span.SPAN_KIND_SERVER])
    assert delivery.trace_id.hex() == trace_id
    assert failed.parent_span_id == succeeded.parent_span_id == delivery.span_id
    assert [failed.status.code, succeeded.status.code] == [Status.STATUS_CODE_ERROR, 0]
    assert "private words" not in str(collector.spans)
    served.stop()


def test_one_trace_leads_from_the_caller_of_send_to_the_handler(sidecar, collector, tmp_path):
    port = str(free_port())
    code = examples(ROOT / "docs" / "tutorial.md", "python")[0].replace("9999", port)
    with subprocess.Popen([sys.executable, "-c", code]) as agent:
        try:
            toml = f'sources.default.agent = "http://127.0.0.1:{port}"'
            served = sidecar(HANDLERS, toml=toml, env=collector.env)
            eventually(lambda: is_listening(int(port)), timeout=60)
            env = environment(served.env | {"OTEL_EXPORTER_OTLP_ENDPOINT": None})
            trace_id = subprocess.check_output(
                [sys.executable, "-c", CALLER], cwd=tmp_path, env=env, text=True
            ).strip()
            assert {span.trace_id.hex() for span in attempts(collector)} == {trace_id}
            eventually(lambda: Span.SPAN_KIND_CLIENT in {span.kind for span in collector.spans})
            assert "private words" not in str(collector.spans)
            served.stop()
        finally:
            agent.kill()


def test_without_the_variables_opentelemetry_is_not_imported(tmp_path):
    (tmp_path / "handlers.py").write_text(
        "import sys\nfrom receiver import Receiver\napp = Receiver()\n"
        "app.on_status(name='look')("
        "lambda: open(str('opentelemetry' in sys.modules), 'a').close())"
    )
    done = cli("replay", ROOT / "samples" / "1-lifecycle.jsonl", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / name).exists() for name in ("False", "True")] == [True, False]


def test_an_exporter_that_is_not_installed_is_named(tmp_path):
    done = cli(
        "status", cwd=tmp_path, env={"OTEL_TRACES_EXPORTER": "zipkn", "OTEL_SDK_DISABLED": None}
    )
    assert (done.returncode, "exporter zipkn" in done.stderr) == (2, True)


def test_a_failed_span_has_the_errors_type_and_not_its_text(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_provider", lambda: provider)
    with pytest.raises(ValueError), tracing.span("call", "CLIENT"):
        raise ValueError("private words")
    [span] = exporter.get_finished_spans()
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, "ValueError")
    assert "private words" not in span.to_json()
