"""The streams that one process has open, for all sources together."""

import resource

from receiver.agents.agent import Agent
from receiver.agents.subscription import Subscription
from receiver.ledger.tasks.following import FollowedTask


class Streams:
    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self._open: dict[tuple[str, str], Subscription] = {}

    def get(self, source: str, task_id: str) -> Subscription | None:
        return self._open.get((source, task_id))

    def has_room_for(self, source: str, task_id: str) -> bool:
        """False also for a task that has a stream already."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Each stream is a socket, and the rest of the process needs some too.
        limit = self._max_streams if files < 0 else min(self._max_streams, files // 2)
        return len(self._open) < limit and (source, task_id) not in self._open

    def add(self, agent: Agent, task: FollowedTask) -> Subscription:
        subscription = self._open[agent.source, task.task_id] = Subscription(agent, task)
        return subscription

    def remove(self, source: str, task_id: str) -> None:
        del self._open[source, task_id]

    def remove_all(self, source: str) -> None:
        self._open = {key: stream for key, stream in self._open.items() if key[0] != source}
