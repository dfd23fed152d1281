"""When each task's agent is asked next. Updates move that time: see following_plan.py."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.database import Database, Transaction
from receiver.dedupe.state import TaskState
from receiver.ledger.store import Store
from receiver.ledger.tasks.following_agents import AgentRecords, AgentStatus
from receiver.ledger.tasks.stored import read_task_state
from receiver.protocol.digest import task_key
from receiver.protocol.model import QUESTIONS, TERMINAL
from receiver.util.clock import Clock

__all__ = ["FOLLOW", "AgentStatus", "FollowedTask", "Following", "Mode", "Turn"]

FOLLOW = "follow"  # the topic that is announced when a task's turn has been brought forward

Mode = Literal["push", "stream", "poll"]


class FollowedTask(Struct, frozen=True):
    """The columns of a task that calls to its agent depend on."""

    task_id: str
    context_id: str | None
    state: str | None
    follow: Mode | None  # None: it is known from pushes
    reconciles: int  # how often it was asked for since its last new update
    quiet_for: float | None
    heard_at: float
    gone_at: float | None
    memory: str

    @property
    def dedupe_state(self) -> TaskState:
        return read_task_state(self.memory)

    @property
    def update_count(self) -> int:
        return self.dedupe_state.seq

    @property
    def status_seq(self) -> int | None:
        """The seq of its current status."""
        current = self.dedupe_state.current
        return current.seq if current else None

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL

    @property
    def is_working(self) -> bool:
        """Whether it goes on without waiting for a reply."""
        return not self.has_ended and self.state not in QUESTIONS


class Turn(Struct, frozen=True, kw_only=True):
    """A task's next turn to be asked for."""

    wait: float  # seconds from now
    quiet_for: float  # the seconds that the task will then have been without a new update


class Following(Store):
    """The schedule for asking agents about their tasks."""

    def __init__(self, db: Database, clock: Clock) -> None:
        super().__init__(db, clock)
        self.records = AgentRecords(db, clock)

    async def agents(self) -> list[AgentStatus]:
        """The status of each source whose agent has been called or followed."""
        return await self.records.all()

    async def task(self, source: str, task_id: str) -> FollowedTask | None:
        return next(iter(await self._tasks("followed_task", key=task_key(source, task_id))), None)

    async def unfinished(self, source: str) -> list[FollowedTask]:
        """Also those that are gone, since "not found" may have meant "not allowed"."""
        return await self._tasks("unfinished_tasks", source=source)

    async def next_turn_at(self, source: str, *, after: float) -> float | None:
        found = await self._db.values("next_turn_at", source=source, after=after)
        return found[0] if found else None

    async def take_due(
        self,
        source: str,
        limit: int,
        next_turn: Callable[[FollowedTask], Turn],
        *,
        latest_first: bool = True,
        since: float = 0,
        skip: Collection[str] = (),
    ) -> list[FollowedTask]:
        """The tasks whose turn has come at or after `since`, except those with an id in `skip`.

        Their next turn is set here, before the asking. So a failed call needs no write, and an
        update that arrives during the call can still move the turn.
        """
        now = self._clock.now()
        statement = "latest_due_tasks" if latest_first else "earliest_due_tasks"
        found = await self._tasks(
            statement, source=source, since=since, now=now, limit=limit + len(skip)
        )
        wanted = [task for task in found if task.task_id not in skip][:limit]
        due = {task_key(source, task.task_id): task for task in wanted}
        turns = [_turn_row(key, next_turn(task), now) for key, task in due.items()]

        async def work(tx: Transaction) -> list[FollowedTask]:
            await tx.lock(due)
            return [due[key] for key in await tx.values("begin_turns", turns=turns, now=now)]

        return await self._db.write(work) if due else []

    async def schedule(self, source: str, turns: Mapping[str, Turn]) -> bool:
        """Set the next turns of unfinished tasks, by task id. False: all of them have ended."""
        now = self._clock.now()
        keys = [task_key(source, task_id) for task_id in turns]
        rows = [_turn_row(key, turn, now) for key, turn in zip(keys, turns.values(), strict=True)]
        return await self._change(keys, "set_turns", turns=rows)

    async def expect_updates(
        self, source: str, task_id: str, *, within: float, follow: Mode | None = None
    ) -> None:
        """Updates are likely now, so ask within `within` seconds, unless pushes will bring them.

        `follow` is stored if the task has no such value yet.
        """
        key, due = task_key(source, task_id), self._clock.now() + within
        await self._change([key], "expect_updates", FOLLOW, key=key, due=due, follow=follow)

    async def rely_on_pushes(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "rely_on_pushes", key=key)

    async def postpone(self, source: str, task_id: str, until: float) -> None:
        key = task_key(source, task_id)
        await self._change([key], "postpone_turn", key=key, due=until)

    async def mark_gone(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "mark_gone", key, "deadlines", key=key, now=self._clock.now())

    async def mark_found(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "mark_found", key, FOLLOW, key=key, now=self._clock.now())

    async def _tasks(self, statement: str, **parameters: object) -> list[FollowedTask]:
        return [
            replace(task, task_id=task.task_id, context_id=task.context_id)
            for task in await self._db.fetch(FollowedTask, statement, **parameters)
        ]

    async def _change(
        self, locked: list[str], statement: str, *topics: str, **parameters: object
    ) -> bool:
        """Run a statement, and announce `topics` if it changes a row. Returns whether it did."""

        async def work(tx: Transaction) -> bool:
            await tx.lock(locked)
            if changed := await tx.change(statement, **parameters):
                tx.announce(*topics)
            return bool(changed)

        return await self._db.write(work)


def _turn_row(key: str, turn: Turn, now: float) -> tuple[str, float, float]:
    return key, now + turn.wait, turn.quiet_for
