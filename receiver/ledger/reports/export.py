"""The ledger's updates as recordings that `replay` reads.

Bodies are not stored as they came, since snapshots repeat. So each update becomes one event,
keyed by its id, and a closing snapshot carries what events cannot say.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from msgspec import Struct

from receiver.db.database import Database, Transaction
from receiver.dedupe.keys import ExportKey
from receiver.errors import LedgerDamaged
from receiver.ledger.tasks.loading import Tasks
from receiver.ledger.tasks.stored import PayloadReader
from receiver.protocol.events import ArtifactEvent, Single, StatusEvent, to_wire
from receiver.protocol.model import Json, present

_TASKS, _UPDATES = 200, 32  # read at once


class _TaskRow(Struct):
    number: int
    key: str
    source: str
    ref: str | None
    topic: str | None


class _UpdateRow(Struct):
    seq: int
    id: str
    replaces: int
    stale: int
    ambiguous: int
    payload: str


class Export:
    """Reads the stored updates back as recordings."""

    def __init__(self, db: Database, tasks: Tasks) -> None:
        self._db = db
        self._tasks = tasks

    async def recordings(self, source: str | None = None) -> AsyncIterator[Json]:
        """No read stays open between two of them, however long the consumer takes.

        A damaged task is cut short, and raises `LedgerDamaged` once all the others are done.
        """
        after, damage = 0, None
        while tasks := await self._db.fetch(
            _TaskRow, "export_tasks", after=after, source=source, limit=_TASKS
        ):
            after = tasks[-1].number
            for task in tasks:
                ref, topic = task.ref, task.topic
                origin = present(source=task.source, ref=ref, topic=topic)
                try:
                    async for recording in self._task_recordings(task):
                        yield recording | origin
                except LedgerDamaged as error:
                    damage = damage or error
        if damage:
            raise damage

    async def _task_recordings(self, row: _TaskRow) -> AsyncIterator[Json]:
        seq, has_status, has_stale = 0, False, False
        superseded: set[str] = set()  # artifacts with a chunk that is no part of their content
        while page := await self._db.read(partial(_read_page, task_number=row.number, after=seq)):
            for update, event in page:
                seq = update.seq
                has_status = has_status or isinstance(event, StatusEvent)
                has_stale = has_stale or bool(update.stale)
                if isinstance(event, ArtifactEvent) and update.stale:
                    superseded.add(event.artifact.id)
                key = ExportKey(
                    update=update.id,
                    replaces=bool(update.replaces),
                    ambiguous=bool(update.ambiguous),
                )
                yield {"headers": {"idempotency-key": str(key)}, "body": to_wire(event)}

        task = await self._tasks.load_by_key(row.key) if has_status else None
        if task and (task.history or task.metadata or has_stale):
            artifacts = [artifact for artifact in task.artifacts if artifact.id in superseded]
            yield {"headers": {}, "body": {"task": replace(task, artifacts=artifacts).to_dict()}}


async def _read_page(
    tx: Transaction, task_number: int, after: int
) -> list[tuple[_UpdateRow, Single]]:
    payloads = PayloadReader(tx, task_number)
    rows = await tx.fetch(
        _UpdateRow, "export_updates", task=task_number, after=after, limit=_UPDATES
    )
    return [(row, await payloads.event(row.seq, row.payload)) for row in rows]
