"""Send a text, wait, and print the answer. It needs no sidecar and no public URL."""

import asyncio

from receiver import Receiver

app = Receiver()


async def main() -> None:
    sent = await app.send("Hello", key="greeting-1")
    task = await app.wait(sent, timeout=60)
    print(task.text)


asyncio.run(main())
