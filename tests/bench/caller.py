"""Programs that use the ledger or the agent from outside the sidecar, as a user's app does.

Those that start one task at a time print when each began, by its number, as JSON.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

from receiver import Receiver
from tests.bench.tally import count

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
    program = {each.__name__: each for each in (wait, hold, send, official)}[sys.argv[1]]
    asyncio.run(program(*sys.argv[2:]))
