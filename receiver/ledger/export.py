"""The ledger's updates as recordings that `replay` reads.

Bodies are not stored as they came, since snapshots repeat. So each update becomes one event,
keyed by its id, and a closing snapshot carries what events cannot say.
"""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from receiver.db.database import Database
from receiver.db.text import unescape
from receiver.dedupe.keys import export_key
from receiver.ledger.tasks import Tasks
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Json, present

_TASKS, _UPDATES = 200, 32


class Export:
    """Reads the stored updates back as recordings."""

    def __init__(self, db: Database, tasks: Tasks) -> None:
        self._db = db
        self._tasks = tasks

    async def recordings(self, source: str | None = None) -> AsyncIterator[Json]:
        """No read stays open between two of them, however long the consumer takes."""
        after = 0
        while tasks := await self._db.query(
            "export_tasks", after=after, source=source, limit=_TASKS
        ):
            after = tasks[-1][0]
            for number, key, task_source, ref in tasks:
                origin = present(source=task_source, ref=unescape(ref))
                async for recording in self._task_recordings(number, key):
                    yield recording | origin

    async def _task_recordings(self, number: int, key: str) -> AsyncIterator[Json]:
        seq, has_status, has_stale = 0, False, False
        overruled: set[str] = set()  # artifacts with a chunk that is no part of their content
        while rows := await self._db.query(
            "export_updates", task=number, after=seq, limit=_UPDATES
        ):
            seq = rows[-1][0]
            for _, update_id, replaces, stale, payload in rows:
                body = parse(payload)
                has_status = has_status or "statusUpdate" in body
                has_stale = has_stale or bool(stale)
                if "artifactUpdate" in body and stale:
                    overruled.add(body["artifactUpdate"]["artifact"]["artifactId"])
                yield {
                    "headers": {"idempotency-key": export_key(update_id, bool(replaces))},
                    "body": body,
                }

        task = await self._tasks.load_by_key(key) if has_status else None
        if task and (task.history or task.metadata or overruled or has_stale):
            artifacts = [artifact for artifact in task.artifacts if artifact.id in overruled]
            yield {"headers": {}, "body": {"task": replace(task, artifacts=artifacts).to_dict()}}
