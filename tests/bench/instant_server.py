"""A server with no framework that answers at once: `python -m tests.bench.instant_server PORT`.

It accepts any push, to show how fast the load client can go. It is also an agent without a card,
which answers "work N" with a completed task.
"""

import asyncio
import json
import sys

import uvloop

from tests.bench.client import message_size
from tests.bench.workload import completed_task


class InstantAnswers(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport = transport
        self._buffer = b""

    def data_received(self, data):
        self._buffer += data
        if self._buffer.startswith(b"GET") or message_size(self._buffer) is not None:
            request, self._buffer = self._buffer, b""
            self._transport.write(_answer(request))


def _answer(request):
    if request.startswith(b"GET"):
        return b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
    if request.startswith(b"POST /push"):
        return b"HTTP/1.1 202 Accepted\r\ncontent-length: 2\r\n\r\n{}"
    call = json.loads(request.partition(b"\r\n\r\n")[2])
    message = call["params"]["message"]
    task = completed_task(int(message["parts"][0]["text"].split()[1])) | {"history": [message]}
    body = json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": {"task": task}}).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


async def serve(port):
    server = await asyncio.get_running_loop().create_server(InstantAnswers, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
