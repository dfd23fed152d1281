"""Loading assembled tasks. A task that was loaded before costs only what has come since."""

import asyncio
from weakref import WeakValueDictionary

from receiver.db.database import Database, Transaction
from receiver.dedupe.state import TaskState
from receiver.ledger.tasks.assembled import AssembledTask, TaskRow
from receiver.ledger.tasks.cache import TaskCache
from receiver.ledger.tasks.stored import (
    StoredUpdate,
    is_difference,
    read_task_state,
    read_updates,
    read_whole_event,
)
from receiver.protocol.digest import task_key
from receiver.protocol.model import Task, Update


class Tasks:
    """Reads tasks and updates. Each result is new, so no handler sees another's changes to it.

    A stored value that cannot be read raises `LedgerDamaged`, for its own task alone.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._cache: TaskCache[AssembledTask] = TaskCache()
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def load(self, source: str, task_id: str) -> Task | None:
        return await self.load_by_key(task_key(source, task_id))

    async def load_by_key(self, key: str) -> Task | None:
        # Loads of one task take turns, so that the second extends what the first has assembled.
        async with self._loading.setdefault(key, asyncio.Lock()):
            cached = self._cache.take(key)
            assembled = await self._db.read(lambda tx: _read(tx, key, cached))
            if assembled is None:
                return None
            task = assembled.task()  # here, since the database's thread holds on to its results
            self._cache.put(key, assembled, size=assembled.size, ended=assembled.state.ended)
            return task

    async def update_count(self, source: str, task_id: str) -> int:
        return (await self._state(source, task_id)).seq

    async def current_status_seq(self, source: str, task_id: str) -> int | None:
        current = (await self._state(source, task_id)).current
        return current.seq if current else None

    async def read_update(self, stored: StoredUpdate) -> Update:
        if not is_difference(stored.payload):
            return stored.to_update(
                read_whole_event(stored.task_number, stored.seq, stored.payload)
            )
        [update] = await self._db.read(lambda tx: read_updates(tx, [stored]))
        return update

    async def _state(self, source: str, task_id: str) -> TaskState:
        rows = await self._db.fetch(TaskRow, "task_by_key", key=task_key(source, task_id))
        return read_task_state(rows[0].memory) if rows else TaskState()


async def _read(tx: Transaction, key: str, cached: AssembledTask | None) -> AssembledTask | None:
    for row in await tx.fetch(TaskRow, "task_by_key", key=key):
        if row.task_id is not None:
            assembled = cached if cached and cached.is_of(row) else AssembledTask(row)
            await assembled.extend(tx, row)
            return assembled
    return None
