"""When each task's agent is asked next. Recording sets the first time; the rest is here."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from receiver.db.database import Transaction
from receiver.db.text import unescape
from receiver.ledger.store import Store
from receiver.protocol.digest import task_key


class AgentStatus(Struct, frozen=True, kw_only=True):
    """How a source's agent is reached, and what is wrong. None stands for "not known yet"."""

    source: str
    name: str | None = None  # from its card
    binding: str | None = None  # "JSONRPC" or "HTTP+JSON"
    version: str | None = None  # "1.0" or "0.3"
    updates: str | None = None  # "push", "stream" or "poll"
    last_error: str | None = None  # None while calls succeed
    failing_since: float | None = None


class _AgentRow(Struct):
    source: str
    profile: str | None
    last_error: str | None
    failing_since: float | None


class Following(Store):
    """The schedule for asking agents about their tasks."""

    async def agents(self) -> list[AgentStatus]:
        """Each source whose agent has been called."""
        return [
            msgspec.convert(
                msgspec.json.decode(row.profile or "{}")
                | {
                    "source": row.source,
                    "last_error": unescape(row.last_error),
                    "failing_since": row.failing_since,
                },
                AgentStatus,
            )
            for row in await self._db.fetch(_AgentRow, "all_agents")
        ]

    async def unfinished(self, source: str) -> list[str]:
        rows = await self._db.query("unfinished_tasks", source=source)
        return [unescape(task_id) for (task_id,) in rows]

    async def take_due(self, source: str, limit: int, backoff: Callable[[int], float]) -> list[str]:
        """The ids of tasks to ask for now.

        Their next turn is set here, before the asking: a failure then needs no write, and an update
        that arrives meanwhile has the last word.
        """
        now = self._clock.now()
        due = await self._db.query("due_reconciles", source=source, now=now, limit=limit)

        async def work(tx: Transaction) -> list[str]:
            await tx.lock([key for key, _, _ in due])
            return [
                unescape(task_id)
                for key, task_id, asked in due
                if await tx.run("begin_reconcile", key=key, now=now, next=now + backoff(asked + 1))
            ]

        return await self._db.write(work) if due else []

    async def restart(self, source: str, task_ids: Sequence[str], *, due: float) -> None:
        keys = [task_key(source, task_id) for task_id in task_ids]
        await self._change(keys, "restart_reconciles", keys=keys, due=due)

    async def postpone(self, source: str, task_id: str, until: float) -> None:
        key = task_key(source, task_id)
        await self._change([key], "postpone_reconcile", key=key, due=until)

    async def mark_gone(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "mark_gone", key=key, now=self._clock.now())

    async def _change(self, locked: list[str], statement: str, **params: object) -> None:
        async def work(tx: Transaction) -> None:
            await tx.lock(locked)
            await tx.run(statement, **params)

        await self._db.write(work)
