"""Loading assembled tasks. A task that was loaded before costs only what has come since."""

from collections import OrderedDict

from msgspec import Struct

from receiver.db.database import Database, Row, Transaction
from receiver.db.text import unescape
from receiver.dedupe.state import TaskState
from receiver.ledger.deliveries.task_draft import read_task_state
from receiver.ledger.stored import StoredUpdate, read_event, read_history, read_update
from receiver.protocol.assembly import Assembly
from receiver.protocol.digest import task_key
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Json, Message, State, Status, Task, Update

_MAX_TASKS = 512
_MAX_BYTES = 32 * 2**20  # of payloads
_ALWAYS_KEPT = 4


class _Loaded(Struct):
    life: tuple[int, float | None]  # the task's number, and when it was last pruned
    assembly: Assembly
    memory: TaskState
    history: tuple[Message, ...] = ()
    metadata: Json = {}
    size: int = 0


class Tasks:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._size = 0

    async def load(self, source: str, task_id: str) -> Task | None:
        return await self.load_by_key(task_key(source, task_id))

    async def update_count(self, source: str, task_id: str) -> int:
        return (await self._state(source, task_id)).seq

    async def current_status_seq(self, source: str, task_id: str) -> int | None:
        current = (await self._state(source, task_id)).current
        return current.seq if current else None

    async def read_update(self, stored: StoredUpdate) -> Update:
        """A new object on each call, so that no handler sees another's changes to it."""
        return read_update(stored.source, stored.id, stored.stale, stored.ambiguous, stored.payload)

    async def _state(self, source: str, task_id: str) -> TaskState:
        rows = await self._db.query("task_by_key", key=task_key(source, task_id))
        return read_task_state(rows[0][5]) if rows else TaskState()

    async def load_by_key(self, key: str) -> Task | None:
        # Taken out while it is extended, so that two loads of one task never share it.
        earlier = self._forget(key)
        result = await self._db.read(lambda tx: _read(tx, key, earlier))
        if result is None:
            return None
        task, loaded = result
        self._forget(key)
        self._loaded[key] = loaded
        self._size += loaded.size
        while len(self._loaded) > (_ALWAYS_KEPT if self._size > _MAX_BYTES else _MAX_TASKS):
            self._forget(next(iter(self._loaded)))
        return task

    def _forget(self, key: str) -> _Loaded | None:
        loaded = self._loaded.pop(key, None)
        self._size -= loaded.size if loaded else 0
        return loaded


async def _read(tx: Transaction, key: str, loaded: _Loaded | None) -> tuple[Task, _Loaded] | None:
    rows = await tx.run("task_by_key", key=key)
    if not rows or rows[0][2] is None:
        return None
    number, source, task_id, context_id, ref, memory_text, pruned_at, topic, overdue_at = rows[0]
    memory = read_task_state(memory_text)
    if loaded is None or loaded.life != (number, pruned_at):
        loaded = _Loaded((number, pruned_at), Assembly(), TaskState())
    before, current = loaded.memory, memory.current

    content: list[Row] = []
    if memory.seq > before.seq:
        seq = current.seq if current else 0
        content += await tx.run("task_content", task=number, after=before.seq, current=seq)
    for replaces, payload in content:
        loaded.assembly.add(read_event(payload), bool(replaces))
        loaded.size += len(payload)
    if memory.metadata != before.metadata:
        for (payload,) in await tx.run("task_details", task=number, first=0, last=0):
            loaded.metadata = parse(payload)
            loaded.size += len(payload)
    if memory.history > before.history:
        rows = await tx.run(
            "task_details", task=number, first=before.history + 1, last=memory.history
        )
        loaded.history += tuple(read_history(row[0]) for row in rows)
        loaded.size += sum(len(row[0]) for row in rows)
    loaded.memory = memory

    status = loaded.assembly.status
    if status is None:  # none has arrived, or its payload is pruned
        status = Status(state=State.UNKNOWN)
        if current:
            status = Status(state=current.state, timestamp=current.timestamp)
    task = Task(
        id=unescape(task_id),
        source=source,
        context_id=unescape(context_id),
        status=status,
        artifacts=loaded.assembly.artifacts(),
        history=loaded.history,
        metadata=loaded.metadata,
        ref=unescape(ref),
        topic=unescape(topic),
        pruned=pruned_at is not None,
        overdue=overdue_at is not None,
    )
    return task, loaded
