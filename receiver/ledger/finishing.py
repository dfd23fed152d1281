"""Storing how attempts ended."""

from collections.abc import Sequence

from receiver.ledger.database import Transaction
from receiver.ledger.runs import Outcome, RunId
from receiver.ledger.text import escape

_FAILURES_KEPT = 50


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
