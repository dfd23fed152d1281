"""Storing how attempts ended."""

import time
from collections.abc import Sequence

from receiver.db.database import Transaction
from receiver.db.text import escape
from receiver.ledger.runs.model import Outcome

_FAILURES_KEPT = 50
_TURN = 0.25  # seconds in which a transaction begins users' statements. Deliveries wait meanwhile.


async def finish_some(tx: Transaction, outcomes: Sequence[Outcome], now: float) -> list[bool]:
    """`finish` for each of the first outcomes: all, unless their statements take too long."""
    if not any(outcome.writes for outcome in outcomes):
        return [await finish(tx, outcomes, now)] * len(outcomes) if outcomes else []
    stored: list[bool] = []
    deadline = time.monotonic() + _TURN
    for outcome in outcomes:
        stored.append(await finish(tx, [outcome], now))
        if time.monotonic() > deadline:
            break
    return stored


async def finish(tx: Transaction, outcomes: Sequence[Outcome], now: float) -> bool:
    """Store outcomes and run their statements. False if their runs are past those attempts.

    If only some are, this raises, and they must be stored one by one.
    """
    stored = await tx.change(
        "finish_attempts",
        now=now,
        outcomes=[
            (o.run.task, o.run.seq, o.run.handler, o.attempt, o.owner, o.state, o.used, o.due_at)
            for o in outcomes
        ],
    )
    if not stored:
        return False
    if stored < len(outcomes):
        raise LookupError("some of the runs are no longer at these attempts")
    failures = []
    for outcome in outcomes:
        run = outcome.run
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
    return True
