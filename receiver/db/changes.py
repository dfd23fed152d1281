"""Waking whoever waits for a commit, in this process and in others.

A transaction announces topics, such as the key of a task that it has changed. After the commit,
the subscribers of those topics are called. A call is only a hint to read the ledger again.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from receiver.util.background import cancel_and_wait


class Changes:
    def __init__(self, listen: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """`listen` delivers other processes' topics. It runs from the first subscription on."""
        self._subscribers: dict[str, list[Callable[[], object]]] = {}
        self._listen = listen
        self._listening: asyncio.Task[None] | None = None
        self._closed = False

    @contextmanager
    def subscribe(self, topic: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` on the event loop after each commit that announces `topic`."""
        if self._listening is None and not self._closed:
            self._listening = asyncio.create_task(self._listen(), name="receiver.changes")
        callbacks = self._subscribers.setdefault(topic, [])
        callbacks.append(callback)
        try:
            yield
        finally:
            callbacks.remove(callback)
            if not callbacks:
                del self._subscribers[topic]

    def deliver(self, topics: Iterable[str]) -> None:
        for topic in self._subscribers.keys() & topics:
            for callback in tuple(self._subscribers.get(topic, ())):
                callback()

    def deliver_all(self) -> None:
        """Call every subscriber, because announcements may have been missed."""
        self.deliver(list(self._subscribers))

    async def close(self) -> None:
        self._closed = True
        if self._listening:
            await cancel_and_wait(self._listening)


def encode_topics(topics: Iterable[str]) -> str:
    """Topics as they travel between processes: ASCII words without quotes, each before a space."""
    return "".join(f"{quote(topic)} " for topic in topics)


def decode_topics(text: str) -> list[str]:
    return [unquote(word) for word in text.split()]
