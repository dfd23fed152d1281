"""An agent on a real socket that asks questions, and turns sends away on cue."""

import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import encode, snapshot

MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"


class Agent(ThreadingHTTPServer):
    """It asks about a message that starts with "ask" or "form", fails "fail", and completes others.

    While `status` is set, a message gets that HTTP status. `heard` has their text or data.
    """

    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Calls)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self._numbers = itertools.count(1)
        self.status, self.heard, self.tasks, self._changes = None, [], {}, 0

    def set_state(self, task_id, state, part=None):
        """Returns the task, as a push would bring it."""
        self._changes += 1
        task = self.tasks[task_id] = snapshot(task_id, state, at=self._changes)["task"]
        if part:
            message = {"messageId": f"m{self._changes}", "role": "ROLE_AGENT", "parts": [part]}
            task["status"]["message"] = message
        return {"task": task}

    def answer(self, method, params):
        if method == "CancelTask":
            return self.set_state(params["id"], "canceled")["task"]
        if method == "GetTask":
            return self.tasks[params["id"]]
        message = params["message"]
        task_id = message.get("taskId") or f"t{next(self._numbers)}"
        text = message["parts"][0].get("text", "")
        if text.startswith("ask"):
            return self.set_state(task_id, "input-required", {"text": f"Spend $5? {MARKUP}"})
        if text.startswith("form"):
            return self.set_state(task_id, "input-required", {"data": {"approve": MARKUP}})
        if text == "fail":
            return self.set_state(task_id, "failed", {"text": "out of stock"})
        return self.set_state(task_id, "completed", {"text": f"Done: {text}"})


class _Calls(BaseHTTPRequestHandler):
    def do_GET(self):
        if "well-known" not in self.path:
            return self._send(404, {})
        interface = {"url": self.server.url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        self._send(200, {"name": "Desk", "capabilities": {}, "supportedInterfaces": [interface]})

    def do_POST(self):
        agent, call = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, params = call["method"], call["params"]
        if method == "SendMessage":
            part = params["message"]["parts"][0]
            agent.heard.append(part.get("text", part.get("data")))
            if agent.status:
                return self._send(agent.status, {"detail": "the key has expired"})
        answer = {"error": {"code": -32001 if method.endswith("Task") else -32601, "message": "no"}}
        if method == "SendMessage" or params.get("id") in agent.tasks:
            answer = {"result": agent.answer(method, params)}
        self._send(200, {"jsonrpc": "2.0", "id": call["id"]} | answer)

    def _send(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := encode(value))))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Agent() as agent:
        thread = threading.Thread(target=agent.serve_forever, args=[0.01])
        thread.start()
        try:
            yield agent
        finally:
            agent.shutdown()
            thread.join()
