"""A stand-in for an A2A 1.0 agent without a card, which keeps the messages that it is sent."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import message, snapshot


class Agent(ThreadingHTTPServer):
    """A message's text becomes the id of its task. Texts in `failures` get that HTTP status."""

    daemon_threads = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/rpc"
        self.sends = []
        self.failures = {}
        self.tasks = {}  # what GetTask answers. None: "task not found"; absent: HTTP 503.

    def answer(self, method, params):
        if method == "SendMessage":
            self.sends.append(params)
            text = params["message"]["parts"][0]["text"]
            if text in self.failures:
                return self.failures[text], {}
            if text == "chat":
                return 200, {"result": message("chat-answer", "no task needed", contextId="c9")}
            task_id = params["message"].get("taskId", text)
            return 200, {"result": snapshot(task_id, "working", at=len(self.sends) + 100)}
        if method != "GetTask":
            return 200, {"error": {"code": -32601, "message": "Method not found"}}
        if params["id"] not in self.tasks:
            return 503, {}
        if task := self.tasks[params["id"]]:
            return 200, {"result": task["task"]}
        return 200, {"error": {"code": -32001, "message": "Task not found"}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(404, {})

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        code, answer = self.server.answer(call["method"], call["params"])
        self._send(code, {"jsonrpc": "2.0", "id": call["id"], **answer})

    def _send(self, code, document):
        body = json.dumps(document).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_agent():
    with Agent() as agent:
        thread = threading.Thread(target=agent.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield agent
        finally:
            agent.shutdown()
            thread.join()
