"""What a handler knows of its own run."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

from structlog.typing import FilteringBoundLogger

from receiver.db.database import Parameters
from receiver.dedupe.keys import run_key
from receiver.errors import ReceiverError
from receiver.ledger.runs.model import Attempt
from receiver.logs import log
from receiver.protocol.model import Content
from receiver.sync import Sync, blocking
from receiver.util.awaited import must_be_awaited

# Sends the content as the reply to an attempt's update, under a key. Returns whether it did.
Replier = Callable[[Attempt, Content, str], Coroutine[Any, Any, bool]]


class Run:
    """One handler's work on one update. A handler gets it by naming a parameter `run`."""

    def __init__(self, attempt: Attempt, replier: Replier) -> None:
        self._attempt = attempt
        self._replier = replier
        self._loop = asyncio.get_running_loop()
        self._writes: list[tuple[str, Parameters]] | None = []

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._attempt.number

    @cached_property
    def key(self) -> str:
        """An idempotency key for other systems: the same on every attempt and in every ledger."""
        return run_key(self._attempt.update_id, self._attempt.run.handler)

    @cached_property
    def log(self) -> FilteringBoundLogger:
        """A logger that names the source, task, update, handler and attempt."""
        return log.bind(**log_fields(self._attempt))

    @property
    def sync(self) -> "SyncRun":
        """For a plain handler: `run.sync.reply(...)`, without `await`."""
        return SyncRun(self, "run", partial(asyncio.run_coroutine_threadsafe, loop=self._loop))

    def write_on_success(self, sql: str, params: Sequence[Any] | Mapping[str, Any] = ()) -> None:
        """Commit one SQL statement together with this run's success, and so exactly once.

        It runs in the ledger's database, after the handler has returned. `?` and `:name`
        placeholders work on both databases. If the statement fails, the attempt fails.
        """
        if self._writes is None:
            raise ReceiverError("write_on_success was called after its handler had ended")
        if not isinstance(sql, str) or isinstance(params, str | bytes):
            raise TypeError("write_on_success takes SQL text, and a sequence or mapping of values")
        values = dict(params) if isinstance(params, Mapping) else tuple(params)
        self._writes.append((sql, deepcopy(values)))

    @must_be_awaited
    async def reply(self, content: Content, /) -> bool:
        """Answer the question that this run is for. It is sent once, even if the run is retried.

        The result is False, and nothing is sent, if the task has moved on.
        """
        return await self._replier(self._attempt, content, self.key)


class SyncRun(Sync):
    """The type of `run.sync`."""

    reply = blocking(Run.reply)


def take_writes(run: Run) -> tuple[tuple[str, Parameters], ...]:
    writes, run._writes = run._writes, None
    return tuple(writes or ())


def log_fields(attempt: Attempt) -> dict[str, Any]:
    return {
        "source": attempt.source,
        "task": attempt.task_id,
        "update": attempt.update_id,
        "handler": attempt.run.handler,
        "attempt": attempt.number,
    }
