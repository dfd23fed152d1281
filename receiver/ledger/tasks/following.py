"""When each task's agent is asked next, each task's deadline, and what is known of each agent.

A task's "turn" is the time at which its agent is next asked about it. New updates move that time,
in ledger/deliveries/.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from receiver.db.database import Database, Transaction
from receiver.dedupe.state import TaskState
from receiver.ledger.tasks.labels import TaskLabels
from receiver.ledger.tasks.notice import Notice, Notify
from receiver.ledger.tasks.stored import read_task_state
from receiver.protocol.digest import digest, task_key
from receiver.protocol.model import QUESTIONS, TERMINAL
from receiver.util.clock import Clock

QUICKEST_POLL = 0.25  # seconds
DEADLINES_TOPIC = "deadlines"  # announced when a task has a new deadline

Mode = Literal["push", "stream", "poll"]


def follow_topic(source: str) -> str:
    """Announced when a task's turn has been brought forward."""
    return f"follow-{source}"


def settled_topic(source: str) -> str:
    """Announced when a task ends, asks a question, or becomes overdue."""
    return f"settled-{source}"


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
    error: str | None
    memory: str
    ref: str | None
    topic: str | None
    deadline_at: float | None
    traceparent: str | None
    account: str | None

    @property
    def labels(self) -> TaskLabels:
        return TaskLabels(self.ref, self.topic, self.deadline_at, self.traceparent, self.account)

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


class Deadline(Struct, frozen=True):
    task_id: str
    due_at: float


class AgentStatus(Struct, frozen=True):
    """How a source's agent is reached, and what is wrong. None stands for "not known yet"."""

    source: str
    name: str | None = None  # from its card
    binding: str | None = None  # "JSONRPC" or "HTTP+JSON"
    version: str | None = None  # "1.0" or "0.3"
    updates: str | None = None  # "push", "stream" or "poll"
    last_error: str | None = None  # None while calls succeed
    failing_since: float | None = None


async def expect_updates(
    tx: Transaction, tasks: Iterable[tuple[str, Mode | None]], now: float
) -> None:
    """Updates are likely now, so ask for these tasks soon, unless pushes will bring them.

    Each item is a task's key and how it is followed, which is stored if the task has no such
    value yet. The caller has locked the tasks.
    """
    rows = [(key, mode, now + (0 if mode == "stream" else QUICKEST_POLL)) for key, mode in tasks]
    tx.announce(*map(follow_topic, await tx.values("expect_updates", tasks=rows)))


class Following:
    def __init__(self, db: Database, clock: Clock, notify: Notify) -> None:
        self._db = db
        self._clock = clock
        self._notify = notify

    async def task(self, source: str, task_id: str) -> FollowedTask | None:
        return await self.task_by_key(task_key(source, task_id))

    async def task_by_key(self, key: str) -> FollowedTask | None:
        return next(iter(await self._db.fetch(FollowedTask, "followed_tasks", keys=[key])), None)

    async def unfinished(self, source: str) -> list[FollowedTask]:
        """Also those that are gone, since "not found" may have meant "not allowed"."""
        return await self._db.fetch(FollowedTask, "unfinished_tasks", source=source)

    async def latest_id(self, source: str, task_id: str) -> str:
        """The task itself, or the one with which the agent has answered a reply to it."""
        seen = set()
        while task_id not in seen:
            seen.add(task_id)
            [task_id] = await self._db.values("next_task", key=task_key(source, task_id)) or [
                task_id
            ]
        return task_id

    async def count(self, source: str, at_most: int) -> int:
        """How many tasks are being followed."""
        [count] = await self._db.values("count_followed", source=source, limit=at_most)
        return int(count)

    async def next_turn_at(self, source: str, *, after: float) -> float | None:
        return next(iter(await self._db.values("next_turn_at", source=source, after=after)), None)

    async def take_due(
        self,
        source: str,
        limit: int,
        next_turn: Callable[[FollowedTask], Turn],
        *,
        latest_first: bool,
    ) -> list[FollowedTask]:
        """The tasks whose turn has come.

        Their next turn is set here, before the asking. So a failed call needs no write, and an
        update that arrives during the call can still move the turn.
        """
        now = self._clock.now()

        async def read(tx: Transaction) -> list[FollowedTask]:
            statement = "latest_due_tasks" if latest_first else "earliest_due_tasks"
            keys = await tx.values(statement, source=source, now=now, limit=limit)
            return await tx.fetch(FollowedTask, "followed_tasks", keys=keys) if keys else []

        due = {task_key(source, task.task_id): task for task in await self._db.read(read)}
        turns = [_turn_row(key, next_turn(task), now) for key, task in due.items()]

        async def work(tx: Transaction) -> list[FollowedTask]:
            await tx.lock(due)
            return [due[key] for key in await tx.values("begin_turns", turns=turns, now=now)]

        return await self._db.write(work) if due else []

    async def schedule(self, source: str, turns: Mapping[str, Turn]) -> bool:
        """Set the next turns of unfinished tasks, by task id. False: all of them have ended."""
        now = self._clock.now()
        rows = [_turn_row(task_key(source, each), turn, now) for each, turn in turns.items()]
        return await self._change([row[0] for row in rows], "set_turns", turns=rows)

    async def expect_updates(self, source: str, task_id: str, follow: Mode | None = None) -> None:
        key = task_key(source, task_id)

        async def work(tx: Transaction) -> None:
            await tx.lock([key])
            await expect_updates(tx, [(key, follow)], self._clock.now())

        await self._db.write(work)

    async def rely_on_pushes(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "rely_on_pushes", key=key)

    async def mark_gone(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "mark_gone", key, DEADLINES_TOPIC, key=key)

    async def mark_found(self, source: str, task_id: str) -> None:
        key = task_key(source, task_id)
        await self._change([key], "mark_found", key, follow_topic(source), key=key)

    async def deadlines(self, source: str, limit: int) -> list[Deadline]:
        """The earliest deadlines that have not fired yet, including those that have passed."""
        return await self._db.fetch(Deadline, "next_deadlines", source=source, limit=limit)

    async def mark_overdue(self, source: str, task_id: str, error: str | None = None) -> bool:
        """Create a task's `on_overdue` runs. True at most once, however many processes try.

        With `error`, the task cannot be fetched, and is no longer followed.
        """
        key = task_key(source, task_id)

        async def work(tx: Transaction) -> bool:
            await tx.lock([key])
            tx.announce(key, settled_topic(source))
            if error is not None:
                await tx.run("stop_following", key=key, error=error)
            if is_new := await tx.change("mark_overdue", key=key, now=self._clock.now()):
                notice = Notice(task_key=key, kind="overdue", id=digest(key, "overdue"))
                await self._notify(tx, [notice])
            return bool(is_new)

        return await self._db.write(work)

    async def agents(self) -> list[AgentStatus]:
        """The status of each source whose agent has been called or followed."""
        return await self._db.fetch(AgentStatus, "all_agents")

    async def profile(self, source: str) -> str | None:
        return next(iter(await self._db.values("agent_profile", source=source)), None)

    async def save_profile(self, status: AgentStatus, profile: str) -> None:
        await self._change([], "save_agent_profile", profile=profile, **asdict(status))

    async def is_failing(self, source: str) -> bool:
        return bool(await self._db.values("agent_is_failing", source=source))

    async def note_health(self, source: str, error: str | None) -> None:
        if error is not None:
            await self._change([], "note_agent_failure", source=source, error=error)
        elif await self.is_failing(source):
            await self._change([], "note_agent_success", source=source)

    async def pushes_arrive(self, source: str) -> bool:
        """Whether a process that is still alive has received a push from the source's agent."""
        owners = await self._db.values("agent_pushes_to", source=source)
        if owners and not await self._db.live_owners(owners):
            await self.note_pushes(source, arrive=False)
            return False
        return bool(owners)

    async def note_pushes(self, source: str, *, arrive: bool) -> None:
        owner = await self._db.register_owner() if arrive else None
        topic = follow_topic(source)
        await self._change([], "note_agent_pushes", topic, source=source, owner=owner)

    async def _change(
        self, locked: list[str], statement: str, *topics: str, **parameters: object
    ) -> bool:
        """Run a statement, and announce `topics` if it changes a row. Returns whether it did."""

        async def work(tx: Transaction) -> bool:
            await tx.lock(locked)
            if changed := await tx.change(statement, now=self._clock.now(), **parameters):
                tx.announce(*topics)
            return bool(changed)

        return await self._db.write(work)


def _turn_row(key: str, turn: Turn, now: float) -> tuple[str, float, float]:
    return key, now + turn.wait, turn.quiet_for
