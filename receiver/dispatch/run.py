"""What a handler knows of its own run."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Protocol, Unpack

from structlog.typing import FilteringBoundLogger

from receiver.agents.calls import SendOptions
from receiver.dedupe.keys import run_key
from receiver.errors import ReceiverError
from receiver.ledger.runs.model import Attempt, Write
from receiver.ledger.sends.model import NewSend
from receiver.logs import log
from receiver.protocol.model import Content
from receiver.sync import Sync, blocking
from receiver.util.awaited import must_be_awaited


class Sending(Protocol):
    """What a run needs in order to send."""

    def new_send(self, content: Content, key: str, options: SendOptions) -> NewSend: ...

    async def reply_for_run(self, attempt: Attempt, content: Content, key: str) -> bool:
        """Reply to the attempt's update. Returns whether the reply was sent."""


class Run:
    """One handler's work on one update. A handler gets it by naming a parameter `run`."""

    def __init__(self, attempt: Attempt, sending: Sending) -> None:
        self._attempt = attempt
        self._sending = sending
        self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
        self._writes: list[Write] | None = []
        self._sends = 0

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
        if os.getpid() != self._pid:
            raise ReceiverError("a run belongs to its handler's process: here, use app.sync.reply")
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

    def send_on_success(
        self, content: Content, /, *, key: str | None = None, **options: Unpack[SendOptions]
    ) -> None:
        """Enqueue a send together with this run's success, and so exactly once.

        It takes the options of `app.send`. The default `key` comes from `run.key` and from how
        many sends this attempt has made before.
        """
        if self._writes is None:
            raise ReceiverError("send_on_success was called after its handler had ended")
        self._sends += 1
        key = f"{self.key}-{self._sends}" if key is None else key
        self._writes.append(self._sending.new_send(content, key, options))

    @must_be_awaited
    async def reply(self, content: Content, /) -> bool:
        """Answer the question that this run is for. It is sent once, even if the run is retried.

        The result is False, and nothing is sent, if the task has moved on.
        """
        return await self._sending.reply_for_run(self._attempt, content, self.key)


class SyncRun(Sync):
    """The type of `run.sync`."""

    reply = blocking(Run.reply)


def take_writes(run: Run) -> tuple[Write, ...]:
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
