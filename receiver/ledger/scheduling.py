"""Which runs go next.

A handler's open runs on one task form a line, and only its first is `ready`. So runs that wait
behind another, or for a retry, cost the search for work nothing however many they are.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from receiver.ledger.database import Transaction
from receiver.ledger.runs import INTERRUPTED, Attempt, Outcome, RunId, RunState, Tally, Want
from receiver.ledger.stored import read_update
from receiver.ledger.text import escape, unescape
from receiver.protocol.model import Update

Line = tuple[int, str]  # task and handler
_FAILURES_KEPT = 50


class _Open(NamedTuple):
    task: int
    seq: int
    handler: str
    state: str
    attempt: int
    used: int
    extra: int
    ready: int
    deferred: int
    due_at: float


class Claim(Struct):
    attempts: list[Attempt] = []
    more: bool = False  # runs are due that found no slot


class Waiting(Struct, frozen=True):
    due_at: float | None  # of the next ordinary run
    interrupted: bool


async def finish(tx: Transaction, outcomes: Sequence[Outcome], now: float) -> set[RunId]:
    """Store outcomes and run their statements. Returns the runs that were still at that attempt."""
    rows = await tx.run(
        "finish_attempts",
        now=now,
        outcomes=[
            (o.run.task, o.run.seq, o.run.handler, o.attempt, o.owner, o.state, o.used, o.due_at)
            for o in outcomes
        ],
    )
    stored = {RunId(*row) for row in rows}
    failures = []
    for outcome in outcomes:
        run = outcome.run
        if run not in stored:
            continue
        for sql, parameters in outcome.writes:
            await tx.run_users(sql, parameters)
        if outcome.error is not None:
            error, traceback = escape(outcome.error), escape(outcome.traceback)
            failures.append((run.task, run.seq, run.handler, outcome.attempt, error, traceback))
    if failures:
        await tx.run("add_failures", failures=failures, now=now)
    for task, seq, handler, attempt, _, _ in failures:
        if attempt > _FAILURES_KEPT:
            await tx.run("trim_failures", task=task, seq=seq, handler=handler, keep=_FAILURES_KEPT)
    return stored


async def waiting(tx: Transaction, handlers: Collection[str], until: float) -> Waiting:
    interrupted = await tx.run("interrupted_runs", handlers=list(handlers))
    due = await _ready(tx, handlers, until, [row[0] for row in interrupted], 1)
    return Waiting(due[0][0] if due else None, bool(interrupted))


async def schedule(
    tx: Transaction,
    changed: Collection[Line],
    now: float,
    want: Want | None = None,
    fresh: Mapping[tuple[int, int], Update] = {},
) -> Claim:
    """Put the changed lines in order, and start what the dispatcher has room for.

    The caller holds the locks of the lines' tasks. `fresh` has updates that need not be read back.
    """
    claim = Claim()
    tasks = {task for task, _ in changed}
    handlers = {handler for _, handler in changed}
    if want:
        handlers.update(want.policies)
        if want.scan:
            tasks |= await _scan(tx, want, now, claim)
    if not tasks:
        return claim

    runs = sorted(
        map(_Open._make, await tx.run("open_runs", tasks=list(tasks), handlers=list(handlers)))
    )
    busy = {run.task for run in runs if run.state == RunState.RUNNING}
    firsts: dict[Line, _Open] = {}
    for run in runs:
        firsts.setdefault((run.task, run.handler), run)
    due = [run for run in firsts.values() if run.task not in busy and _is_due(run, now)]
    chosen = _choose(due, want, claim) if want else {}

    marks = []
    for run in runs:
        ready = run.state != RunState.RUNNING and firsts[run.task, run.handler] is run
        if ready != run.ready and chosen.get(run.task) is not run:
            marks.append((run.task, run.seq, run.handler, int(ready)))
    if marks:
        await tx.run("set_ready", runs=marks)
    if changed and any(run.task not in chosen for run in due):
        await tx.notify()
    if want and chosen:
        crowded = {run.task for run in runs if chosen.get(run.task) is not run}
        claim.attempts = await _start(tx, chosen, want, now, fresh, crowded)
    return claim


def _is_due(run: _Open, now: float) -> bool:
    # A pending run does not ask the clock, so replicas whose clocks differ keep the order.
    return run.due_at <= now or (run.state == RunState.PENDING and not run.deferred)


async def _ready(
    tx: Transaction, handlers: Iterable[str], until: float, skip: list[int], limit: int
) -> list[tuple[float, int, str]]:
    found = []
    for handler in handlers:
        rows = await tx.run("ready_runs", handler=handler, until=until, skip=skip, limit=limit)
        found += [(due_at, task, key) for due_at, task, key in rows]
    return sorted(found)[:limit]


async def _scan(tx: Transaction, want: Want, now: float, claim: Claim) -> set[int]:
    """Find and lock tasks that have runs due."""
    interrupted = await tx.run("interrupted_runs", handlers=list(want.policies))
    found = {key: task for task, key in interrupted} if want.resume else {}
    due = await _ready(tx, want.policies, now, [row[0] for row in interrupted], want.slots + 1)
    claim.more = len(due) > want.slots
    found |= {key: task for _, task, key in due}
    return {found[key] for key in await tx.try_lock(found)} if found else set()


def _choose(due: list[_Open], want: Want, claim: Claim) -> dict[int, _Open]:
    """Each task's next run, for as many tasks as there are slots, the longest due first."""
    policies = want.policies
    ours = [run for run in due if run.handler in policies]
    ours.sort(key=lambda run: (run.seq, policies[run.handler].rank), reverse=True)
    chosen: dict[int, _Open] = {}
    slots, resume = want.slots, want.resume
    for run in sorted({run.task: run for run in ours}.values(), key=lambda run: run.due_at):
        if run.due_at == INTERRUPTED:
            if resume:
                chosen[run.task], resume, slots = run, False, slots - 1
        elif slots > 0:
            chosen[run.task], slots = run, slots - 1
        else:
            claim.more = True
    return chosen


async def _start(
    tx: Transaction,
    chosen: Mapping[int, _Open],
    want: Want,
    now: float,
    fresh: Mapping[tuple[int, int], Update],
    crowded: Collection[int],
) -> list[Attempt]:
    starts, reads = [], []
    for run in chosen.values():
        policy = want.policies[run.handler]
        starts.append(
            (run.task, run.seq, run.handler, policy.max_attempts, int(policy.at_most_once))
        )
        reads.append((run.task, run.seq, int(policy.wants_update and run[:2] not in fresh)))
    await tx.run("start_attempts", runs=starts, owner=want.owner, now=now)

    attempts = []
    for row in await tx.run("attempt_updates", runs=reads):
        task, key, source, task_id, update_id, stale, ambiguous, payload, has_later = row
        run = chosen[task]
        policy = want.policies[run.handler]
        update = fresh.get(run[:2])
        if payload is not None:
            update = read_update(source, update_id, stale, ambiguous, payload)
        attempts.append(
            Attempt(
                run=RunId(task, run.seq, run.handler),
                number=run.attempt + 1,
                owner=want.owner,
                tally=Tally(run.used, bool(run.extra), policy.max_attempts, policy.at_most_once),
                resumed=run.due_at == INTERRUPTED,
                followed=bool(has_later) or task in crowded,
                task_key=key,
                source=source,
                task_id=unescape(task_id),
                update_id=update_id,
                update=update,
            )
        )
    return attempts
