"""The last step of each commit: put the changed queues in order, and start what there is room for.

Most attempts start in the commit that has made their run due, with no search. A claim with `scan`
also searches the whole ledger, for retries and for runs that found no slot earlier.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.db.text import unescape
from receiver.ledger.counts import count
from receiver.ledger.runs.choosing import choose
from receiver.ledger.runs.limits import Room
from receiver.ledger.runs.model import RUNS_TOPIC, Attempt, Policy, RetryBudget, Route, RunId
from receiver.ledger.runs.queues import NewRun, OpenRun, Queue, Queues
from receiver.ledger.runs.subscribers import Subscribers
from receiver.ledger.stored import StoredUpdate


class ClaimRequest(Struct, frozen=True, kw_only=True):
    """A dispatcher's request for attempts. The ledger knows how many it has under way."""

    owner: int
    policies: Mapping[str, Policy]  # in registration order
    slots: int
    isolated_slots: int
    turns: Mapping[str, int]  # higher for a handler that has started an attempt more recently
    scan: bool


class Claim(Struct, kw_only=True):
    """The attempts that a commit has started, and when to look for more."""

    attempts: list[Attempt] = []
    scanned: bool = False
    backlog: bool = False  # due runs may be waiting for an attempt to end
    more: bool = False  # due runs are left that another scan could start now
    next_due_at: float = math.inf  # of the runs that were seen waiting for a time


class _ReadyRow(Struct):
    due_at: float
    task_number: int
    task_key: str


class _UpdateRow(Struct):
    task_number: int
    task_key: str
    source: str
    task_id: str | None
    topic: str | None
    traceparent: str | None
    id: str
    kind: str
    state: str | None
    stale: int
    ambiguous: int
    payload: str | None
    last_seq: int


async def reorder(
    tx: Transaction,
    changed: Collection[Queue],
    now: float,
    new: Sequence[NewRun] = (),
    totals: Counter[str] | None = None,
) -> None:
    """Add the new runs, put the changed queues in order, and wake the dispatchers.

    The caller holds the locks of their tasks. With `totals`, this ends the transaction's writes.
    """
    touched = {*changed, *[(run.task_number, run.handler) for run in new]}
    if touched:
        tasks, handlers = map(set, zip(*touched, strict=True))
        queues = await Queues.load(tx, tasks, handlers, new)
        await queues.store(tx, now)
        if queues.candidates:
            tx.announce(RUNS_TOPIC)
    if totals:
        await count(tx, totals)


async def reorder_and_claim(
    tx: Transaction,
    changed: Collection[Queue],
    now: float,
    new: Sequence[NewRun],
    request: ClaimRequest,
    subscribers: Subscribers,
) -> Claim:
    """`reorder`, and start attempts for the dispatcher that makes the request."""
    claim, policies = Claim(scanned=request.scan), request.policies
    touched = {*changed, *[(run.task_number, run.handler) for run in new]}
    if not (touched or request.scan):
        return claim
    room = Room(policies, now)
    await room.load(tx, request.owner, request.slots, request.isolated_slots)
    tasks = {task for task, _ in touched}
    if request.scan:
        tasks |= await _scan(tx, policies, room, now, claim)
    if not tasks:
        return claim

    queues = await Queues.load(tx, tasks, {*policies, *[name for _, name in touched]}, new)
    ours = [run for run in queues.candidates if room.is_open(run.handler)]
    ranks = {name: rank for rank, name in enumerate(policies)}
    chosen = choose([run for run in ours if run.is_due(now)], room, ranks, request.turns)
    if chosen:
        claim.attempts = await _attempts(tx, chosen, queues, request, subscribers)
    starting = {attempt.run.task: chosen[attempt.run.task] for attempt in claim.attempts}
    await queues.store(tx, now, starting, request.owner, policies)
    await room.store(tx)

    for run in ours:
        if run.task_number not in chosen:
            due_at = now if run.is_due(now) else run.due_at
            _note_waiting(claim, room, run.handler, due_at, now, isolated=bool(run.isolated))
    claim.more |= room.is_contended
    if touched and any(run.task_number not in starting for run in queues.candidates):
        tx.announce(RUNS_TOPIC, here=False)
    return claim


async def _scan(
    tx: Transaction, policies: Mapping[str, Policy], room: Room, now: float, claim: Claim
) -> set[int]:
    """Find and lock the tasks that have the earliest due runs of each handler."""
    handlers = [name for name in policies if room.is_open(name)]
    found: list[_ReadyRow] = []
    claim.more = room.is_contended
    if room.slots <= 0:
        claim.backlog = True
    for handler in handlers if room.slots > 0 else ():
        # One more than can start, to learn what is waiting.
        limit = int(min(room.slots, room.allowance(handler))) + 1
        rows = await tx.fetch(_ReadyRow, "ready_runs", handler=handler, limit=limit)
        if limit > 1:
            found += rows
        elif rows:
            _note_waiting(claim, room, handler, rows[0].due_at, now, isolated=False)
    allowed = [name for name in handlers if room.allowance(name)]
    if room.isolated_slots > 0 and allowed:
        limit = room.isolated_slots + 1
        found += await tx.fetch(_ReadyRow, "ready_isolated_runs", handlers=allowed, limit=limit)

    later = [row.due_at for row in found if row.due_at > now]
    claim.next_due_at = min([claim.next_due_at, *later])
    due = {row.task_key: row.task_number for row in found if row.due_at <= now}
    locked = await tx.try_lock(due) if due else ()
    # A task that was found may start another handler's run, and so hide the runs behind it.
    claim.backlog |= bool(due)
    claim.more |= len(locked) < len(due)
    return {due[key] for key in locked}


def _note_waiting(
    claim: Claim, room: Room, handler: str, due_at: float, now: float, *, isolated: bool
) -> None:
    """Record in the claim what a run that has not started is waiting for."""
    due_at = max(due_at, room.rate_allows_at(handler))
    if due_at > now:
        claim.next_due_at = min(claim.next_due_at, due_at)
    elif room.allowance(handler) and room.has_slot(isolated=isolated):
        claim.more = True
    else:
        claim.backlog = True


async def _attempts(
    tx: Transaction,
    chosen: Mapping[int, OpenRun],
    queues: Queues,
    request: ClaimRequest,
    subscribers: Subscribers,
) -> list[Attempt]:
    """An attempt for each chosen run, unless it is for another version of its handler."""
    wanted = [
        (run.task_number, run.seq, int(request.policies[run.handler].needs_update))
        for run in chosen.values()
    ]
    waiting = queues.waiting_tasks(chosen)
    attempts = []
    for row in await tx.fetch(_UpdateRow, "attempt_updates", runs=wanted):
        run = chosen[row.task_number]
        policy = request.policies[run.handler]
        route = Route(
            source=row.source,
            topic=unescape(row.topic),
            kind=row.kind,
            state=row.state,
            stale=bool(row.stale),
        )
        subscribed = policy.wants(route)
        if not subscribed and run.handler in subscribers.handlers_for(route):
            continue
        if policy.needs_update and row.payload is None:
            [row.payload] = await tx.values("attempt_payload", task=run.task_number, seq=run.seq)
        attempts.append(
            Attempt(
                run=RunId(run.task_number, run.seq, run.handler),
                number=run.attempt + 1,
                owner=request.owner,
                budget=RetryBudget(
                    used=run.used,
                    free=bool(run.extra),
                    max_attempts=policy.max_attempts,
                    at_most_once=policy.at_most_once,
                    backoff=policy.backoff,
                    interruptions=run.interruptions,
                ),
                task_key=row.task_key,
                source=row.source,
                task_id=unescape(row.task_id),
                kind=row.kind,
                update_id=row.id,
                isolated=bool(run.isolated),
                subscribed=subscribed,
                has_waiting_runs=run.task_number in waiting or row.last_seq > run.seq,
                update=None if row.payload is None else _stored_update(row, run.seq, row.payload),
                traceparent=unescape(row.traceparent),
            )
        )
    return attempts


def _stored_update(row: _UpdateRow, seq: int, payload: str) -> StoredUpdate:
    return StoredUpdate(
        task_number=row.task_number,
        seq=seq,
        source=row.source,
        id=row.id,
        stale=bool(row.stale),
        ambiguous=bool(row.ambiguous),
        payload=payload,
    )
