"""Recording a batch of deliveries: read what is known, decide each in order, write once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from receiver.db.database import Transaction
from receiver.dedupe import Changes, NeedsMore, decide, format1, wanted_facts
from receiver.dedupe.state import DedupeRecord, Seen
from receiver.ledger.deliveries.entries import Entry, Receipt
from receiver.ledger.deliveries.task_draft import TaskDraft, TaskRow
from receiver.ledger.runs.model import UpdateRow
from receiver.ledger.runs.transitions import Transitions
from receiver.ledger.sends.outbox import tasks_arrived
from receiver.ledger.tasks.following import DEADLINES_TOPIC, follow_topic, settled_topic
from receiver.ledger.tasks.labels import TaskLabels
from receiver.ledger.tasks.stored import PayloadReader, damaged
from receiver.protocol.jsontext import dumps

_WRONG_TASK = "this one-task token belongs to another task"
_REUSED_KEY = "the sender key was used before, for a different content"
_TOO_LARGE = (
    "the task is too large: its updates exceed the limit of {:,} bytes for one task, so only its "
    "ending is still recorded. A larger max_body_bytes raises that limit"
)
_ROUNDS = 6  # of loading what `decide` asks for, before all of a task's facts are loaded
_TASK_COLUMNS = len(TaskRow.__struct_fields__)
_decode_record = msgspec.json.Decoder(DedupeRecord).decode


class _SenderKeyRow(Struct):
    key: str
    content: str
    update_id: str
    seq: int


class _Token(Struct):
    source: str
    send: str | None
    is_bound: bool
    task_key: str | None  # None too once its task is deleted
    labels: TaskLabels

    def admits(self, entry: Entry) -> bool:
        is_for_task = self.task_key == entry.versions.task or entry.event.task_id is None
        return self.source == entry.source and (is_for_task or not self.is_bound)


class Recording:
    """One transaction's deliveries. After `record`, its attributes say what they changed."""

    def __init__(self, items: Sequence[Entry], now: float) -> None:
        self._items = items
        self._entries = [item for item in items if not item.invalid]
        self._now = now
        self._drafts: dict[str, TaskDraft] = {}
        self._sender_keys: dict[str, _SenderKeyRow] = {}
        self._tokens: dict[str, _Token] = {}
        # These hold rows of tasks, since a new task gets its number only when it is stored.
        self._new_sender_keys: list[tuple[TaskRow, _SenderKeyRow]] = []
        self._bound_tokens: list[tuple[TaskRow, str]] = []
        self._duplicates: list[tuple[TaskRow, int, int]] = []  # with seq and receipt's index
        self._too_large: set[str] = set()  # the keys of tasks that had no room for a delivery
        # Tokens that were made for a send and have met its task: the send's key, and the task's
        # key, id and context id.
        self._found_sends: list[tuple[str, str, str, str | None]] = []
        self.receipts: list[Receipt] = []
        self.totals = {"tasks": 0, "updates": 0}
        self.traffic = {"accepted": 0, "duplicate": 0, "refused": 0}

    def locks(self) -> set[str]:
        return {
            key
            for entry in self._entries
            for key in (entry.versions.task, entry.key_digest, entry.token)
            if key
        }

    async def record(self, tx: Transaction, runs: Transitions) -> None:
        await self._load(tx)
        refused = []
        for item in self._items:
            if item.invalid:
                receipt = Receipt("invalid", reason=item.invalid)
            else:
                receipt = await self._take(tx, item)
            if receipt.reason and receipt.result != "forbidden":
                self.traffic["refused"] += 1
                # A replayed body is still in its file.
                if receipt.result != "too_large" and not item.replay:
                    refused.append((item, receipt.reason))
            self.receipts.append(receipt)
        if refused:
            await self._keep_refused(tx, refused)
        if self._entries:
            await self._store(tx, runs)
            await tasks_arrived(tx, self._found_sends, self._now)
        if self._duplicates:
            await self._answer_duplicates(tx, runs)

    # Reading

    async def _load(self, tx: Transaction) -> None:
        entries, drafts = self._entries, self._drafts
        if task_keys := list({entry.versions.task for entry in entries}):
            for found in await tx.run("known_tasks", keys=task_keys):
                row = TaskRow(*found[:_TASK_COLUMNS])
                created_at, pruned_at, *labels = found[_TASK_COLUMNS:]
                is_pruned = pruned_at is not None
                drafts[row.key] = TaskDraft(row, created_at, TaskLabels(*labels), is_pruned)
        wanted = []
        for entry in entries:
            key = entry.versions.task
            if key not in drafts:
                row = TaskRow(key, entry.source, entry.event.task_id)
                drafts[key] = TaskDraft(row, self._now)
            elif drafts[key].row.number:
                wanted.append((drafts[key], wanted_facts(entry)))
        await _load_facts(tx, wanted)
        if keys := [key for e in entries for key in (e.key_digest, e.former_key_digest) if key]:
            for sender_key in await tx.fetch(_SenderKeyRow, "known_sender_keys", keys=keys):
                self._sender_keys[sender_key.key] = sender_key
        if hashes := list({item.token for item in self._items if item.token}):
            for hashed, source, send, task, task_key, *labels in await tx.run(
                "known_tokens", hashes=hashes
            ):
                is_bound = task is not None
                self._tokens[hashed] = _Token(source, send, is_bound, task_key, TaskLabels(*labels))

    # Deciding

    async def _take(self, tx: Transaction, entry: Entry) -> Receipt:
        event, draft = entry.event, self._drafts[entry.versions.task]
        token = self._tokens.get(entry.token) if entry.token else None
        if entry.token and not (token and token.admits(entry)):
            return Receipt("forbidden", event.task_id, reason=_WRONG_TASK)
        earlier = self._sender_keys.get(entry.key_digest) if entry.key_digest else None
        if earlier and not _has_same_content(earlier, entry, draft):
            return Receipt("conflict", event.task_id, reason=_REUSED_KEY)
        same_key = earlier
        if not earlier and entry.former_key_digest:
            former = self._sender_keys.get(entry.former_key_digest)
            same_key = former if former and _has_same_content(former, entry, draft) else None
        seen = Seen(same_key.update_id, same_key.seq) if same_key else None
        changes = await _decide(tx, draft, entry, seen)
        if not draft.has_room_for(entry, changes):
            self._too_large.add(draft.row.key)
            reason = _TOO_LARGE.format(entry.rules.max_task_bytes)
            return Receipt("too_large", event.task_id, reason=reason)

        row, named, labels = draft.row, changes.named, entry.labels
        if entry.token and token and not token.is_bound and event.task_id is not None:
            token.is_bound, token.task_key = True, row.key
            self._bound_tokens.append((row, entry.token))
            labels = token.labels.filled_from(labels)
            if token.send:
                self._found_sends.append((token.send, row.key, event.task_id, event.context_id))
        if entry.key_digest and not earlier:
            key = _SenderKeyRow(entry.key_digest, entry.versions.content, named.update, named.seq)
            self._sender_keys[key.key] = key
            self._new_sender_keys.append((row, key))
        new = draft.apply(entry, changes, labels, self._now)
        if entry.is_pushed:  # an agent's answer is no delivery, and so no redelivery
            self.traffic["accepted" if new else "duplicate"] += 1
            if not new:
                self._duplicates.append((row, named.seq, len(self.receipts)))
        corrections = event.corrections if new or changes.history else None
        return Receipt(
            result="accepted" if new else "duplicate",
            task_id=event.task_id,
            update=named.update,
            new=new,
            unrecognised_parts=corrections.unrecognised_parts if corrections else 0,
        )

    # Writing

    async def _store(self, tx: Transaction, runs: Transitions) -> None:
        """Write what has changed, with one statement for each table."""
        drafts = [draft for draft in self._drafts.values() if draft.is_heard_of]
        texts = [(d, [u.long_text[0]]) for d in drafts for u in d.updates if u.long_text]
        await _load_facts(tx, texts)
        for draft in drafts:
            if draft.is_changed:
                draft.finish()
            if draft.row.number and _affects_stored_runs(draft):
                await _change_stored_runs(runs, draft)
        await self._store_tasks(tx, drafts)

        facts, updates, details = [], [], []
        for draft in drafts:
            row, number = draft.row, draft.row.number
            for key, fact in draft.facts.items():
                facts.append((number, key, dumps(fact)))
            for position, payload in draft.details.items():
                details.append((number, position, payload))
            for each in draft.updates:
                new, kind, state, payload = each.new, each.kind, each.state, each.payload
                flags = int(new.stale), int(new.ambiguous), int(new.replaces)
                updates.append(
                    (number, new.seq, new.id, kind, state, *flags, each.base_seq, payload)
                )
                update = UpdateRow(
                    task_number=number,
                    seq=new.seq,
                    task_key=row.key,
                    source=row.source,
                    topic=draft.labels.topic,
                    kind=kind,
                    state=state,
                    stale=new.stale,
                    task_id=row.task_id,
                    traceparent=draft.labels.traceparent,
                    id=new.id,
                    ambiguous=new.ambiguous,
                    payload=payload,
                )
                runs.add(update, row.held_until if each.is_held else None)
        tables: dict[str, list[Any]] = {
            "put_facts": facts,
            "add_updates": updates,
            "put_details": details,
            "add_sender_keys": [(row.number, *astuple(key)) for row, key in self._new_sender_keys],
            "bind_tokens": [(row.number, token) for row, token in self._bound_tokens],
        }
        for statement, rows in tables.items():
            if rows:
                await tx.run(statement, new=rows, now=self._now)
        self.totals["updates"] = len(updates)

    async def _store_tasks(self, tx: Transaction, drafts: list[TaskDraft]) -> None:
        """Write the tasks' own rows, which gives each new task its number."""
        now, limit = self._now, self._entries[-1].rules.max_task_bytes
        new, changed, touched, labelled, topics = [], [], [], [], list(self._drafts)
        for draft in drafts:
            row = draft.row
            if not row.number:
                new.append(astuple(row) + astuple(draft.labels))
                self.totals["tasks"] += row.task_id is not None
            elif draft.is_changed:
                changed.append(row)
            else:
                touched.append(row.number)
            if draft.labels != draft.stored_labels:
                if row.number:
                    labelled.append((row.number, *astuple(draft.labels)))
                if draft.labels.deadline_at != draft.stored_labels.deadline_at:
                    topics.append(DEADLINES_TOPIC)
            if draft.updates and row.reconcile_at is not None and row.reconcile_at <= now:
                topics.append(follow_topic(row.source))
            if draft.has_settled:
                topics.append(settled_topic(row.source))
            if row.size > limit and not row.stage:
                self._too_large.add(row.key)
        if new:
            for key, number in await tx.run("add_tasks", tasks=new, now=now):
                self._drafts[key].row.number = number
        if changed:
            await tx.run("change_tasks", tasks=changed, now=now)
        if touched:
            await tx.run("touch_tasks", tasks=touched, now=now)
        if labelled:
            await tx.run("label_tasks", tasks=labelled)
        if self._too_large:
            error = _TOO_LARGE.format(limit)
            await tx.run("stop_large_tasks", keys=list(self._too_large), error=error, now=now)
            topics.append(DEADLINES_TOPIC)
        tx.announce(*topics)

    async def _keep_refused(self, tx: Transaction, refused: list[tuple[Entry, str]]) -> None:
        for item, reason in refused:
            token = self._tokens.get(item.token) if item.token else None
            await tx.run(
                "add_refused",
                source=item.source,
                now=self._now,
                reason=reason,
                sender_key=item.sender_key,
                size=len(item.body),
                body=item.body,
                ref=token.labels.ref if token else None,
            )
        rules = item.rules
        await tx.run("trim_refused", max_count=rules.max_refused, max_bytes=rules.max_refused_bytes)

    async def _answer_duplicates(self, tx: Transaction, runs: Transitions) -> None:
        """Count the redeliveries, report how their updates' runs stand, and wake the failed."""
        counted = Counter([(row.number, seq) for row, seq, _ in self._duplicates])
        copies = [(number, seq, count) for (number, seq), count in counted.items()]
        await tx.run("count_duplicates", updates=copies)
        outcomes = await runs.redeliver(counted)
        for row, seq, index in self._duplicates:
            self.receipts[index] = replace(self.receipts[index], outcome=outcomes[row.number, seq])


def _has_same_content(earlier: _SenderKeyRow, entry: Entry, draft: TaskDraft) -> bool:
    return earlier.content == entry.versions.content or format1.was_misread_as(
        draft.known.state, entry, earlier.content, earlier.seq
    )


def _affects_stored_runs(draft: TaskDraft) -> bool:
    has_new_labels = draft.labels is not draft.stored_labels
    return has_new_labels or draft.is_released or draft.row.held_until != draft.stored_held_until


async def _change_stored_runs(runs: Transitions, draft: TaskDraft) -> None:
    """Add the runs that a late topic calls for, and end or shorten the wait for a result."""
    row, state, before = draft.row, draft.known.state, draft.stored_held_until
    if draft.labels.topic != draft.stored_labels.topic:
        held = {}
        if state.current and state.ended and row.held_until:
            held[state.current.seq] = row.held_until
        await runs.add_for_topic(row.number, row.source, draft.labels.topic, held)
    if draft.is_released:
        await runs.release(row.number)
    elif before and row.held_until and row.held_until < before:
        await runs.release(row.number, row.held_until)


async def _decide(
    tx: Transaction, draft: TaskDraft, entry: Entry, same_key: Seen | None
) -> Changes:
    """Apply the duplicate rules, and load whatever more they ask for."""
    known, number, rounds = draft.known, draft.row.number, 0
    while True:
        rounds += 1
        try:
            return decide(known, entry, same_key)
        except NeedsMore as need:
            keys, seq = need.keys, need.seq
        if seq is not None:
            known.events[seq] = await PayloadReader(tx, number).load(seq)
        elif rounds <= _ROUNDS:
            await _load_facts(tx, [(draft, keys)])
        else:
            for key, value in await tx.run("all_facts", task=number):
                if key not in known.facts:
                    known.facts[key] = _read_record(number, value)
            known.complete = True


async def _load_facts(tx: Transaction, wanted: Iterable[tuple[TaskDraft, Iterable[str]]]) -> None:
    """Look these keys up, in one query for all the tasks."""
    facts_of: dict[int, dict[str, DedupeRecord | None]] = {}
    keys: list[tuple[int, str]] = []
    for draft, its_keys in wanted:
        if not draft.known.complete:
            number = draft.row.number
            facts_of[number] = facts = draft.known.facts
            for key in its_keys:
                if key not in facts:
                    facts[key] = None
                    keys.append((number, key))
    if keys:
        for number, key, value in await tx.run("some_facts", keys=keys):
            facts_of[number][key] = _read_record(number, value)


def _read_record(task_number: int, value: str) -> DedupeRecord:
    try:
        record: DedupeRecord = _decode_record(value)
    except ValueError:
        raise damaged(task_number, "a record of the duplicates") from None
    return record
