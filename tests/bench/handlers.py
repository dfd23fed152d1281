"""The sidecar's handlers, one app for each kind of measurement.

The released commit imports this module too, so it uses nothing that is newer.
"""

import asyncio
import time

from receiver import Receiver, Reject, RetryLater
from tests.bench.tally import count
from tests.bench.workload import chunk_text

counting = Receiver()
computing = Receiver()
stalling = Receiver()
completing = Receiver()
growing = Receiver()
streaming = Receiver()
streaming_with_task = Receiver()


@counting.on_update()
async def count_update(update):
    count(update.text)


@computing.on_update()
async def compute_and_count(update):
    done_at = time.thread_time() + 0.002
    while time.thread_time() < done_at:
        pass
    count(update.text)


@completing.on_status("completed")
async def count_answer(task):
    text = task.artifacts[0].text
    if text != chunk_text(int(text.partition(" ")[0])):
        raise Reject("The answer is not what the agent gave.")
    count(text)


@growing.on_artifact()
async def check_whole_text(update):
    numbers = [int(chunk.partition(" ")[0]) for chunk in update.text.split(", ")[:-1]]
    if update.append or update.text != "".join(map(chunk_text, range(numbers[0], numbers[-1] + 1))):
        raise Reject("The update is not the whole text of its snapshot.")
    count(chunk_text(numbers[-1]))


@stalling.on_update()
async def count_or_stall(update):
    if update.context_id == "postponed":
        raise RetryLater(3600)
    if update.context_id == "blocked":
        await asyncio.Event().wait()
    count(update.text)


@streaming.on_artifact()
async def count_chunk(update):
    count(update.text)


@streaming_with_task.on_artifact()
async def count_chunk_of_task(update, task):
    if update.artifact.id not in [artifact.id for artifact in task.artifacts]:
        raise Reject("The task lacks the chunk's artifact.")
    count(update.text)


@streaming.on_status("completed")
@streaming_with_task.on_status("completed")
async def check_artifact(update, task):
    text = task.artifacts[-1].text
    first, end = int(text.partition(" ")[0]), int(update.text.partition(" ")[0])
    if text != "".join(map(chunk_text, range(first, end))):
        raise Reject("The artifact is not the chunks that were sent.")
    count(update.text)
