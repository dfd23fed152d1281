"""Recording a batch of deliveries: read what is known, decide each in order, write once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.database import Transaction
from receiver.db.text import escape
from receiver.dedupe import Changes, NeedsFacts, decide, wanted_facts
from receiver.dedupe.state import Seen
from receiver.ledger.deliveries.entries import Body, Entry, Invalid, Receipt, TaskLabels
from receiver.ledger.deliveries.task_draft import TaskDraft, read_fact, read_labels
from receiver.ledger.runs.model import WOKEN_BY_REDELIVERY, RunState, Subscription, answer_outcome
from receiver.ledger.runs.scheduling import Line, NewRun
from receiver.protocol.jsontext import dumps

_ROUNDS = 6  # of loading what `decide` asks for, before all of a task's facts are loaded
_WRONG_TASK = "this one-task token belongs to another task"
_REUSED_KEY = "the sender key was used before, for a different content"


class _Token(Struct):
    source: str
    labels: TaskLabels
    bound: bool
    task: str | None


class Recording:
    """One transaction's deliveries. After `record`, its attributes say what they changed."""

    def __init__(self, items: Sequence[Entry | Invalid], now: float) -> None:
        self._items = items
        self._entries = [item for item in items if isinstance(item, Entry)]
        self._now = now
        self._drafts: dict[str, TaskDraft] = {}
        self._sender_keys: dict[str, tuple[str, Seen]] = {}
        self._tokens: dict[str, _Token] = {}
        self._duplicates: list[tuple[int, TaskDraft, int]] = []  # receipt's index, task, seq
        self.receipts: list[Receipt] = []
        self.lines: set[Line] = set()
        self.runs: list[NewRun] = []
        self.totals = {"tasks": 0, "updates": 0, "runs": 0}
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

    async def record(self, tx: Transaction, subscriptions: Sequence[Subscription]) -> None:
        await self._load(tx)
        max_kept = None
        for item in self._items:
            if isinstance(item, Entry):
                receipt = await self._take(tx, item, subscriptions)
            else:
                receipt = Receipt("invalid", reason=item.reason)
            if receipt.reason and receipt.result != "forbidden":
                self.traffic["refused"] += 1
                if item.body.max_kept:
                    max_kept = item.body.max_kept
                    await self._keep(tx, item.body, receipt.reason)
            self.receipts.append(receipt)
        if max_kept:
            max_count, max_bytes = max_kept
            await tx.run("trim_refused", max_count=max_count, max_bytes=max_bytes)
        drafts = [draft for draft in self._drafts.values() if draft.source is not None]
        await self._store_tasks(tx, drafts)
        await self._store_rows(tx, drafts)
        if any(draft.has_new_deadline for draft in drafts):
            tx.announce("deadlines")
        if self._duplicates:
            await self._answer_duplicates(tx)

    async def _load(self, tx: Transaction) -> None:
        entries, drafts = self._entries, self._drafts
        keys = list({entry.delivery.versions.task for entry in entries})
        for row in await tx.run("known_tasks", keys=keys):
            drafts[row[0]] = TaskDraft(*row)
        facts = {draft.number: draft.known.facts for draft in drafts.values()}
        for entry in entries:
            key = entry.delivery.versions.task
            if key not in drafts:
                drafts[key] = TaskDraft(key)
            elif drafts[key].number:
                drafts[key].known.facts.update(dict.fromkeys(wanted_facts(entry.delivery)))
        if wanted := [(number, key) for number, keys in facts.items() for key in keys]:
            for number, key, value in await tx.run("some_facts", keys=wanted):
                facts[number][key] = read_fact(value)
        if keys := [entry.sender_key for entry in entries if entry.sender_key]:
            for key, content, update, seq in await tx.run("known_sender_keys", keys=keys):
                self._sender_keys[key] = (content, Seen(update, seq))
        if keys := [item.body.token for item in self._items if item.body.token]:
            for key, source, bound, task, *labels in await tx.run("known_tokens", hashes=keys):
                self._tokens[key] = _Token(source, read_labels(*labels), bool(bound), task)

    async def _take(
        self, tx: Transaction, entry: Entry, subscriptions: Sequence[Subscription]
    ) -> Receipt:
        delivery = entry.delivery
        task_id, content = delivery.event.task_id, delivery.versions.content
        draft = self._drafts[delivery.versions.task]
        token = self._tokens.get(entry.body.token) if entry.body.token else None
        if entry.body.token and not (
            token
            and token.source == delivery.source
            and (not token.bound or token.task == draft.key or task_id is None)
        ):
            return Receipt("forbidden", task_id, reason=_WRONG_TASK)
        earlier = self._sender_keys.get(entry.sender_key) if entry.sender_key else None
        if earlier and earlier[0] != content:
            return Receipt("conflict", task_id, reason=_REUSED_KEY)

        changes = await self._decide(tx, draft, entry, earlier[1] if earlier else None)
        named, labels = changes.named, entry.labels.filled_from(TaskLabels(ref=entry.ref))
        if entry.body.token and token and not token.bound and task_id is not None:
            token.bound, token.task, labels = True, draft.key, token.labels.filled_from(labels)
            draft.tokens.append(entry.body.token)
        if entry.sender_key and not earlier:
            self._sender_keys[entry.sender_key] = (content, named)
            draft.sender_keys.append((entry.sender_key, content, named.update, named.seq))
        new = draft.apply(entry, changes, labels, subscriptions, self._now)
        if delivery.is_pushed:  # an agent's answer is no delivery, and so no redelivery
            self.traffic["accepted" if new else "duplicate"] += 1
            if not new:
                self._duplicates.append((len(self.receipts), draft, named.seq))
        return Receipt("accepted" if new else "duplicate", task_id, named.update, new=new)

    async def _decide(
        self, tx: Transaction, draft: TaskDraft, entry: Entry, same_key: Seen | None
    ) -> Changes:
        known = draft.known
        for _ in range(_ROUNDS):
            try:
                return decide(known, entry.delivery, same_key)
            except NeedsFacts as need:
                known.facts.update(dict.fromkeys(need.keys))
                wanted = [(draft.number, key) for key in need.keys]
            for _, key, value in await tx.run("some_facts", keys=wanted):
                known.facts[key] = read_fact(value)
        for key, value in await tx.run("all_facts", task=draft.number):
            if key not in known.facts:
                known.facts[key] = read_fact(value)
        known.complete = True
        return decide(known, entry.delivery, same_key)

    async def _keep(self, tx: Transaction, body: Body, reason: str) -> None:
        token = self._tokens.get(body.token) if body.token else None
        await tx.run(
            "add_refused",
            source=body.source,
            now=self._now,
            reason=escape(reason),
            sender_key=escape(body.sender_key),
            size=len(body.content),
            body=body.content,
            ref=escape(token.labels.ref if token else None),
        )

    async def _store_tasks(self, tx: Transaction, drafts: list[TaskDraft]) -> None:
        new, changed, touched = [], [], []
        for draft in drafts:
            if not draft.number:
                new.append((draft.key, draft.source, escape(draft.task_id), *draft.columns()))
                self.totals["tasks"] += draft.task_id is not None
            elif draft.changed:
                changed.append((draft.number, *draft.columns(), draft.reconciles))
            else:
                touched.append(draft.number)
        if new:
            await tx.run("add_tasks", tasks=new, now=self._now)
            for key, number in await tx.run("task_numbers", keys=[row[0] for row in new]):
                self._drafts[key].number = number
        if changed:
            await tx.run("change_tasks", tasks=changed, now=self._now)
        if touched:
            await tx.run("touch_tasks", tasks=touched, now=self._now)

    async def _store_rows(self, tx: Transaction, drafts: list[TaskDraft]) -> None:
        tables: dict[str, list[tuple[Any, ...]]] = {
            "put_facts": [
                (d.number, k, dumps(fact)) for d in drafts for k, fact in d.facts.items()
            ],
            "add_updates": [(d.number, *row) for d in drafts for row in d.updates],
            "put_details": [(d.number, *row) for d in drafts for row in d.details.items()],
            "add_sender_keys": [(d.number, *row) for d in drafts for row in d.sender_keys],
            "bind_tokens": [(d.number, token) for d in drafts for token in d.tokens],
        }
        for name, table in tables.items():
            if table:
                await tx.run(name, new=table, now=self._now)
        self.runs = [
            NewRun(
                d.number,
                seq,
                handler,
                int(wait > 0),
                self._now + wait,
                task_key=d.key,
                update=update,
            )
            for d in drafts
            for seq, handler, wait, update in d.runs
        ]
        self.totals["updates"] = len(tables["add_updates"])
        self.totals["runs"] = len(self.runs)
        for draft in drafts:
            if draft.release:
                released = await tx.run("release_runs", task=draft.number, now=self._now)
                self.lines.update((draft.number, row[0]) for row in released)

    async def _answer_duplicates(self, tx: Transaction) -> None:
        """Count the redeliveries, report how their updates' runs stand, and wake the failed."""
        counted = Counter([(draft.number, seq) for _, draft, seq in self._duplicates])
        copies = [(*update, count) for update, count in counted.items()]
        await tx.run("count_duplicates", updates=copies)
        states: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
        for run in self.runs:
            if (run.task, run.seq) in counted:
                states[run.task, run.seq].add(run.state)
        woken = []
        for task, seq, handler, state in await tx.run("runs_of_updates", updates=copies):
            states[task, seq].add(state)
            if state in WOKEN_BY_REDELIVERY:
                woken.append((task, seq, handler, state))
        for index, draft, seq in self._duplicates:
            outcome = answer_outcome(states[draft.number, seq])
            self.receipts[index] = replace(self.receipts[index], outcome=outcome)
        if woken:
            await tx.run("wake_runs", runs=woken, now=self._now)
            self.lines.update((task, handler) for task, _, handler, _ in woken)
        if reopened := [(task, name) for task, _, name, state in woken if state == RunState.FAILED]:
            await tx.run("unready_pending", lines=reopened)
