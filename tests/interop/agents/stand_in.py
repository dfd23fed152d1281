"""What every agent does in place of calling a model. It notes when it begins and ends."""

import asyncio
import json
import time
from pathlib import Path


async def work(text):
    """Take one second. "slow" goes on until the file `finish` exists, and "fail" then raises."""
    _note("began", text)
    await asyncio.sleep(1)
    async with asyncio.timeout(300):
        while text == "slow" and not Path("finish").exists():
            await asyncio.sleep(0.02)
    _note("ended", text)
    if text == "fail":
        raise RuntimeError("boom")


def _note(event, text):
    with open("work.jsonl", "a") as notes:
        print(json.dumps({"event": event, "text": text, "at": time.time()}), file=notes)
