"""Loading assembled tasks. A task that was loaded before costs only what has come since."""

import asyncio
from collections.abc import Sequence
from weakref import WeakValueDictionary

from receiver.db.database import Database, Transaction
from receiver.ledger.tasks.assembled import AssembledTask
from receiver.ledger.tasks.cache import TaskCache
from receiver.ledger.tasks.stored import (
    PayloadReader,
    StoredUpdate,
    TaskRow,
    is_difference,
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
            task = assembled.task()
            self._cache.put(key, assembled, size=assembled.size, ended=assembled.state.ended)
            return task

    async def load_many(self, numbers: Sequence[int]) -> list[tuple[TaskRow, Task]]:
        """In the order given, from one snapshot. They leave the cache to the handlers."""

        async def read(tx: Transaction) -> list[AssembledTask]:
            rows = await tx.fetch(TaskRow, "tasks_by_number", numbers=numbers)
            await AssembledTask.extend(tx, tasks := [AssembledTask(row) for row in rows])
            return tasks

        found = {each.row.number: each for each in await self._db.read(read)}
        return [(found[n].row, found[n].task()) for n in numbers if n in found]

    async def read_update(self, stored: StoredUpdate) -> Update:
        number, seq, payload = stored.task_number, stored.seq, stored.payload
        if is_difference(payload):
            event = await self._db.read(lambda tx: PayloadReader(tx, number).event(seq, payload))
        else:
            event = read_whole_event(number, seq, payload)
        return stored.to_update(event)


async def _read(tx: Transaction, key: str, cached: AssembledTask | None) -> AssembledTask | None:
    for row in await tx.fetch(TaskRow, "task_by_key", key=key):
        if row.task_id is not None:
            assembled = cached if cached and cached.is_of(row) else AssembledTask(row)
            assembled.row = row
            await AssembledTask.extend(tx, [assembled])
            return assembled
    return None
