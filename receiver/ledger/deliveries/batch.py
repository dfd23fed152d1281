"""Recording a batch of deliveries: read what is known, decide each in order, write once."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.database import Transaction
from receiver.dedupe import wanted_facts
from receiver.dedupe.state import Seen
from receiver.ledger.deliveries import storing
from receiver.ledger.deliveries.entries import Body, Entry, Invalid, Receipt
from receiver.ledger.deliveries.facts import load_and_decide, load_facts
from receiver.ledger.deliveries.rows import SenderKeyRow, TaskRow, TokenRow
from receiver.ledger.deliveries.task_draft import TaskDraft
from receiver.ledger.runs.transitions import Transitions

_WRONG_TASK = "this one-task token belongs to another task"
_REUSED_KEY = "the sender key was used before, for a different content"


class _Duplicate(Struct, frozen=True, kw_only=True):
    receipt_index: int
    draft: TaskDraft
    seq: int  # of the update that it repeats


class Recording:
    """One transaction's deliveries. After `record`, its attributes say what they changed."""

    def __init__(self, items: Sequence[Entry | Invalid], now: float) -> None:
        self._items = items
        self._entries = [item for item in items if isinstance(item, Entry)]
        self._now = now
        self._drafts: dict[str, TaskDraft] = {}
        self._sender_keys: dict[str, SenderKeyRow] = {}
        self._tokens: dict[str, TokenRow] = {}
        self._duplicates: list[_Duplicate] = []
        # Tokens that were made for a send and have met its task: the send's key, and the task's
        # key, id and context id.
        self._found_sends: list[tuple[str, str, str, str | None]] = []
        self.receipts: list[Receipt] = []
        self.totals = {"tasks": 0, "updates": 0}
        self.traffic = {"accepted": 0, "duplicate": 0, "refused": 0}

    def locks(self) -> set[str]:
        keys = set()
        for entry in self._entries:
            keys.add(entry.delivery.versions.task)
            if entry.sender_key:
                keys.add(entry.sender_key)
            if entry.body.token:
                keys.add(entry.body.token)
        return keys

    async def record(self, tx: Transaction, runs: Transitions) -> None:
        await self._load(tx)
        max_kept = None
        for item in self._items:
            if isinstance(item, Entry):
                receipt = await self._take(tx, item)
            else:
                receipt = Receipt(result="invalid", reason=item.reason)
            if receipt.reason and receipt.result != "forbidden":
                self.traffic["refused"] += 1
                if item.body.max_kept:
                    max_kept = item.body.max_kept
                    await self._keep_refused(tx, item.body, receipt.reason)
            self.receipts.append(receipt)
        if max_kept:
            max_count, max_bytes = max_kept
            await tx.run("trim_refused", max_count=max_count, max_bytes=max_bytes)
        await self._store(tx, runs)
        if self._duplicates:
            await self._answer_duplicates(tx, runs)

    async def _load(self, tx: Transaction) -> None:
        entries, drafts = self._entries, self._drafts
        task_keys = list({entry.delivery.versions.task for entry in entries})
        for task in await tx.fetch(TaskRow, "known_tasks", keys=task_keys):
            drafts[task.key] = TaskDraft(task.key, task)
        wanted = []
        for entry in entries:
            key = entry.delivery.versions.task
            if key not in drafts:
                drafts[key] = TaskDraft(key)
            elif drafts[key].number:
                wanted.append((drafts[key], wanted_facts(entry.delivery)))
        await load_facts(tx, wanted)
        if keys := [key for e in entries for key in (e.sender_key, e.former_sender_key) if key]:
            for sender_key in await tx.fetch(SenderKeyRow, "known_sender_keys", keys=keys):
                self._sender_keys[sender_key.key] = sender_key
        if hashes := [item.body.token for item in self._items if item.body.token]:
            for token in await tx.fetch(TokenRow, "known_tokens", hashes=hashes):
                self._tokens[token.hash] = token

    async def _take(self, tx: Transaction, entry: Entry) -> Receipt:
        delivery = entry.delivery
        event, draft = delivery.event, self._drafts[delivery.versions.task]
        token = self._tokens.get(entry.body.token) if entry.body.token else None
        if entry.body.token and not _admits(token, entry):
            return Receipt(result="forbidden", task_id=event.task_id, reason=_WRONG_TASK)
        earlier = self._sender_keys.get(entry.sender_key) if entry.sender_key else None
        if earlier and not _has_same_content(earlier, entry, draft):
            return Receipt(result="conflict", task_id=event.task_id, reason=_REUSED_KEY)

        same_key = earlier
        if not earlier and entry.former_sender_key:
            former = self._sender_keys.get(entry.former_sender_key)
            same_key = former if former and _has_same_content(former, entry, draft) else None
        seen = Seen(update=same_key.update_id, seq=same_key.seq) if same_key else None
        changes = await load_and_decide(tx, draft, delivery, seen)

        named, labels = changes.named, entry.labels
        if token and not token.is_bound and event.task_id is not None:
            token.is_bound, token.task_key = 1, draft.key
            draft.tokens.append(token.hash)
            labels = token.labels().filled_from(labels)
            if token.send:
                self._found_sends.append((token.send, draft.key, event.task_id, event.context_id))
        if entry.sender_key and not earlier:
            self._sender_keys[entry.sender_key] = row = SenderKeyRow(
                task=draft.number,
                key=entry.sender_key,
                content=delivery.versions.content,
                update_id=named.update,
                seq=named.seq,
            )
            draft.sender_keys.append(row)
        new = draft.apply(entry, changes, labels, self._now)
        if delivery.is_pushed:  # an agent's answer is no delivery, and so no redelivery
            self.traffic["accepted" if new else "duplicate"] += 1
            if not new:
                index = len(self.receipts)
                self._duplicates.append(_Duplicate(receipt_index=index, draft=draft, seq=named.seq))
        corrections = event.corrections if new or changes.history else None
        return Receipt(
            result="accepted" if new else "duplicate",
            task_id=event.task_id,
            update=named.update,
            new=new,
            unrecognised_parts=corrections.unrecognised_parts if corrections else 0,
        )

    async def _keep_refused(self, tx: Transaction, body: Body, reason: str) -> None:
        token = self._tokens.get(body.token) if body.token else None
        await tx.run(
            "add_refused",
            source=body.source,
            now=self._now,
            reason=reason,
            sender_key=body.sender_key,
            size=len(body.content),
            body=body.content,
            ref=token.ref if token else None,
        )

    async def _store(self, tx: Transaction, runs: Transitions) -> None:
        now = self._now
        drafts = [draft for draft in self._drafts.values() if draft.source is not None]
        for draft in drafts:
            if not draft.number:
                self.totals["tasks"] += draft.task_id is not None
                continue
            if draft.has_new_topic:
                await storing.add_runs_for_late_topic(runs, draft)
            if draft.is_released or draft.has_shorter_hold:
                await runs.release(draft.number, None if draft.is_released else draft.held_until)
        await storing.store_tasks(tx, drafts, now)
        await storing.store_contents(tx, drafts, now)
        for draft in drafts:
            storing.add_runs(runs, draft)
            self.totals["updates"] += len(draft.updates)

    async def _answer_duplicates(self, tx: Transaction, runs: Transitions) -> None:
        """Count the redeliveries, report how their updates' runs stand, and wake the failed."""
        counted = Counter([(each.draft.number, each.seq) for each in self._duplicates])
        copies = [(task_number, seq, count) for (task_number, seq), count in counted.items()]
        await tx.run("count_duplicates", updates=copies)
        outcomes = await runs.redeliver(counted)
        for each in self._duplicates:
            index, outcome = each.receipt_index, outcomes[each.draft.number, each.seq]
            self.receipts[index] = replace(self.receipts[index], outcome=outcome)


def _admits(token: TokenRow | None, entry: Entry) -> bool:
    delivery = entry.delivery
    if token is None or token.source != delivery.source:
        return False
    is_for_task = token.task_key == delivery.versions.task or delivery.event.task_id is None
    return is_for_task or not token.is_bound


def _has_same_content(earlier: SenderKeyRow, entry: Entry, draft: TaskDraft) -> bool:
    versions = entry.delivery.versions
    if earlier.content == versions.content:
        return True
    # The first ledger format has the digest of the body as it misread it.
    is_of_first_format = earlier.seq <= (draft.known.state.first_format_seq or 0)
    misread = versions.uncorrected
    return is_of_first_format and misread is not None and earlier.content == misread.content
