"""Waking whoever waits for a commit.

A transaction announces topics, such as the key of a task that it has changed. After the commit,
the subscribers of those topics are called. A call is only a hint to read the ledger again.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class Changes:
    def __init__(self) -> None:
        self._subscribers: dict[str, list[Callable[[], object]]] = {}

    @contextmanager
    def subscribe(self, topic: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` on the event loop after each commit that announces `topic`."""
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
