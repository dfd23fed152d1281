"""An async generator that its user may leave with `break`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


async def in_own_task(items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Yield what `items` yields, running it in a task of its own.

    When a program ends, asyncio closes all unfinished generators at once, which fails noisily for
    generators that hold one another open. It cancels tasks before that, and they unwind in order.
    """
    queue: asyncio.Queue[tuple[T] | None] = asyncio.Queue()  # None: there are no more

    async def produce() -> None:
        async with aclosing(items):
            async for item in items:
                queue.put_nowait((item,))
                await queue.join()

    producer = asyncio.create_task(produce(), name="receiver.updates")
    producer.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while taken := await queue.get():
            yield taken[0]
            queue.task_done()
        producer.result()
    finally:
        producer.cancel()
        await asyncio.wait([producer])
