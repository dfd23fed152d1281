"""Handlers that leave evidence of each attempt, in a file that a kill does not undo."""

import asyncio
import json
import os
import random
import time

from receiver import Receiver

SIDECAR = os.getppid()  # read once: a worker is an orphan for a moment before it dies

app = Receiver(schema="CREATE TABLE IF NOT EXISTS effects (update_id TEXT, task TEXT, step INT)")


def note(event, handler, update, run):
    step = int(update.metadata["step"])
    line = [event, handler, update.task_id, step, update.id, run.attempt, run.key, SIDECAR]
    with open("trace.jsonl", "ab", buffering=0) as trace:
        # The line break goes first, so a line that a kill cuts short spoils no other.
        trace.write(b"\n" + json.dumps(line).encode())


@app.on_update(max_attempts=10_000, backoff=0)
async def effect(update, run):
    note("start", "effect", update, run)
    row = [update.id, update.task_id, int(update.metadata["step"])]
    run.write_on_success("INSERT INTO effects VALUES (?, ?, ?)", row)
    # A few outlast a restart, so that a worker which outlived its sidecar would overlap a retry.
    is_long = run.attempt == 1 and run.key.startswith("00")
    await asyncio.sleep(1.5 if is_long else random.random() / 200)
    note("end", "effect", update, run)


@app.on_artifact(max_attempts=10_000, backoff=0)
def flaky(update, run):
    note("start", "flaky", update, run)
    time.sleep(random.random() / 200)
    note("end", "flaky", update, run)
    if run.attempt == 1 and run.key[0] in "0123":
        raise ConnectionError("a quarter of the first attempts fail")


@app.on_status(at_most_once=True)
async def once(update, run):
    note("start", "once", update, run)
    await asyncio.sleep(random.random() / 50)
    note("end", "once", update, run)
