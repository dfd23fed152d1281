"""What waiters read: how far a task has come, its updates, and the tasks with a label."""

from collections.abc import Collection, Iterable, Sequence
from types import EllipsisType

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.store import Store
from receiver.ledger.tasks.stored import PayloadReader, TaskRow, UpdateRow, read_task_state
from receiver.protocol.digest import task_key
from receiver.protocol.events import to_update
from receiver.protocol.model import TERMINAL, State, Update

_GONE = "its agent says that it does not know the task, which a wrong credential can cause too"
PAGE = 64  # updates read at once


class Progress(Struct, frozen=True, kw_only=True):
    """How far a task has come, at one moment."""

    exists: bool = False
    state: State = State.UNKNOWN
    status_seq: int = 0
    held_for: float = 0.0  # seconds for which an ending still waits for its artifacts
    problem: str | None = None  # why it is no longer followed, although it has not ended
    pruned: bool = False
    has_open_runs: bool = False  # pending, running or retrying
    updates: Sequence[Update] = ()  # a page of them, if asked for
    last_seq: int = 0  # of the last update on that page

    @property
    def ended(self) -> bool:
        return self.state in TERMINAL and not self.held_for

    @property
    def has_more_updates(self) -> bool:
        return len(self.updates) == PAGE


class TaskFilter(Struct, frozen=True, kw_only=True):
    """What `get_tasks` selects by. For a label, `...` is any, and None is none."""

    ref: str | EllipsisType | None
    topic: str | EllipsisType | None
    states: Collection[str]
    source: str | None
    batch: int | None = None  # its number


class TaskResults(Store):
    """Read-only queries behind `wait`, `updates` and `get_tasks`."""

    async def progress(self, key: str, *, updates_after: int | None = None) -> Progress:
        """With `updates_after`, also a page of the updates after that seq, from one snapshot."""

        async def read(tx: Transaction) -> Progress:
            rows = await tx.fetch(TaskRow, "task_by_key", key=key)
            if not rows:
                return Progress()
            [task] = rows
            status = read_task_state(task.memory).current
            page = []
            if updates_after is not None:
                page = await tx.fetch(
                    UpdateRow, "updates_after", task=task.number, after=updates_after, limit=PAGE
                )
            problem = task.error if task.gone_at is None else _GONE
            return Progress(
                exists=True,
                state=status.state if status else State.UNKNOWN,
                status_seq=status.seq if status else 0,
                held_for=max(0.0, (task.held_until or 0) - self._clock.now()),
                problem=None if status and status.state in TERMINAL else problem,
                pruned=task.pruned_at is not None,
                has_open_runs=bool(await tx.values("an_open_run", task=task.number)),
                updates=await _read_updates(tx, task, page),
                last_seq=page[-1].seq if page else 0,
            )

        return await self._db.read(read)

    async def position(self, key: str, update_id: str) -> int | None:
        """The seq of one of a task's updates. None if the task has no such update."""
        found = await self._db.values("update_position", key=key, id=update_id)
        return next(iter(found), None)

    async def sources_with(self, task_id: str, sources: Iterable[str]) -> list[str]:
        """Those of `sources` that have a task with this id."""
        keys = [task_key(source, task_id) for source in sources]
        return sorted(await self._db.values("sources_of_keys", keys=keys))

    async def number(self, key: str) -> int | None:
        """A task's place in the order of `matching`."""
        rows = await self._db.fetch(TaskRow, "task_by_key", key=key)
        return rows[0].number if rows else None

    async def matching(self, wanted: TaskFilter, *, after: int, limit: int) -> list[int]:
        """The numbers of the next tasks that pass the filter, oldest first or by batch."""
        ref, topic = wanted.ref, wanted.topic
        by = "ref" if isinstance(ref, str) else "topic" if isinstance(topic, str) else "state"
        return await self._db.values(
            f"tasks_with_{by}" if wanted.batch is None else "tasks_with_batch",
            batch=wanted.batch,
            any_ref=int(ref is ...),
            ref=None if ref is ... else ref,
            any_topic=int(topic is ...),
            topic=None if topic is ... else topic,
            states=list(wanted.states),
            source=wanted.source,
            after=after,
            limit=limit,
        )


async def _read_updates(tx: Transaction, task: TaskRow, rows: list[UpdateRow]) -> list[Update]:
    payloads = PayloadReader(tx, task.number)
    return [
        to_update(
            await payloads.event(row.seq, row.payload),
            source=task.source,
            id=row.id,
            stale=bool(row.stale),
            ambiguous=bool(row.ambiguous),
        )
        for row in rows
    ]
