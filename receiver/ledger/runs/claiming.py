"""The last step of a dispatcher's commit: read what plan.py needs, and start what it chooses.

Most attempts start in the commit that has made their run due, with no search. A claim with `scan`
also searches the whole ledger, for retries and for runs that found no slot earlier.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.handlers import Subscribers
from receiver.ledger.runs.model import (
    RUNS_TOPIC,
    Attempt,
    NewRun,
    OpenRun,
    Policy,
    RetryBudget,
    RunId,
    UpdateRow,
)
from receiver.ledger.runs.plan import Claim, ClaimRequest, Plan
from receiver.ledger.runs.transitions import Transitions
from receiver.ledger.tasks.stored import StoredUpdate

_UNSUBSCRIBED = (
    "The handler has been changed, and no longer subscribes to this update. Discard the run, or "
    "restore the subscription and retry it"
)
_RESTORED = (
    "The ledger was restored from a backup, and this at_most_once handler may have run since that "
    "backup was made. Find out whether it has, then discard or retry the run"
)


class _ReadyRow(Struct):
    due_at: float
    task_number: int
    task_key: str


async def claim(runs: Transitions, request: ClaimRequest, ended: Collection[Attempt]) -> Claim:
    """Store the changes in `runs`, and start attempts. The slots of `ended` are free again."""
    if not (runs.has_touched_queues or request.scan):
        return Claim()
    tx, policies, subscribers = runs.tx, request.policies, await runs.subscribers()
    plan = Plan(request, ended, runs.now)
    plan.closed |= subscribers.paused
    await _read_limits(tx, plan, policies)
    found = await _scan(tx, plan, policies, subscribers, runs.now) if request.scan else ()

    queues = await runs.queues(found)
    ours = [run for run in queues.candidates if plan.is_open(run.handler)]
    if subscribers.with_several_versions:
        ours = await _without_other_versions_runs(tx, ours, policies, subscribers)
    if chosen := plan.choose(ours):
        crowded = {run.task_number for run in queues.runs if chosen.get(run.task_number) is not run}
        for row in await _read_updates(tx, chosen.values(), policies):
            attempt = _attempt(chosen[row.task_number], row, request, row.task_number in crowded)
            plan.claim.attempts.append(attempt)
        for name in sorted(plan.next_starts.keys() & {run.handler for run in chosen.values()}):
            await tx.run("set_next_start", name=name, at=plan.next_starts[name])
    await runs.store(queues, chosen, request)
    if runs.has_touched_queues and any(run.task_number not in chosen for run in queues.candidates):
        tx.announce(RUNS_TOPIC, here=False)
    return plan.claim


async def _read_limits(tx: Transaction, plan: Plan, policies: Mapping[str, Policy]) -> None:
    limited = {
        f"limits of {name}": name
        for name, each in policies.items()
        if each.concurrency or each.rate
    }
    if not limited:
        return
    # Locked before they are counted, so that two replicas cannot both take a last place.
    if contended := limited.keys() - await tx.try_lock(limited):
        plan.closed.update(limited[key] for key in contended)
        plan.claim.more = True
    running = {row[0]: row[1] for row in await tx.run("running_counts")}
    next_starts = {row[0]: row[1] for row in await tx.run("next_starts")}
    for name in limited.values():
        plan.limit(name, running.get(name, 0), next_starts.get(name, 0.0))


async def _scan(
    tx: Transaction,
    plan: Plan,
    policies: Mapping[str, Policy],
    subscribers: Subscribers,
    now: float,
) -> list[int]:
    """Find and lock the tasks that have the earliest due runs of each handler."""
    claim, handlers = plan.claim, [name for name in policies if plan.is_open(name)]
    found: list[_ReadyRow] = []
    claim.backlog = plan.slots <= 0
    for name in handlers if plan.slots > 0 else ():
        # One more than can start, to learn what is waiting.
        limit = int(min(plan.slots, plan.allowance(name))) + 1
        rows = await _ready_runs(tx, policies[name], subscribers, limit)
        if limit > 1:
            found += rows
        elif rows:
            plan.note_waiting(OpenRun(rows[0].task_number, 0, name, rows[0].due_at, deferred=1))
    allowed = [name for name in handlers if plan.allowance(name)]
    if plan.isolated_slots > 0 and allowed:
        limit = plan.isolated_slots + 1
        found += await tx.fetch(_ReadyRow, "ready_isolated_runs", handlers=allowed, limit=limit)

    claim.next_due_at = min([claim.next_due_at, *(row.due_at for row in found if row.due_at > now)])
    due = {row.task_key: row.task_number for row in found if row.due_at <= now}
    locked = await tx.try_lock(due) if due else ()
    # A task that was found may start another handler's run, and so hide the runs behind it.
    claim.backlog |= bool(due)
    claim.more |= len(locked) < len(due)
    return [due[key] for key in locked]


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


async def _without_other_versions_runs(
    tx: Transaction, runs: list[OpenRun], policies: Mapping[str, Policy], subscribers: Subscribers
) -> list[OpenRun]:
    """Leave out the runs that only another process's version of their handler subscribes to."""
    contested = [run for run in runs if run.handler in subscribers.with_several_versions]
    wanted = [(run.task_number, run.seq, 0) for run in contested]
    rows = await tx.fetch(UpdateRow, "attempt_updates", runs=wanted) if wanted else ()
    routes = {(row.task_number, row.seq): row.route for row in rows}

    def is_for_another(run: OpenRun) -> bool:
        route = routes.get((run.task_number, run.seq))
        return (
            route is not None
            and not policies[run.handler].wants(route)
            and run.handler in subscribers.handlers_for(route)
        )

    return [run for run in runs if not is_for_another(run)]


async def _read_updates(
    tx: Transaction, runs: Collection[OpenRun], policies: Mapping[str, Policy]
) -> list[UpdateRow]:
    """The update of each run, with its payload if the handler needs that."""
    rows, wanted, with_payload = [], [], set()
    for run in runs:
        policy = policies[run.handler]
        if isinstance(run, NewRun) and not policy.at_most_once:  # which needs `restored`
            rows.append(run.update)
        else:
            wanted.append((run.task_number, run.seq, int(policy.needs_update)))
        if policy.needs_update:
            with_payload.add(run.task_number)
    try:
        rows += await tx.fetch(UpdateRow, "attempt_updates", runs=wanted) if wanted else ()
    except LedgerDamaged:  # one of the payloads, so read each by itself
        rows += await tx.fetch(UpdateRow, "attempt_updates", runs=[(*r[:2], 0) for r in wanted])
    for row in rows:
        if row.payload is None and row.task_number in with_payload:
            try:
                [row.payload] = await tx.values(
                    "attempt_payload", task=row.task_number, seq=row.seq
                )
            except LedgerDamaged:
                row.payload = ""  # which fails this attempt when it is read, and no other
    return rows


def _attempt(run: OpenRun, row: UpdateRow, request: ClaimRequest, is_crowded: bool) -> Attempt:
    policy, hold, update = request.policies[run.handler], None, None
    if not policy.wants(row.route):
        hold = _UNSUBSCRIBED
    elif policy.at_most_once and row.restored and not run.approved:
        hold = _RESTORED
    if policy.needs_update:
        update = StoredUpdate(
            task_number=row.task_number,
            seq=row.seq,
            source=row.source,
            id=row.id,
            stale=bool(row.stale),
            ambiguous=bool(row.ambiguous),
            payload=row.payload or "",
        )
    return Attempt(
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
        task_id=row.task_id,
        kind=row.kind,
        update_id=row.id,
        isolated=bool(run.isolated),
        hold=hold,
        has_waiting_runs=is_crowded,
        update=update,
        traceparent=row.traceparent,
    )
