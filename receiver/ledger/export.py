"""The ledger's updates as recordings that `replay` reads.

Bodies are not stored as they came, since snapshots repeat. So each update becomes one event,
keyed by its id, and a closing snapshot carries what events cannot say.
"""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from receiver.ledger.ledger import Ledger
from receiver.ledger.text import unescape
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Json, present
from receiver.protocol.versions import export_key

_TASKS, _UPDATES = 200, 32


async def recordings(ledger: Ledger, source: str | None = None) -> AsyncIterator[Json]:
    """No read stays open between two of them, however long the consumer takes."""
    after = 0
    while tasks := await ledger.db.query("export_tasks", after=after, source=source, limit=_TASKS):
        after = tasks[-1][0]
        for number, key, task_source, ref in tasks:
            origin = present(source=task_source, ref=unescape(ref))
            async for recording in _task_recordings(ledger, number, key):
                yield recording | origin


async def _task_recordings(ledger: Ledger, number: int, key: str) -> AsyncIterator[Json]:
    seq, has_status, has_stale = 0, False, False
    overruled: set[str] = set()  # artifacts with a chunk that is no part of their content
    while rows := await ledger.db.query("export_updates", task=number, after=seq, limit=_UPDATES):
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

    task = await ledger.tasks.load(key) if has_status else None
    if task and (task.history or task.metadata or overruled or has_stale):
        artifacts = [artifact for artifact in task.artifacts if artifact.id in overruled]
        yield {"headers": {}, "body": {"task": replace(task, artifacts=artifacts).to_dict()}}
