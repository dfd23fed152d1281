"""Reading what the attempts of chosen runs need from their tasks and updates."""

from collections.abc import Collection, Mapping, Sequence

from receiver.db.database import Transaction
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.model import Attempt, Policy, RetryBudget, Route, RunId
from receiver.ledger.runs.queues import NewRun, OpenRun
from receiver.ledger.runs.rows import AttemptRow
from receiver.ledger.tasks.stored import StoredUpdate


async def read_routes(tx: Transaction, runs: Sequence[OpenRun]) -> dict[tuple[int, int], Route]:
    """The route of each run's update, by task number and seq."""
    wanted = [(run.task_number, run.seq, 0) for run in runs]
    rows = await tx.fetch(AttemptRow, "attempt_updates", runs=wanted)
    return {(row.task_number, row.seq): row.route for row in rows}


async def read_attempts(
    tx: Transaction,
    chosen: Mapping[int, OpenRun],
    owner: int,
    policies: Mapping[str, Policy],
    waiting_tasks: Collection[int],
) -> list[Attempt]:
    """An attempt for each chosen run. `waiting_tasks` are those that have further open runs."""
    rows, wanted = [], []
    for run in chosen.values():
        if isinstance(run, NewRun) and run.update:
            rows.append(run.update)
        else:
            wanted.append((run.task_number, run.seq, int(policies[run.handler].needs_update)))
    try:
        rows += await tx.fetch(AttemptRow, "attempt_updates", runs=wanted) if wanted else ()
    except LedgerDamaged:  # one of the payloads, so read each by itself
        rows += await tx.fetch(AttemptRow, "attempt_updates", runs=[(*r[:2], 0) for r in wanted])
    attempts = []
    for row in rows:
        run = chosen[row.task_number]
        policy = policies[run.handler]
        attempts.append(
            Attempt(
                run=RunId(run.task_number, run.seq, run.handler),
                number=run.attempt + 1,
                owner=owner,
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
                subscribed=policy.wants(row.route),
                has_waiting_runs=run.task_number in waiting_tasks,
                update=await _stored_update(tx, row) if policy.needs_update else None,
                traceparent=row.traceparent,
            )
        )
    return attempts


async def _stored_update(tx: Transaction, row: AttemptRow) -> StoredUpdate:
    payload = row.payload
    if payload is None:
        try:
            [payload] = await tx.values("attempt_payload", task=row.task_number, seq=row.seq)
        except LedgerDamaged:
            payload = ""  # which fails this attempt when it is read, and no other
    return StoredUpdate(
        task_number=row.task_number,
        seq=row.seq,
        source=row.source,
        id=row.id,
        stale=bool(row.stale),
        ambiguous=bool(row.ambiguous),
        payload=payload,
    )
