"""Storing how attempts ended."""

import time
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from receiver.db.database import Transaction
from receiver.ledger.runs.model import NEEDS_OPERATOR, Outcome
from receiver.ledger.runs.notices import add_notices, failure_notice
from receiver.ledger.runs.queues import NewRun, Queue
from receiver.ledger.runs.subscribers import Subscribers

_FAILURES_KEPT = 50
# Deliveries wait while users' statements run. So after this many seconds, a transaction leaves
# the remaining outcomes to the next one.
_STATEMENTS_BUDGET = 0.25


class StoredOutcomes(Struct):
    # For each outcome that was tried, in order. False: its run is no longer at that attempt.
    results: list[bool] = []
    queues: set[Queue] = set()
    new_runs: list[NewRun] = []  # of `on_failure` handlers
    totals: Counter[str] = field(default_factory=Counter)


async def store_outcomes(
    tx: Transaction, outcomes: Sequence[Outcome], subscribers: Subscribers, now: float
) -> StoredOutcomes:
    """Store outcomes, with their `write_on_success` statements. The caller locks their tasks."""
    stored = StoredOutcomes()
    if any(outcome.writes for outcome in outcomes):
        deadline = time.monotonic() + _STATEMENTS_BUDGET
        for outcome in outcomes:
            stored.results += await _finish(tx, [outcome], now)
            for sql, parameters in outcome.writes if stored.results[-1] else ():
                await tx.run_users(sql, parameters)
            if time.monotonic() > deadline:
                break
    elif outcomes:
        stored.results = await _finish(tx, outcomes, now)

    finished = [each for each, is_new in zip(outcomes, stored.results, strict=False) if is_new]
    stored.queues = {(each.attempt.run.task, each.attempt.run.handler) for each in finished}
    tx.announce(*[each.attempt.task_key for each in finished])
    if failed := [each for each in finished if each.error is not None]:
        await _keep_errors(tx, failed, now)
        # The failure of an `on_failure` handler raises no further one.
        notices = [
            failure_notice(each)
            for each in failed
            if each.state in NEEDS_OPERATOR and each.attempt.kind != "failure"
        ]
        stored.new_runs = await add_notices(tx, notices, subscribers, now, stored.totals)
    return stored


async def _finish(tx: Transaction, outcomes: Sequence[Outcome], now: float) -> list[bool]:
    """Whether each outcome was stored. One is not if a recovery has taken over its run."""
    rows = [
        (
            each.attempt.run.task,
            each.attempt.run.seq,
            each.attempt.run.handler,
            each.attempt.number,
            each.attempt.owner,
            each.state,
            each.used,
            each.due_at,
            each.interruptions,
            int(each.isolated),
        )
        for each in outcomes
    ]
    changed = await tx.change("finish_attempts", outcomes=rows, now=now)
    if 0 < changed < len(rows):
        raise LookupError("only some of these outcomes are current, so store them one by one")
    return [changed > 0] * len(rows)


async def _keep_errors(tx: Transaction, failed: Sequence[Outcome], now: float) -> None:
    rows = []
    for outcome in failed:
        run, error = outcome.attempt.run, outcome.error
        number, traceback = outcome.attempt.number, outcome.traceback
        rows.append((run.task, run.seq, run.handler, number, error, traceback))
    await tx.run("add_failures", failures=rows, now=now)
    for outcome in failed:
        if outcome.attempt.number > _FAILURES_KEPT:
            run = outcome.attempt.run
            await tx.run(
                "trim_failures",
                task=run.task,
                seq=run.seq,
                handler=run.handler,
                keep=_FAILURES_KEPT,
            )
