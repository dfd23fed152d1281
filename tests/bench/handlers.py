"""The sidecar's handlers, one app for each kind of measurement."""

import asyncio

from receiver import Receiver, Reject, RetryLater
from tests.bench.tally import count
from tests.bench.workload import chunk_text

counting = Receiver()
stalling = Receiver()
streaming = Receiver()
streaming_with_task = Receiver()


@counting.on_update()
async def count_update(update):
    count(update.text)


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
    if task.artifacts[0].id != update.artifact.id:
        raise Reject("The task lacks the chunk's artifact.")
    count(update.text)


@streaming.on_status("completed")
@streaming_with_task.on_status("completed")
async def check_artifact(update, task):
    text = task.artifacts[0].text
    first, end = int(text.partition(" ")[0]), int(update.text.partition(" ")[0])
    if text != "".join(map(chunk_text, range(first, end))):
        raise Reject("The artifact is not the chunks that were sent.")
    count(update.text)
