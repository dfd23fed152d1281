"""The load client. It writes prebuilt requests to plain sockets, one at a time on each."""

import asyncio
import re
import time
from typing import NamedTuple

import uvloop

from tests.bench.workload import Delivery

TOKEN = "the-token-of-the-benchmark"
TIMEOUT = 600  # seconds that one load may take
_HEAD = (
    "POST /push HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    f"X-A2A-Notification-Token: {TOKEN}\r\nContent-Length: %d\r\n\r\n"
).encode()
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Answer(NamedTuple):
    delivery: Delivery
    status: int
    sent_at: float
    answered_at: float


def message_size(data):
    """The size of the HTTP message that `data` begins with, or None until all of it is there."""
    head = data.find(b"\r\n\r\n")
    if head < 0:
        return None
    size = head + 4 + int(_LENGTH.search(data, 0, head)[1])
    return size if len(data) >= size else None


class _Sender(asyncio.Protocol):
    """Sends one task's deliveries in order, then takes the next task from the shared queue."""

    def __init__(self, requests, answers):
        self._requests = requests
        self._answers = answers
        self._buffer = b""
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def send_next(self):
        self._delivery, request = next(self._requests, (None, None))
        if request is None:
            self.done.set_result(None)
        else:
            self._sent_at = time.monotonic()
            self.transport.write(request)

    def data_received(self, data):
        self._buffer += data
        if message_size(self._buffer) is not None:
            status, self._buffer = int(self._buffer[9:12]), b""
            self._answers.append((self._delivery, status, self._sent_at, time.monotonic()))
            self.send_next()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError(f"The server closed a connection: {error}"))


def push(ports, tasks, connections):
    """Send `tasks` (lists of deliveries) over connections spread evenly across `ports`."""
    built = [[(each, _HEAD % len(each.body) + each.body) for each in task] for task in tasks]
    answers, cpu = uvloop.run(_push(ports, iter(built), connections))
    return [Answer(*answer) for answer in answers], cpu


async def _push(ports, tasks, connections):
    loop = asyncio.get_running_loop()
    answers = []
    senders = [_Sender((r for task in tasks for r in task), answers) for _ in range(connections)]
    for index, sender in enumerate(senders):
        await loop.create_connection(lambda s=sender: s, "127.0.0.1", ports[index % len(ports)])
    cpu = time.thread_time()
    try:
        for sender in senders:
            sender.send_next()
        async with asyncio.timeout(TIMEOUT):
            await asyncio.gather(*(sender.done for sender in senders))
    finally:
        for sender in senders:
            sender.done.cancel()
            sender.transport.abort()
    return answers, time.thread_time() - cpu
