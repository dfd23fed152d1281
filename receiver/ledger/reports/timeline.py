"""Reading one task's updates and notices, with their runs and failed attempts."""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.database import Transaction
from receiver.errors import InvalidPayload, LedgerDamaged
from receiver.ledger.reports.rows import Failure, TaskRow, Timeline, TimelineRun, TimelineUpdate
from receiver.ledger.runs.model import NOTICE_KINDS, RunId
from receiver.ledger.tasks.stored import PayloadReader
from receiver.protocol.events import to_update, to_wire
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Json

UNREADABLE = "(the stored payload cannot be read; see `receiver check`)"


class _UpdateRow(Struct):
    seq: int
    id: str
    kind: str
    state: str | None
    stale: int
    ambiguous: int
    duplicates: int
    received_at: float
    payload: str


class _RunRow(Struct):
    seq: int
    handler: str
    state: str
    attempt: int
    due_at: float
    changed_at: float


class _FailureRow(Struct):
    seq: int
    handler: str
    attempt: int
    failed_at: float
    error: str
    traceback: str


def readable_task(row: TaskRow) -> TaskRow:
    """The row with SQLite's 0 or 1 as a bool."""
    return replace(row, pruned=bool(row.pruned))


async def read_timeline(tx: Transaction, number: int, after: int, limit: int) -> Timeline | None:
    found = await tx.fetch(TaskRow, "report_task", task=number)
    if not found:
        return None
    task = readable_task(found[0])
    rows = await tx.fetch(_UpdateRow, "report_updates", task=number, after=after, limit=limit)
    last = rows[-1].seq if rows else after
    runs = await _read_runs(tx, number, after, last)
    reader, updates = PayloadReader(tx, number), []
    for row in rows:
        text, payload = await _read_content(reader, task.source, row)
        update = TimelineUpdate(
            seq=row.seq,
            id=row.id,
            kind=row.kind,
            state=row.state,
            stale=bool(row.stale),
            ambiguous=bool(row.ambiguous),
            duplicates=row.duplicates,
            received_at=row.received_at,
            text=text,
            payload=payload,
            runs=runs[row.seq],
        )
        updates.append(update)
    return Timeline(task=task, updates=updates, next=last if rows and last < task.updates else None)


async def _read_content(reader: PayloadReader, source: str, row: _UpdateRow) -> tuple[str, Json]:
    try:
        if row.kind in NOTICE_KINDS:
            return "", parse(row.payload)
        event = await reader.event(row.seq, row.payload)
    except (LedgerDamaged, InvalidPayload, ValueError):
        return UNREADABLE, {}
    update = to_update(
        event, source=source, id=row.id, stale=bool(row.stale), ambiguous=bool(row.ambiguous)
    )
    return update.text, to_wire(event)


async def _read_runs(
    tx: Transaction, number: int, after: int, last: int
) -> defaultdict[int, list[TimelineRun]]:
    """The runs of a range of updates, by the update's seq."""
    span = {"task": number, "after": after, "last": last}
    failures = defaultdict(list)
    for row in await tx.fetch(_FailureRow, "report_update_failures", **span):
        failures[row.seq, row.handler].append(
            Failure(
                attempt=row.attempt,
                failed_at=row.failed_at,
                error=row.error,
                traceback=row.traceback,
            )
        )
    runs = defaultdict(list)
    for run in await tx.fetch(_RunRow, "report_update_runs", **span):
        runs[run.seq].append(
            TimelineRun(
                id=str(RunId(task=number, seq=run.seq, handler=run.handler)),
                handler=run.handler,
                state=run.state,
                attempt=run.attempt,
                due_at=run.due_at,
                changed_at=run.changed_at,
                failures=failures[run.seq, run.handler],
            )
        )
    return runs
