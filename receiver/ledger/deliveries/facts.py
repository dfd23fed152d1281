"""Loading what the duplicate rules need to know of a task."""

from collections.abc import Iterable

import msgspec

from receiver.db.database import Transaction
from receiver.dedupe import Changes, Delivery, NeedsMore, decide
from receiver.dedupe.state import DedupeRecord, Seen
from receiver.ledger.deliveries.rows import FactRow
from receiver.ledger.deliveries.task_draft import TaskDraft
from receiver.ledger.tasks.stored import PayloadReader, damaged

_ROUNDS = 6  # of loading what `decide` asks for, before all of a task's facts are loaded
_decode_record = msgspec.json.Decoder(DedupeRecord).decode


async def load_facts(tx: Transaction, wanted: Iterable[tuple[TaskDraft, Iterable[str]]]) -> None:
    """Look these keys up, in one query for all the tasks."""
    drafts: dict[int, TaskDraft] = {}
    keys: list[tuple[int, str]] = []
    for draft, its_keys in wanted:
        drafts[draft.number], facts = draft, draft.known.facts
        for key in its_keys:
            if key not in facts:
                facts[key] = None
                keys.append((draft.number, key))
    if keys:
        for row in await tx.fetch(FactRow, "some_facts", keys=keys):
            drafts[row.task].known.facts[row.key] = _read_record(row)


async def load_and_decide(
    tx: Transaction, draft: TaskDraft, delivery: Delivery, same_key: Seen | None
) -> Changes:
    known, rounds = draft.known, 0
    while True:
        rounds += 1
        try:
            return decide(known, delivery, same_key)
        except NeedsMore as need:
            keys, seq = need.keys, need.seq
        if seq is not None:
            known.events[seq] = await PayloadReader(tx, draft.number).load(seq)
        elif rounds <= _ROUNDS:
            await load_facts(tx, [(draft, keys)])
        else:
            for row in await tx.fetch(FactRow, "all_facts", task=draft.number):
                if row.key not in known.facts:
                    known.facts[row.key] = _read_record(row)
            known.complete = True


def _read_record(row: FactRow) -> DedupeRecord:
    try:
        record: DedupeRecord = _decode_record(row.value)
    except ValueError:
        raise damaged(row.task, "a record of the duplicates") from None
    return record
