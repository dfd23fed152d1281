"""The sidecar's handlers. They note each ending, and answer each question with "blue"."""

import json
import time

from receiver import Receiver

app = Receiver()


@app.on_status("completed", "failed", "canceled", "rejected")
async def ended(task):
    note = {"task": task.id, "state": task.state, "text": task.text, "at": time.time()}
    with open("endings.jsonl", "a") as notes:
        print(json.dumps(note), file=notes)


@app.on_status("input-required", max_attempts=2, backoff=0.1)
async def answer(update, task, run):
    await run.reply("blue" if task.ref == "reply in text" else reply_to(update.status.message))


def reply_to(question):
    """Strands asks through an interrupt, and takes only a data part that names it."""
    for part in question.parts if question else ():
        if isinstance(part.data, dict) and "interrupts" in part.data:
            interrupt = part.data["interrupts"][0]["interruptId"]
            return [{"data": {"interruptResponse": {"interruptId": interrupt, "response": "blue"}}}]
    return "blue"
