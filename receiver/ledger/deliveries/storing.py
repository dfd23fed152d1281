"""Writing the tasks that a batch has changed, with one statement for each table."""

from typing import Any

from receiver.db.database import Transaction
from receiver.dedupe.state import LastText
from receiver.ledger.deliveries.facts import load_facts
from receiver.ledger.deliveries.growing_text import long_text, shorten
from receiver.ledger.deliveries.rows import FactRow, TaskNumberRow, UpdateValues
from receiver.ledger.deliveries.task_draft import TaskDraft
from receiver.ledger.runs.transitions import Transitions, UpdateRow
from receiver.protocol.events import to_wire
from receiver.protocol.jsontext import dumps


async def store_tasks(tx: Transaction, drafts: list[TaskDraft], now: float) -> None:
    """Write the tasks' own rows, which gives each new task its number."""
    new = {draft.key: draft for draft in drafts if not draft.number}
    changed = [draft.values() for draft in drafts if draft.number and draft.is_changed]
    touched = [draft.number for draft in drafts if draft.number and not draft.is_changed]
    if new:
        await tx.run("add_tasks", tasks=[draft.new_values() for draft in new.values()], now=now)
        for row in await tx.fetch(TaskNumberRow, "task_numbers", keys=list(new)):
            new[row.key].number = row.number
    if changed:
        await tx.run("change_tasks", tasks=changed, now=now)
    if touched:
        await tx.run("touch_tasks", tasks=touched, now=now)
    if labelled := [draft for draft in drafts if draft.has_new_labels]:
        await tx.run("label_tasks", tasks=[draft.label_values() for draft in labelled])
    if any(draft.has_new_deadline for draft in labelled):
        tx.announce("deadlines")
    if any(draft.is_to_be_fetched(now) for draft in drafts):
        tx.announce("follow")
    tx.announce(*{f"settled-{draft.source}" for draft in drafts if draft.has_settled})


async def store_contents(tx: Transaction, drafts: list[TaskDraft], now: float) -> None:
    """Write the tasks' updates, facts, details, sender keys and tokens."""
    updates = await _update_rows(tx, drafts)
    facts, details, sender_keys, tokens = [], [], [], []
    for draft in drafts:
        number = draft.number
        facts += [FactRow(task=number, key=k, value=dumps(v)) for k, v in draft.facts.items()]
        details += [(number, position, payload) for position, payload in draft.details.items()]
        tokens += [(number, token) for token in draft.tokens]
        for sender_key in draft.sender_keys:
            sender_key.task = number
            sender_keys.append(sender_key)
    tables: dict[str, list[Any]] = {
        "put_facts": facts,
        "add_updates": updates,
        "put_details": details,
        "add_sender_keys": sender_keys,
        "bind_tokens": tokens,
    }
    for statement, rows in tables.items():
        if rows:
            await tx.run(statement, new=rows, now=now)


async def _update_rows(tx: Transaction, drafts: list[TaskDraft]) -> list[UpdateValues]:
    """The rows of the new updates. The drafts get the facts that growing texts need."""
    updates = [
        # A pruned task's last text is gone, so nothing can refer to it.
        (draft, update, None if draft.is_pruned else long_text(update.new.event))
        for draft in drafts
        for update in draft.updates
    ]
    await load_facts(tx, [(draft, [long[0]]) for draft, _, long in updates if long])
    rows = []
    for draft, update, long in updates:
        new = update.new
        body, base_seq = to_wire(new.event), None
        if long:
            key, text = long
            last = draft.facts.get(key) or draft.known.facts[key]
            assert last is None or isinstance(last, LastText)
            body, base_seq, last = shorten(body, new.seq, text, last)
            if last:
                draft.facts[key] = last
        update.payload = dumps(body)
        rows.append(
            UpdateValues(
                task=draft.number,
                seq=new.seq,
                id=new.id,
                kind=update.kind,
                state=update.state,
                stale=int(new.stale),
                ambiguous=int(new.ambiguous),
                replaces=int(new.replaces),
                base_seq=base_seq,
                payload=update.payload,
            )
        )
    return rows


async def add_runs_for_late_topic(runs: Transitions, draft: TaskDraft) -> None:
    assert draft.source
    state = draft.known.state
    is_held = state.ended and state.current and draft.held_until
    held = {state.current.seq: draft.held_until or 0} if is_held and state.current else {}
    await runs.add_for_topic(draft.number, draft.source, draft.labels.topic, held)


def add_runs(runs: Transitions, draft: TaskDraft) -> None:
    assert draft.source
    for update in draft.updates:
        row = UpdateRow(
            task_number=draft.number,
            seq=update.new.seq,
            task_key=draft.key,
            source=draft.source,
            topic=draft.labels.topic,
            kind=update.kind,
            state=update.state,
            stale=update.new.stale,
            task_id=draft.task_id,
            traceparent=draft.labels.traceparent,
            id=update.new.id,
            ambiguous=update.new.ambiguous,
            payload=update.payload,
        )
        runs.add(row, draft.held_until if update.is_held else None)
