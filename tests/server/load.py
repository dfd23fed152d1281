"""Senders that repeat themselves, and remember what they were told."""

import asyncio
import itertools
import json
import random
import re
from collections import Counter
from contextlib import asynccontextmanager

from tests.support import TOKEN, artifact, encode, status


def lifecycle(task):
    """A task's five updates. `step` is the place of each."""
    steps = [{"metadata": {"step": step}} for step in range(5)]
    return [
        status(task, "submitted", at=0, **steps[0]),
        status(task, "working", at=1, **steps[1]),
        artifact(task, "ha", generation=1, **steps[2]),
        artifact(task, "ha", generation=2, append=True, last=True, **steps[3]),
        status(task, "completed", at=2, **steps[4]),
    ]


class Load:
    """Each sender takes one task at a time, and goes on to an update once the last is answered.

    An update goes to every port at once, or as up to three racing copies if there is only one.
    An update that was spooled counts as answered, and is never sent again. Sending it again would
    hide its loss.
    """

    def __init__(self, ports, seed=0, pause=0):
        self._pause = pause
        self._ports = ports
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._stopping = False
        self._old = []
        self.answered = {}  # update id: (task, step)
        self.spooled = set()  # (task, step)
        self.codes = Counter()  # None: no answer
        self.faults = []

    @property
    def answers(self):
        return self.codes[200] + self.codes[202]

    @asynccontextmanager
    async def running(self, senders=8):
        """On leaving, the senders finish their tasks."""
        async with asyncio.TaskGroup() as group:
            for _ in range(senders):
                group.create_task(self._send_tasks())
            yield self
            self._stopping = True

    async def _send_tasks(self):
        while not self._stopping:
            task = f"task-{next(self._numbers)}"
            for step, payload in enumerate(lifecycle(task)):
                if update := await self._deliver(encode(payload)):
                    self.answered[update] = (task, step)
                else:
                    self.spooled.add((task, step))
                if self._old and self._random.random() < 0.3:
                    await self._redeliver()
                await asyncio.sleep(self._pause)

    async def _deliver(self, body):
        """The update's id, or None if it was spooled."""
        codes, updates, spooled = [], set(), False
        while not updates:
            ports = self._ports if self._ports[1:] else self._ports * self._random.randint(1, 3)
            for code, answer in await asyncio.gather(*(self._post(port, body) for port in ports)):
                if code == "spooled":
                    spooled = True
                elif code in (200, 202):
                    codes.append(code)
                    updates.add(answer["update"])
            if spooled and not updates:
                return None
            if not updates:
                await asyncio.sleep(0.04)
        if codes.count(202) > 1 or len(updates) > 1:
            self.faults.append(f"{body} was answered {codes}, as {updates}")
        self._old.append(body)
        return updates.pop()

    async def _redeliver(self):
        body = self._random.choice(self._old[-self._random.choice([50, len(self._old)]) :])
        code, _ = await self._post(self._random.choice(self._ports), body)
        if code == 202:
            self.faults.append(f"{body} had been answered, and was new again")

    async def _post(self, port, body):
        code, answer = await post(port, body)
        if code == 202 and answer["result"] == "spooled":
            code = "spooled"
        self.codes[code] += 1
        if code not in (200, 202, "spooled", 503, None):
            self.faults.append(f"{body} was answered {code} {answer}")
        return code, answer


async def post(port, body):
    """The status and JSON of the answer, or two Nones. httpx would be slower than the server."""
    head = (
        f"POST /push HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return None, None
    try:
        writer.write(head.encode() + body)
        answer = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"(?i)content-length: *(\d+)", answer)[1])
        return int(answer.split()[1]), json.loads(await reader.readexactly(length))
    except (OSError, asyncio.IncompleteReadError):
        return None, None
    finally:
        writer.transport.abort()
