"""Notices: events that the receiver raises itself, for `on_overdue` and `on_failure` handlers.

A notice is stored as the next update of its task, so its runs are ordinary runs. Its payload is
plain JSON, not A2A. A notice that no handler subscribes to is not stored.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from receiver.db.database import Transaction
from receiver.dedupe.state import TaskState
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.model import Outcome, Route
from receiver.ledger.runs.queues import NewRun
from receiver.ledger.runs.subscribers import Subscribers
from receiver.ledger.tasks.notice import Failure, Notice
from receiver.ledger.tasks.stored import read_task_state
from receiver.logs import log
from receiver.protocol.digest import digest
from receiver.protocol.jsontext import dumps


class _TaskRow(Struct):
    number: int
    source: str
    topic: str | None
    memory: str


def failure_notice(outcome: Outcome) -> Notice:
    attempt = outcome.attempt
    failure = Failure(
        handler=attempt.run.handler,
        state=outcome.state.value,
        error=outcome.error or "",
        task_id=attempt.task_id,
        run_id=str(attempt.run),
    )
    return Notice(
        task_key=attempt.task_key,
        kind="failure",
        id=digest(attempt.update_id, "failure", attempt.run.handler, attempt.number),
        payload=dumps(msgspec.structs.asdict(failure)),
    )


async def add_notices(
    tx: Transaction,
    notices: Sequence[Notice],
    subscribers: Subscribers,
    now: float,
    totals: Counter[str],
) -> list[NewRun]:
    """Store notices, count them in `totals`, and return their runs. The caller locks the tasks."""
    runs = []
    for notice in notices:
        tasks = await tx.fetch(_TaskRow, "task_for_notice", key=notice.task_key)
        source, topic = (
            (tasks[0].source, tasks[0].topic) if tasks else (notice.source, notice.topic)
        )
        if source is None:  # its task has been pruned
            continue
        if not (
            handlers := subscribers.handlers_for(
                Route(source=source, topic=topic, kind=notice.kind)
            )
        ):
            continue
        [task] = tasks or await tx.fetch(
            _TaskRow,
            "add_row_for_notice",
            key=notice.task_key,
            source=source,
            ref=notice.ref,
            topic=topic,
            memory=dumps(TaskState()),
            now=now,
        )
        try:
            state = read_task_state(task.memory)
        except LedgerDamaged as error:
            # Raising would keep the outcome that has caused the notice from being stored.
            log.error("ledger.notice_skipped", kind=notice.kind, error=str(error))
            continue
        state.seq += 1
        await tx.run("count_notice", task=task.number, memory=dumps(state))
        await tx.run(
            "add_notice",
            task=task.number,
            seq=state.seq,
            id=notice.id,
            kind=notice.kind,
            payload=notice.payload,
            now=now,
        )
        totals.update(updates=1, runs=len(handlers))
        runs += [
            NewRun(task_number=task.number, seq=state.seq, handler=handler, due_at=now)
            for handler in handlers
        ]
    return runs
