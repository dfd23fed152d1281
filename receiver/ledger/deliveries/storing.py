"""Writing the tasks that a batch has changed, with one statement for each table."""

from typing import Any

from receiver.db.database import Transaction
from receiver.dedupe.state import LastText
from receiver.ledger.deliveries.facts import load_facts
from receiver.ledger.deliveries.growing_text import long_text, shorten
from receiver.ledger.deliveries.rows import FactRow, RouteRow, TaskNumberRow, UpdateValues
from receiver.ledger.deliveries.task_draft import TaskDraft
from receiver.ledger.runs.model import Route
from receiver.ledger.runs.queues import NewRun, Queue
from receiver.ledger.runs.rows import AttemptRow
from receiver.ledger.runs.subscribers import Subscribers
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


async def runs_for_late_topic(
    tx: Transaction, draft: TaskDraft, subscribers: Subscribers, now: float
) -> list[NewRun]:
    """The runs that a task's stored updates lack because they arrived before its topic did."""
    assert draft.source
    runs = []
    for row in await tx.fetch(RouteRow, "routes_of_task", task=draft.number):
        without, with_topic = (
            subscribers.handlers_for(
                Route(
                    source=draft.source,
                    topic=topic,
                    kind=row.kind,
                    state=row.state,
                    stale=bool(row.stale),
                )
            )
            for topic in (None, draft.labels.topic)
        )
        is_held = (
            row.state is not None and draft.known.state.ended and row.seq == _status_seq(draft)
        )
        runs += [
            _new_run(draft, row.seq, handler, is_held, now)
            for handler in with_topic
            if handler not in without
        ]
    return runs


def runs_for_new_updates(draft: TaskDraft, subscribers: Subscribers, now: float) -> list[NewRun]:
    assert draft.source
    runs = []
    for update in draft.updates:
        row = AttemptRow(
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
            last_seq=draft.known.state.seq,
        )
        for handler in subscribers.handlers_for(row.route):
            runs.append(run := _new_run(draft, row.seq, handler, update.is_held, now))
            run.update = row
    return runs


async def end_waiting(tx: Transaction, draft: TaskDraft, now: float) -> list[Queue]:
    """Let the stored runs that wait for a task's result start now, or sooner than they would."""
    if draft.is_released:
        handlers = await tx.values("release_runs", task=draft.number, now=now)
    else:
        handlers = await tx.values("hasten_runs", task=draft.number, due_at=draft.held_until)
    return [(draft.number, handler) for handler in handlers]


def _status_seq(draft: TaskDraft) -> int | None:
    current = draft.known.state.current
    return current.seq if current else None


def _new_run(draft: TaskDraft, seq: int, handler: str, is_held: bool, now: float) -> NewRun:
    due_at = max(now, draft.held_until or now) if is_held else now
    return NewRun(
        task_number=draft.number,
        seq=seq,
        handler=handler,
        due_at=due_at,
        deferred=int(due_at > now),
    )
