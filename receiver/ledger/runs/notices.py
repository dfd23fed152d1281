"""Storing notices: events that the receiver raises itself, for handlers such as `on_failure`.

A notice is stored as the next update of its task, so its runs are ordinary runs. Its payload is
plain JSON, not A2A. A notice that no handler subscribes to is not stored.
"""

from msgspec import Struct
from msgspec.structs import asdict

from receiver.db.database import Transaction
from receiver.dedupe.state import TaskState
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.handlers import Subscribers
from receiver.ledger.runs.model import Outcome, Route, UpdateRow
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
    task_id: str | None
    traceparent: str | None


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
        payload=dumps(asdict(failure)),
    )


async def store_notice(
    tx: Transaction, notice: Notice, subscribers: Subscribers, now: float
) -> UpdateRow | None:
    """Returns its row, if it was stored. The caller locks its `task_key`."""
    try:
        tasks = await tx.fetch(_TaskRow, "task_for_notice", key=notice.task_key)
        state = read_task_state(tasks[0].memory) if tasks else TaskState()
    except LedgerDamaged as error:
        # Raising would keep the outcome that has caused the notice from being stored.
        log.error("ledger.notice_skipped", kind=notice.kind, error=str(error))
        return None
    about = tasks[0] if tasks else notice
    if about.source is None:  # its task has been pruned
        return None
    if not subscribers.handlers_for(Route(about.source, about.topic, notice.kind)):
        return None
    state.seq += 1
    if tasks:
        await tx.run("count_notice", task=tasks[0].number, memory=dumps(state))
    [task] = tasks or await tx.fetch(
        _TaskRow,
        "add_row_for_notice",
        key=notice.task_key,
        source=notice.source,
        ref=notice.ref,
        topic=notice.topic,
        memory=dumps(state),
        now=now,
    )
    await tx.run("add_notice", task=task.number, seq=state.seq, now=now, **asdict(notice))
    tx.announce(notice.task_key)
    return UpdateRow(
        task_number=task.number,
        seq=state.seq,
        task_key=notice.task_key,
        source=task.source,
        topic=task.topic,
        kind=notice.kind,
        state=None,
        stale=0,
        task_id=task.task_id,
        traceparent=task.traceparent,
        id=notice.id,
        ambiguous=0,
        payload=notice.payload,
    )
