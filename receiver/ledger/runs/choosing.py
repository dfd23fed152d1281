"""Choosing which of the due runs start. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter

from receiver.ledger.runs.limits import Room
from receiver.ledger.runs.model import RunState
from receiver.ledger.runs.queues import OpenRun


def choose(
    due: Iterable[OpenRun], room: Room, ranks: Mapping[str, int], turns: Mapping[str, int]
) -> dict[int, OpenRun]:
    """The runs to start, by task number. Each is taken from `room`.

    Each free slot goes to the handler with the fewest attempts under way, and among equals to the
    one whose last turn is longest ago. So one handler's backlog does not starve the others.
    """
    by_handler: defaultdict[str, list[OpenRun]] = defaultdict(list)
    allowed = [
        run
        for run in due
        if room.allowance(run.handler) and (not run.isolated or room.has_slot(isolated=True))
    ]
    for run in sorted(_next_of_each_task(allowed, ranks), key=attrgetter("due_at")):
        by_handler[run.handler].append(run)
    waiting = {handler: iter(runs) for handler, runs in by_handler.items()}

    chosen = {}
    while waiting:
        handler = min(waiting, key=lambda name: (room.running[name], turns.get(name, 0)))
        for run in waiting[handler] if room.allowance(handler) else ():
            if room.has_slot(isolated=bool(run.isolated)):
                room.take(handler, isolated=bool(run.isolated))
                chosen[run.task_number] = run
                break
        else:
            del waiting[handler]
    return chosen


def _next_of_each_task(due: list[OpenRun], ranks: Mapping[str, int]) -> Iterable[OpenRun]:
    """A task's runs go in arrival order, and then in their handlers' registration order."""
    nexts: dict[int, OpenRun] = {}
    for run in sorted(due, key=lambda run: (run.seq, ranks[run.handler])):
        first = nexts.setdefault(run.task_number, run)
        # A retry goes after a run that has waited longer. Otherwise a run that is always due
        # again at once would keep its task's other handlers waiting.
        if first.state == RunState.RETRYING and run.due_at < first.due_at:
            nexts[run.task_number] = run
    return nexts.values()
