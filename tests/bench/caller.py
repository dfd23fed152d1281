"""Programs that use the ledger or the agent from outside the sidecar, as a user's app does.

Those that start one task at a time print when each began, by its number, as JSON.
"""

import asyncio
import json
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

from receiver import Receiver
from receiver.ledger.sends.tokens import Token, add_tokens
from tests.bench.tally import count
from tests.bench.workload import completed_task

app = Receiver()


async def wait(path):
    """Wait for each of the tasks that a file lists, in turn."""
    async with app.running(dispatch=False):
        print("ready", flush=True)
        for task_id in json.loads(Path(path).read_text()):
            count((await app.wait(task_id, timeout=60)).status.text)


async def hold(first, end):
    """Start tasks that do not end yet, eight at a time, and exit."""
    numbers = iter(range(int(first), int(end)))

    async def send_some():
        for number in numbers:
            await app.send(f"hold {number}", key=str(number))

    async with app.running(dispatch=False):
        await asyncio.gather(*(send_some() for _ in range(8)))


async def send(*numbers):
    """Start each task once the one before it must have ended."""
    began_at = {}
    async with app.running(dispatch=False):
        for number in numbers:
            began_at[number] = time.monotonic()
            await app.send(f"work {number}", key=number)
            await asyncio.sleep(1.5)
    print(json.dumps(began_at))


async def flood(way, first, end):
    """Call `enqueue` or `send` 64 at a time. Prints when that began, and its CPU time."""

    async def call(number):
        await getattr(app, way)(f"work {number}", key=str(number))

    async with app.running(dispatch=False):
        await _time_calls(call, first, end, 64)


async def bare(url, first, end, at_once):
    """Like `flood`, with nothing but httpx. The answers are handled in this process."""
    import httpx

    async def call(number):
        parts = [{"text": f"work {number}"}]
        params = {"message": {"messageId": str(number), "role": "ROLE_USER", "parts": parts}}
        body = {"jsonrpc": "2.0", "id": number, "method": "SendMessage", "params": params}
        answer = await client.post(url, json=body, headers={"A2A-Version": "1.0"})
        count(answer.json()["result"]["task"]["artifacts"][0]["parts"][0]["text"])

    async with httpx.AsyncClient(trust_env=False) as client:
        await _time_calls(call, first, end, int(at_once))


async def _time_calls(call, first, end, at_once):
    numbers = iter(range(int(first), int(end)))

    async def call_some():
        for number in numbers:
            await call(number)

    await call(next(numbers))  # It warms up, and is not counted.
    began_at, cpu = time.monotonic(), time.process_time()
    await asyncio.gather(*(call_some() for _ in range(at_once)))
    print(json.dumps([began_at, time.process_time() - cpu]))


async def commits(number):
    """Print the write transactions of a lone `send`, once the agent is known."""
    async with app._open(app._settings(), dispatch=False) as parts:
        await app.send(f"work {number}", key="first")
        with mock.patch.object(parts.ledger.db, "write", wraps=parts.ledger.db.write) as write:
            await app.send(f"work {number}", key="second")
            await asyncio.sleep(0.5)  # for any write that it has left to the background
    print(write.call_count)


async def batch(size):
    """Store the batch "all". Prints its seconds, and those of its longest write."""
    items, writes = {str(number): f"work {number}" for number in range(int(size))}, []
    async with app._open(app._settings(), dispatch=False) as parts:

        async def timed(work, write=parts.ledger.db.write):
            began_at = time.monotonic()
            result = await write(work)
            writes.append(time.monotonic() - began_at)
            return result

        began_at = time.monotonic()
        with mock.patch.object(parts.ledger.db, "write", timed):
            await app.send_batch("all", items)
        print(json.dumps([time.monotonic() - began_at, max(writes)]))


async def complete():
    """Record an answer to each queued send, which is much quicker than making the calls."""
    async with app._open(app._settings(), dispatch=False) as parts:
        ledger = parts.ledger
        while sends := await ledger.sends.next_queued("default", "", 1000):
            tokens = [Token(send.key, "default", send.labels, send.key) for send in sends]
            await ledger.db.write(partial(add_tokens, tokens=tokens, now=time.time()))
            tasks = {s.key: json.dumps({"task": completed_task(int(s.ref))}) for s in sends}
            await asyncio.gather(
                *(
                    parts.intake.receive(task.encode(), source="default", token=token)
                    for token, task in tasks.items()
                )
            )


async def official(url, *numbers):
    """Stream each task to its end with the official SDK's client."""
    from a2a.client import create_client  # not in the other programs' memory or start-up time
    from a2a.helpers import new_text_message
    from a2a.types import Role, SendMessageRequest, TaskState

    began_at = {}
    async with await create_client(url) as client:
        for number in numbers:
            began_at[number], text = time.monotonic(), ""
            message = new_text_message(f"work {number}", role=Role.ROLE_USER)
            async for event in client.send_message(SendMessageRequest(message=message)):
                text += "".join(part.text for part in event.artifact_update.artifact.parts)
                if event.status_update.status.state == TaskState.TASK_STATE_COMPLETED:
                    count(text)
            await asyncio.sleep(0.5)
    print(json.dumps(began_at))


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
