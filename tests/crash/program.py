"""The user's program: handlers whose effects the audit counts, and callers that send prompts.

A prompt, its key and its ref are one text: SOURCE/WAY/NUMBER.
"""

import asyncio
import itertools
import json
import os
from pathlib import Path

from receiver import AgentError, Receiver

app = Receiver(schema="CREATE TABLE IF NOT EXISTS effects (kind TEXT, name TEXT, detail TEXT)")
on_every_attempt = {"max_attempts": 10_000, "backoff": 0}


def effect(run, *row):
    run.write_on_success("INSERT INTO effects VALUES (?, ?, ?)", row)


@app.on_status("completed", **on_every_attempt)
async def result(task, run):
    effect(run, "result", task.ref, task.text)


@app.on_send_failure(**on_every_attempt)
async def failure(send, run):
    effect(run, "failure", send.ref, send.state)


@app.on_batch_done(**on_every_attempt)
async def done(batch, run):
    effect(run, "batch", batch.name, json.dumps(batch.counts))


def noted(folder, name):
    path = Path(folder, name)
    return path.read_text().split() if path.exists() else []


def _note(name, prompt):
    with open(name, "ab", buffering=0) as file:
        file.write(f"{prompt}\n".encode())


async def enqueue_all(source, prompts):
    async with app.running(dispatch=False):
        await asyncio.gather(
            *(app.enqueue(each, key=each, ref=each, source=source) for each in prompts)
        )


async def keep_sending(sources):
    """Until the file `stop` appears. Like a job queue, it repeats the calls that were cut off."""
    begun = noted(".", "begun")
    numbers = itertools.count(1 + max((int(each.split("/")[2]) for each in begun), default=0))

    async def call(prompt):
        source, way, _ = prompt.split("/")
        while True:
            try:
                await getattr(app, way)(prompt, key=prompt, ref=prompt, source=source)
            except AgentError as error:
                if not error.lost:
                    await asyncio.sleep(0.1)
                    continue
                _note("told-unsure", prompt)
            return _note("returned", prompt)

    async def go_on(source):
        while not os.path.exists("stop"):
            for way in ("enqueue", "send"):
                _note("begun", prompt := f"{source}/{way}/{next(numbers)}")
                await call(prompt)
            await asyncio.sleep(0.2)

    cut_off = set(begun) - set(noted(".", "returned"))
    async with app.running(dispatch=False):
        await asyncio.gather(*map(call, cut_off), *map(go_on, sources))


def main(folder, env, caller, *arguments):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with open("caller.log", "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    asyncio.run(caller(*arguments))
