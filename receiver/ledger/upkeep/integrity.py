"""Testing a whole ledger: the database's own structures first, and then what its rows hold."""

from msgspec import Struct

from receiver.dedupe.state import DedupeRecord, TaskState
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.model import NOTICE_KINDS
from receiver.ledger.store import Store
from receiver.ledger.tasks.stored import is_difference, read_event, read_history, reading
from receiver.protocol.jsontext import parse, parse_as

MAX_PROBLEMS = 20
_TASKS_AT_ONCE = 200
_PAYLOADS_AT_ONCE = 64


class _Task(Struct):
    number: int
    source: str
    task_id: str | None
    memory: str


class _Fact(Struct):
    task: int
    value: str


class _Payload(Struct):
    task: int
    place: int  # an update's seq, or a detail's position
    kind: str
    payload: str


class _Orphan(Struct):
    task: int
    seq: int
    handler: str


class Integrity(Store):
    async def check(self) -> list[str]:
        """Up to MAX_PROBLEMS problems. It reads everything, and does not hold up deliveries."""
        if problems := await self._db.find_damage():
            return problems[:MAX_PROBLEMS]
        after = 0
        try:
            while len(problems) < MAX_PROBLEMS and (
                tasks := await self._db.fetch(
                    _Task, "check_tasks", after=after, limit=_TASKS_AT_ONCE
                )
            ):
                problems += await self._check_tasks(tasks)
                after = tasks[-1].number
        except LedgerDamaged as error:
            problems.append(str(error))
        return problems[:MAX_PROBLEMS]

    async def _check_tasks(self, tasks: list[_Task]) -> list[str]:
        span = {"first": tasks[0].number, "last": tasks[-1].number}
        found = [
            (task.number, "its state") for task in tasks if not _decodes(task.memory, TaskState)
        ]
        for fact in await self._db.fetch(_Fact, "check_facts", **span):
            if not _decodes(fact.value, DedupeRecord):
                found.append((fact.task, "a record of its duplicates"))
        for name, what in (("check_updates", "update"), ("check_details", "history entry")):
            task, place = span["first"], -1
            readable: set[tuple[int, int]] = set()
            while rows := await self._db.fetch(
                _Payload, name, task=task, place=place, last=span["last"], limit=_PAYLOADS_AT_ONCE
            ):
                for row in rows:
                    if _is_readable(row, readable):
                        readable.add((row.task, row.place))
                    else:
                        found.append((row.task, f"{what} {row.place}"))
                task, place = rows[-1].task, rows[-1].place
        names = {task.number: f"task {task.task_id!r} of {task.source}" for task in tasks}
        problems = [
            f"{names.get(number, f'task number {number}')}: {what} cannot be read"
            for number, what in found
        ]
        return problems + [
            f"run {run.task}.{run.seq}.{run.handler}: its update is missing"
            for run in await self._db.fetch(_Orphan, "check_runs", **span)
        ]


def _decodes(text: str, kind: object) -> bool:
    try:
        parse_as(text, kind)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _is_readable(row: _Payload, readable: set[tuple[int, int]]) -> bool:
    """`readable` has the earlier rows that passed, since an update may build on another's text."""
    try:
        with reading(row.task, row.kind):
            if row.kind in (*NOTICE_KINDS, "metadata"):
                parse(row.payload)
            elif row.kind == "history":
                read_history(row.payload)
            else:
                read_event(row.payload)
                if is_difference(row.payload):
                    return (row.task, parse(row.payload)["base"]) in readable
    except LedgerDamaged:
        return False
    return True
