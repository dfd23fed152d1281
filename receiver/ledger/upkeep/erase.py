"""Erasing what the ledger holds about some tasks, except the digests that recognise duplicates."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.errors import LedgerUnavailable, ReceiverError, SetupError
from receiver.ledger.counts import count
from receiver.ledger.reports.refused import body_text
from receiver.ledger.sends.outbox import erase_sends
from receiver.ledger.store import Store
from receiver.ledger.upkeep.retention import delete_payloads
from receiver.protocol.digest import task_key
from receiver.protocol.jsontext import parse
from receiver.settings import DEFAULT_SOURCE

_STEP = 200  # tasks in one transaction. PostgreSQL has room for a few thousand locks.
_DISTINCTIVE_ID = 16  # characters, from which an id is not found in a body by chance
_OUT_OF_REACH = (
    "backups, exports and files written by `receiver refused --out`",
    "what handlers and forwards have stored or logged, including the tables of write_on_success",
    "the agent's own copy",
)
_OUT_OF_REACH_IN = {
    "sqlite": ("rescued copies of the ledger, and the disk's own snapshots and freed blocks",),
    "postgresql": (
        "PostgreSQL's dead row versions, statistics, write-ahead log, archives and server log",
        "pushes that wait in another host's spool",
    ),
}


class Erased(Struct, frozen=True, kw_only=True):
    """What `erase` removed, and in `out_of_reach` where copies may remain."""

    tasks: int
    sends: int  # sends and replies. Those that were not sent yet never will be
    unfinished_runs: int  # runs that had not succeeded or been discarded, and now never run
    refused: int  # refused bodies
    out_of_reach: tuple[str, ...]


class _Task(Struct):
    number: int
    key: str
    source: str
    task_id: str | None
    ref: str | None


class Eraser(Store):
    async def erase(
        self,
        task_id: str | None = None,
        *,
        source: str | None = None,
        ref: str | None = None,
        record_spooled: Callable[[str], Awaitable[object]] | None = None,
    ) -> Erased:
        """Erase the task with this id, or those with this ref. It is safe to repeat.

        `record_spooled` is called with each task's key first, so that no waiting push brings
        its content back.
        """
        if (task_id is None) == (ref is None):
            raise SetupError("erase takes either a task's id or a ref")
        if record_spooled and task_id is not None:  # the ledger may not know the task yet
            await record_spooled(task_key(source or DEFAULT_SOURCE, task_id))
        tasks = await self._find(task_id, source, ref)
        if record_spooled:
            for task in tasks:
                await record_spooled(task.key)
        keys = [task.key for task in tasks]
        sends = await self._db.rows("sends_to_erase", keys=keys, ref=ref, source=source)
        notices = await self._failure_notices({(of, name) for of, name in sends})
        tasks = [task for task in tasks if task not in notices]
        rows = notices + tasks  # in this order, since erasing a send loses its notices
        await self._db.read(partial(_require_none_running, rows))

        # Refused bodies first: once a task's ref is gone, a repeat could not find them.
        refused = await self._refused_bodies(tasks, task_id, source, ref)
        enqueued = await self._db.write(partial(_erase_without_task, refused, source, ref))
        if ref is not None:  # a send may have got its task meanwhile
            known = {row.number for row in rows}
            late = [
                task for task in await self._find(None, source, ref) if task.number not in known
            ]
            tasks, rows = tasks + late, rows + late
        unfinished_runs = 0
        for start in range(0, len(rows), _STEP):
            step = partial(_erase_tasks, rows[start : start + _STEP], self._clock.now())
            unfinished_runs += await self._db.write(step)

        # Also when nothing was found, since free pages may hold a task that was pruned long ago.
        try:
            await self._db.remove_deleted_bytes()
        except LedgerUnavailable as error:
            raise LedgerUnavailable(
                f"the rows are erased, but their bytes may still be in the file: {error}. "
                "Repeat the call"
            ) from None
        return Erased(
            tasks=len(tasks),
            sends=len(sends) + enqueued,
            unfinished_runs=unfinished_runs,
            refused=len(refused),
            out_of_reach=_OUT_OF_REACH + _OUT_OF_REACH_IN[self._db.dialect],
        )

    async def _find(self, task_id: str | None, source: str | None, ref: str | None) -> list[_Task]:
        if task_id is None:
            find = partial(self._db.fetch, ref=ref, source=source)
            rows = await find(_Task, "tasks_to_erase_by_ref")
        elif source is None:
            rows = await self._db.fetch(_Task, "tasks_to_erase_by_id", task_id=task_id)
        else:
            rows = await self._db.fetch(_Task, "task_to_erase", key=task_key(source, task_id))
        if task_id is not None and len(rows) > 1:
            names = " and ".join(task.source for task in rows)
            raise SetupError(f"the sources {names} each have a task {task_id!r}. Name the source")
        return rows

    async def _failure_notices(self, sends: set[tuple[str, str]]) -> list[_Task]:
        """The rows that told `on_send_failure` handlers of sends, given by source and name."""
        found = await self._db.rows("send_failures_to_erase") if sends else []
        return [_Task(*row) for *row, payload in found if (row[2], parse(payload)["key"]) in sends]

    async def _refused_bodies(
        self, tasks: Sequence[_Task], task_id: str | None, source: str | None, ref: str | None
    ) -> list[int]:
        """Those that name one of the tasks, or came with a one-task token of the ref."""
        if task_id is not None and tasks:
            [task] = tasks
            source = task.source
            sharing = await self._find(None, source, task.ref) if task.ref else []
            ref = task.ref if sum(each.task_id is not None for each in sharing) == 1 else None
        numbers = []
        for number, its_source, its_ref in await self._db.rows("refused_to_erase", source=source):
            if ref is not None and its_ref == ref:
                numbers.append(number)
                continue
            ids = [task_id] if task_id else [t.task_id for t in tasks if t.source == its_source]
            for body in await self._db.values("report_refused_body", number=number):
                text = body_text(bytes(body))
                if any(_names_task(text, each) for each in ids if each):
                    numbers.append(number)
        return numbers


def _names_task(body: str, task_id: str) -> bool:
    """Whether a body, which may be broken JSON, is about this task."""
    literal = json.dumps(task_id, ensure_ascii=False)[1:-1]
    for spelling in {literal, literal.replace("/", "\\/"), json.dumps(task_id)[1:-1]}:
        pattern = rf"""(?i:\b(?:task_?)?id)\\?["']?\s*:\s*\\?["']?{re.escape(spelling)}\\?["',}}]"""
        if len(task_id) >= _DISTINCTIVE_ID:
            pattern = rf"(?<![\w-]){re.escape(spelling)}(?![\w-])"
        if spelling in body and re.search(pattern, body):
            return True
    return False


async def _require_none_running(tasks: Sequence[_Task], tx: Transaction) -> int:
    """Returns the number of the tasks' unfinished runs."""
    ids = {task.number: task.task_id for task in tasks}
    runs = await tx.run("unfinished_runs_to_erase", tasks=list(ids))
    for task, handler, state in runs:
        if state == "running":
            raise ReceiverError(
                f"the handler {handler} is running on the task {ids[task]!r}, so it cannot "
                "be erased. Try again when it has ended. After a crash, start the sidecar first"
            )
    return len(runs)


async def _erase_without_task(
    refused: Sequence[int], source: str | None, ref: str | None, tx: Transaction
) -> int:
    """Returns how many of the ref's sends were enqueued in SQL, and not in the outbox yet."""
    await tx.run("clear_refused_by_number", numbers=refused, source=None)
    if ref is None:
        return 0
    enqueued = await tx.change("erase_enqueued", ref=ref, source=source)
    await erase_sends(tx, ref=ref, source=source)
    await tx.run("erase_ref_from_tokens", ref=ref, source=source)
    return enqueued


async def _erase_tasks(tasks: Sequence[_Task], now: float, tx: Transaction) -> int:
    numbers, keys = [task.number for task in tasks], [task.key for task in tasks]
    await tx.lock(keys)
    unfinished = await _require_none_running(tasks, tx)
    totals = await delete_payloads(tx, numbers, now)
    await _require_none_running(tasks, tx)  # another replica may have started one meanwhile
    await erase_sends(tx, keys=keys)
    await tx.run("erase_labels", tasks=numbers)
    await tx.run("erase_tokens_labels", tasks=numbers)
    await count(tx, totals)
    tx.announce(*keys)
    return unfinished
