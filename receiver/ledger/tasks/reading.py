"""What waiters read: how far a task has come, its updates, and the tasks with a label."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.store import Store
from receiver.ledger.tasks.stored import StoredUpdate, read_task_state, read_updates
from receiver.protocol.digest import task_key
from receiver.protocol.model import QUESTIONS, TERMINAL, State, Update

PAGE = 64  # updates read at once


class Progress(Struct, frozen=True, kw_only=True):
    """How far a task has come, at one moment."""

    exists: bool = False
    state: State = State.UNKNOWN
    status_seq: int = 0
    question_id: str | None = None  # the id of the current status, if that is a question
    held_for: float = 0.0  # seconds for which an ending still waits for its artifacts
    gone: bool = False  # its agent says that it does not know the task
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


class Match(Struct, frozen=True, kw_only=True):
    key: str
    ended: bool  # as in `Progress`


class _ProgressRow(Struct):
    number: int
    source: str
    memory: str
    held_until: float | None
    gone_at: float | None
    pruned_at: float | None
    has_open_runs: int


class _UpdateRow(Struct):
    seq: int
    id: str
    stale: int
    ambiguous: int
    payload: str


class _TaskRow(Struct):
    key: str
    source: str
    ref: str | None
    topic: str | None
    state: str | None
    held_until: float | None


class TaskResults(Store):
    """Read-only queries behind `wait`, `updates` and `get_tasks`."""

    async def progress(self, key: str, *, updates_after: int | None = None) -> Progress:
        """With `updates_after`, also a page of the updates after that seq, from one snapshot."""

        async def read(tx: Transaction) -> Progress:
            rows = await tx.fetch(_ProgressRow, "task_progress", key=key)
            if not rows:
                return Progress()
            [task] = rows
            status = read_task_state(task.memory).current
            question_ids = []
            if status and status.state in QUESTIONS:
                question_ids = await tx.values("update_id_at", task=task.number, seq=status.seq)
            page = [] if updates_after is None else await _page(tx, task, updates_after)
            return Progress(
                exists=True,
                state=status.state if status else State.UNKNOWN,
                status_seq=status.seq if status else 0,
                question_id=next(iter(question_ids), None),
                held_for=max(0.0, (task.held_until or 0) - self._clock.now()),
                gone=task.gone_at is not None,
                pruned=task.pruned_at is not None,
                has_open_runs=bool(task.has_open_runs),
                updates=await read_updates(tx, page),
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

    async def matching(
        self, *, ref: str | None, topic: str | None, states: Collection[str], source: str | None
    ) -> list[Match]:
        """The tasks that pass every filter, oldest first."""
        fetch = self._db.fetch
        if ref is not None:
            rows = await fetch(_TaskRow, "tasks_with_ref", ref=ref)
        elif topic is not None:
            rows = await fetch(_TaskRow, "tasks_with_topic", topic=topic)
        else:
            rows = await fetch(_TaskRow, "tasks_in_states", states=list(states), source=source)
        now = self._clock.now()
        return [
            Match(key=row.key, ended=row.state in TERMINAL and (row.held_until or 0) <= now)
            for row in rows
            if ref in (None, row.ref)
            and topic in (None, row.topic)
            and source in (None, row.source)
            and (row.state or State.UNKNOWN) in states
        ]


async def _page(tx: Transaction, task: _ProgressRow, after: int) -> list[StoredUpdate]:
    rows = await tx.fetch(_UpdateRow, "updates_after", task=task.number, after=after, limit=PAGE)
    return [
        StoredUpdate(
            task_number=task.number,
            seq=row.seq,
            source=task.source,
            id=row.id,
            stale=bool(row.stale),
            ambiguous=bool(row.ambiguous),
            payload=row.payload,
        )
        for row in rows
    ]
