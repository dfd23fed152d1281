"""Reading one task's updates and notices, with their runs and failed attempts."""

from collections import defaultdict

from msgspec.structs import asdict

from receiver.db.database import Transaction
from receiver.errors import InvalidPayload, LedgerDamaged
from receiver.ledger.reports.rows import Failure, RunRow, TaskRow, TimelineRun, TimelineUpdate
from receiver.ledger.runs.model import RunId
from receiver.ledger.tasks.notice import NOTICES
from receiver.ledger.tasks.stored import PayloadReader
from receiver.protocol.events import to_update, to_wire
from receiver.protocol.jsontext import parse

UNREADABLE = "(the stored payload cannot be read; see `receiver check`)"


async def read_updates(
    tx: Transaction, task: TaskRow, after: int, limit: int
) -> list[TimelineUpdate]:
    rows = await tx.run("report_updates", task=task.number, after=after, limit=limit)
    runs = await _read_runs(tx, task.number, after, last=rows[-1][0]) if rows else {}
    reader, updates = PayloadReader(tx, task.number), []
    for seq, id, kind, state, stale, ambiguous, duplicates, received_at, stored in rows:
        update = TimelineUpdate(
            seq, id, kind, state, bool(stale), bool(ambiguous), duplicates, received_at
        )
        update.runs = runs.get(seq, [])
        try:
            if kind in NOTICES:
                update.payload = parse(stored)
            else:
                event = await reader.event(seq, stored)
                update.text = to_update(
                    event, source=task.source, id=id, stale=update.stale, ambiguous=update.ambiguous
                ).text
                update.payload = to_wire(event)
        except (LedgerDamaged, InvalidPayload, ValueError):
            update.text = UNREADABLE
        updates.append(update)
    return updates


async def _read_runs(
    tx: Transaction, number: int, after: int, last: int
) -> dict[int, list[TimelineRun]]:
    """The runs of a range of updates, by the update's seq."""
    span = {"task": number, "after": after, "last": last}
    failures = defaultdict(list)
    for seq, handler, *failure in await tx.run("report_update_failures", **span):
        failures[seq, handler].append(Failure(*failure))
    ids = [RunId(*row) for row in await tx.run("report_update_runs", **span)]
    runs = defaultdict(list)
    for run in sorted(await tx.fetch(RunRow, "report_runs", ids=ids), key=lambda run: run.handler):
        seq = RunId.parse(run.id).seq
        runs[seq].append(TimelineRun(**asdict(run), failures=failures[seq, run.handler]))
    return runs
