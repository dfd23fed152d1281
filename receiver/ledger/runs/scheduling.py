"""Which runs go next.

A handler's open runs on one task form a line, and only its first is `ready`. So runs that wait
behind another, or for a retry, cost the search for work nothing however many they are.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter

from msgspec import Struct

from receiver.db.database import Row, Transaction
from receiver.db.text import unescape
from receiver.ledger.runs.model import INTERRUPTED, Attempt, RetryBudget, RunId, RunState, Want
from receiver.ledger.stored import read_update
from receiver.protocol.model import Update

Line = tuple[int, str]  # task and handler
_RESUMABLE = 8  # tasks to look at for one to resume; other replicas may hold some


class OpenRun(Struct):
    task: int
    seq: int
    handler: str
    deferred: int
    due_at: float
    state: str = RunState.PENDING
    attempt: int = 0
    used: int = 0
    extra: int = 0
    ready: int = 0


class NewRun(OpenRun, kw_only=True):
    """A run that has no row yet. It gets one in the state that scheduling gives it."""

    task_key: str
    update: Update


class Claim(Struct):
    attempts: list[Attempt] = []
    more: bool = False  # runs are due that found no slot


class Waiting(Struct, frozen=True):
    due_at: float | None  # of the next ordinary run
    interrupted: bool


async def waiting(tx: Transaction, handlers: Collection[str], until: float) -> Waiting:
    interrupted = await tx.run("interrupted_runs", handlers=list(handlers))
    due = await _ready(tx, handlers, until, [row[0] for row in interrupted], 1)
    return Waiting(due[0][0] if due else None, bool(interrupted))


async def schedule(
    tx: Transaction,
    changed: Collection[Line],
    now: float,
    want: Want | None = None,
    new: Sequence[NewRun] = (),
) -> Claim:
    """Add the new runs, put the changed lines in order, and start what there is room for.

    The caller holds the locks of their tasks.
    """
    claim = Claim()
    lines = [*changed, *[(run.task, run.handler) for run in new]]
    tasks = {task for task, _ in lines}
    handlers = {handler for _, handler in lines}
    if want:
        handlers.update(want.policies)
        if want.scan:
            tasks |= await _scan(tx, want, now, claim)
    if not tasks:
        return claim

    rows = await tx.run("open_runs", tasks=list(tasks), handlers=list(handlers))
    runs = [*[OpenRun(*row) for row in sorted(rows, key=itemgetter(1))], *new]
    busy = {run.task for run in runs if run.state == RunState.RUNNING}
    firsts = {(run.task, run.handler): run for run in reversed(runs)}
    due = [run for run in firsts.values() if run.task not in busy and _is_due(run, now)]
    chosen = _choose(due, want, claim) if want else {}

    added: list[Row] = []
    marks: list[Row] = []
    starts: list[Row] = []
    crowded = set()
    for run in runs:
        which = (run.task, run.seq, run.handler)
        if want and chosen.get(run.task) is run:
            policy = want.policies[run.handler]
            terms = (want.owner, policy.max_attempts, int(policy.at_most_once))
            if isinstance(run, NewRun):
                added.append((*which, 0, run.due_at, "running", 1, 0, *terms))
            else:
                starts.append((*which, *terms))
            continue
        crowded.add(run.task)
        ready = int(run.state != RunState.RUNNING and firsts[run.task, run.handler] is run)
        if isinstance(run, NewRun):
            added.append((*which, run.deferred, run.due_at, "pending", 0, ready, None, None, None))
        elif ready != run.ready:
            marks.append((*which, ready))
    for statement, table in (("add_runs", added), ("set_ready", marks), ("start_attempts", starts)):
        if table:
            await tx.run(statement, runs=table, now=now)
    if lines and any(run.task not in chosen for run in due):
        await tx.notify()
    if want and chosen:
        claim.attempts = await _attempts(tx, chosen, want, crowded)
    return claim


def _is_due(run: OpenRun, now: float) -> bool:
    # A pending run does not ask the clock, so replicas whose clocks differ keep the order.
    return run.due_at <= now or (run.state == RunState.PENDING and not run.deferred)


async def _ready(
    tx: Transaction, handlers: Iterable[str], until: float, skip: list[int], limit: int
) -> list[tuple[float, int, str]]:
    found = []
    for handler in handlers:
        rows = await tx.run("ready_runs", handler=handler, until=until, skip=skip, limit=limit)
        found += [(due_at, task, key) for due_at, task, key in rows]
    return sorted(found)[:limit]


async def _scan(tx: Transaction, want: Want, now: float, claim: Claim) -> set[int]:
    """Find and lock tasks that have runs due."""
    interrupted = await tx.run("interrupted_runs", handlers=list(want.policies))
    found = {key: task for task, key in interrupted[:_RESUMABLE]} if want.resume else {}
    due = await _ready(tx, want.policies, now, [row[0] for row in interrupted], want.slots + 1)
    claim.more = len(due) > want.slots
    found |= {key: task for _, task, key in due}
    return {found[key] for key in await tx.try_lock(found)} if found else set()


def _choose(due: list[OpenRun], want: Want, claim: Claim) -> dict[int, OpenRun]:
    """Each task's next run, for as many tasks as there are slots, the longest due first."""
    policies = want.policies
    ours = [run for run in due if run.handler in policies]
    ours.sort(key=lambda run: (run.seq, policies[run.handler].rank))
    nexts: dict[int, OpenRun] = {}
    for run in ours:
        first = nexts.setdefault(run.task, run)
        # Or a run that is always due again at once would keep its task's other handlers waiting.
        if first.state == RunState.RETRYING and run.due_at < first.due_at:
            nexts[run.task] = run
    chosen: dict[int, OpenRun] = {}
    slots, resume = want.slots, want.resume
    for run in sorted(nexts.values(), key=attrgetter("due_at")):
        if run.due_at == INTERRUPTED:
            if resume:
                chosen[run.task], resume, slots = run, False, slots - 1
        elif slots > 0:
            chosen[run.task], slots = run, slots - 1
        else:
            claim.more = True
    return chosen


async def _attempts(
    tx: Transaction, chosen: Mapping[int, OpenRun], want: Want, crowded: Collection[int]
) -> list[Attempt]:
    def attempt(
        run: OpenRun,
        later: bool,
        task_key: str,
        source: str,
        task_id: str | None,
        update_id: str,
        update: Update | None,
    ) -> Attempt:
        policy = want.policies[run.handler]
        return Attempt(
            RunId(run.task, run.seq, run.handler),
            run.attempt + 1,
            want.owner,
            RetryBudget(run.used, bool(run.extra), policy.max_attempts, policy.at_most_once),
            run.due_at == INTERRUPTED,
            later or run.task in crowded,
            task_key,
            source,
            task_id,
            update_id,
            update,
        )

    attempts, reads = [], []
    for run in chosen.values():
        if isinstance(run, NewRun):
            new = run.update
            attempts.append(attempt(run, False, run.task_key, new.source, new.task_id, new.id, new))
        else:
            reads.append((run.task, run.seq, int(want.policies[run.handler].wants_update)))
    for row in await tx.run("attempt_updates", runs=reads) if reads else ():
        task, key, source, task_id, update_id, stale, ambiguous, payload, later = row
        update = payload and read_update(source, update_id, stale, ambiguous, payload)
        attempts.append(
            attempt(chosen[task], bool(later), key, source, unescape(task_id), update_id, update)
        )
    return attempts
