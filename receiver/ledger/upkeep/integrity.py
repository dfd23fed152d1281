"""Testing a whole ledger: the database's own structures first, and then what its rows hold."""

from receiver.db.database import Row
from receiver.dedupe.state import DedupeRecord, TaskState
from receiver.errors import LedgerDamaged
from receiver.ledger.runs.model import NOTICE_KINDS
from receiver.ledger.sends.model import Request
from receiver.ledger.store import Store
from receiver.ledger.tasks.stored import is_difference, read_event, read_history, reading
from receiver.protocol.jsontext import parse, parse_as

MAX_PROBLEMS = 20
_ROWS_AT_ONCE = 64  # one may hold a whole body
_ANSWER = tuple[str | None, str | None, object]


class Integrity(Store):
    async def check(self) -> list[str]:
        """Up to MAX_PROBLEMS problems. It reads everything, and does not hold up deliveries."""
        if problems := await self._db.find_damage():
            return problems[:MAX_PROBLEMS]
        pages = {"check_tasks": self._check_tasks, "check_sends": _check_sends}
        try:
            for name, check_page in pages.items():
                after = 0
                while len(problems) < MAX_PROBLEMS and (
                    page := await self._db.rows(name, after=after, limit=_ROWS_AT_ONCE)
                ):
                    problems += await check_page(page)
                    after = page[-1][0]
        except LedgerDamaged as error:
            problems.append(str(error))
        return problems[:MAX_PROBLEMS]

    async def _check_tasks(self, tasks: list[Row]) -> list[str]:
        span = {"first": tasks[0][0], "last": tasks[-1][0]}
        names = {number: f"task {task_id!r} of {source}" for number, source, task_id, _ in tasks}
        found = [(task, "its state") for task, *_, state in tasks if not _decodes(state, TaskState)]
        for task, value in await self._db.rows("check_facts", **span):
            if not _decodes(value, DedupeRecord):
                found.append((task, "a record of its duplicates"))
        for name, what in (("check_updates", "update"), ("check_details", "history entry")):
            task, place = span["first"], -1
            readable: set[tuple[int, int]] = set()
            while rows := await self._db.rows(
                name, task=task, place=place, last=span["last"], limit=_ROWS_AT_ONCE
            ):
                for task, place, kind, payload in rows:
                    if _is_readable(task, kind, payload, readable):
                        readable.add((task, place))
                    else:
                        found.append((task, f"{what} {place}"))
        problems = [
            f"{names.get(number, f'task number {number}')}: {what} cannot be read"
            for number, what in found
        ]
        return problems + [
            f"run {task}.{seq}.{handler}: its update is missing"
            for task, seq, handler in await self._db.rows("check_runs", **span)
        ]


async def _check_sends(sends: list[Row]) -> list[str]:
    return [
        f"send {name!r} of {source}: its {what} cannot be read"
        for _, source, name, request, answer in sends
        for what, text, kind in (("content", request, Request), ("answer", answer, _ANSWER))
        if text is not None and not _decodes(text, kind)
    ]


def _decodes(text: str, kind: object) -> bool:
    try:
        parse_as(text, kind)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _is_readable(task: int, kind: str, payload: str, readable: set[tuple[int, int]]) -> bool:
    """`readable` has the earlier rows that passed, since an update may build on another's text."""
    try:
        with reading(task, kind):
            if kind in (*NOTICE_KINDS, "metadata"):
                parse(payload)
            elif kind == "history":
                read_history(payload)
            else:
                read_event(payload)
                if is_difference(payload):
                    return (task, parse(payload)["base"]) in readable
    except LedgerDamaged:
        return False
    return True
