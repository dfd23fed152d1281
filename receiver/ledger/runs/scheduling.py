"""The last step of each commit: put the changed queues in order, and start what there is room for.

Most attempts start in the commit that has made their run due, with no search. A claim with `scan`
also searches the whole ledger, for retries and for runs that found no slot earlier.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.counts import count
from receiver.ledger.runs.choosing import choose
from receiver.ledger.runs.limits import Room
from receiver.ledger.runs.model import RUNS_TOPIC, Attempt, Policy
from receiver.ledger.runs.queues import NewRun, OpenRun, Queue, Queues
from receiver.ledger.runs.starting import read_attempts, read_routes
from receiver.ledger.runs.subscribers import Subscribers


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
        tasks |= await _scan(tx, policies, subscribers, room, now, claim)
    if not tasks:
        return claim

    queues = await Queues.load(
        tx, tasks, {*policies, *subscribers.names, *[name for _, name in touched]}, new
    )
    ours = [run for run in queues.candidates if room.is_open(run.handler)]
    ours = await _without_other_versions_runs(tx, ours, policies, subscribers)
    ranks = {name: rank for rank, name in enumerate(policies)}
    chosen = choose([run for run in ours if run.is_due(now)], room, ranks, request.turns)
    if chosen:
        waiting = queues.waiting_tasks(chosen)
        claim.attempts = await read_attempts(tx, chosen, request.owner, policies, waiting)
    await queues.store(tx, now, chosen, request.owner, policies)
    await room.store(tx)

    for run in ours:
        if run.task_number not in chosen:
            due_at = now if run.is_due(now) else run.due_at
            _note_waiting(claim, room, run.handler, due_at, now, isolated=bool(run.isolated))
    claim.more |= room.is_contended
    if touched and any(run.task_number not in chosen for run in queues.candidates):
        tx.announce(RUNS_TOPIC, here=False)
    return claim


async def _scan(
    tx: Transaction,
    policies: Mapping[str, Policy],
    subscribers: Subscribers,
    room: Room,
    now: float,
    claim: Claim,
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
        rows = await _ready_runs(tx, policies[handler], subscribers, limit)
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


async def _ready_runs(
    tx: Transaction, policy: Policy, subscribers: Subscribers, limit: int
) -> list[_ReadyRow]:
    if policy.name not in subscribers.with_several_versions:
        return await tx.fetch(_ReadyRow, "ready_runs", handler=policy.name, limit=limit)
    return await tx.fetch(
        _ReadyRow,
        "ready_runs_of_version",
        handler=policy.name,
        kinds=list(policy.kinds),
        states=list(policy.states),
        any_state=int(not policy.states),
        source=policy.source,
        topic=policy.topic,
        include_stale=int(policy.include_stale),
        limit=limit,
    )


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


async def _without_other_versions_runs(
    tx: Transaction, runs: list[OpenRun], policies: Mapping[str, Policy], subscribers: Subscribers
) -> list[OpenRun]:
    """Leave out the runs that only another process's version of their handler subscribes to."""
    contested = [run for run in runs if run.handler in subscribers.with_several_versions]
    if not contested:
        return runs
    routes = await read_routes(tx, contested)

    def is_for_another(run: OpenRun) -> bool:
        route = routes.get((run.task_number, run.seq))
        return (
            route is not None
            and not policies[run.handler].wants(route)
            and run.handler in subscribers.handlers_for(route)
        )

    return [run for run in runs if not is_for_another(run)]
