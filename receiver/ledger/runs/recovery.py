"""This process among the ledger's dispatchers, and recovering the attempts of dead ones.

A dispatcher shows that it is alive by a lock. On SQLite, that ends only with its process. On
PostgreSQL it also ends with a connection, while the handlers go on. So there a dispatcher has
`TAKEOVER` seconds to come back under a new lock, before others count its attempts as interrupted.
Nobody waits for one that has said that it left, or whose lock file on the same machine is free.
"""

import secrets
import tempfile
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec import Struct

from receiver.db.database import Database, Transaction
from receiver.db.file_lock import FileLock
from receiver.errors import LedgerUnavailable
from receiver.ledger.runs.handlers import HANDLERS_LOCK, DispatcherRow, subscribe
from receiver.ledger.runs.model import (
    Attempt,
    Outcome,
    Policy,
    RetryBudget,
    RunId,
    interrupted,
    not_started,
)
from receiver.ledger.runs.transitions import Transitions, follow_clock_back
from receiver.ledger.store import Store
from receiver.logs import log
from receiver.protocol.jsontext import dumps
from receiver.util.clock import Clock

DISPATCHERS_TOPIC = "dispatchers"  # announced when a dispatcher's handlers or its lock change
TAKEOVER = 10.0
_CRASHED = "Interrupted: the process ended, or lost the ledger, during this attempt"


class _RunningRow(Struct):
    task_number: int
    seq: int
    handler: str
    attempt: int
    used: int
    extra: int
    max_attempts: int
    at_most_once: int
    interruptions: int
    isolated: int
    task_key: str
    source: str
    task_id: str | None
    kind: str
    update_id: str


class Review(Struct, frozen=True, kw_only=True):
    is_registered: bool  # whether others can see that this process is alive
    # The handlers that this process leaves to others. On SQLite, a handler is run by the oldest
    # live dispatcher that has it. On PostgreSQL, each replica runs all of its own.
    run_by_others: list[Policy]
    has_replicas: bool  # which would take over our attempts if we lost our connection
    awaits_takeover: bool  # a dispatcher that has attempts is missing, but may still come back
    is_in_doubt: bool  # a connection that we have lost may have committed since the last review


class Dispatchers(Store):
    def __init__(self, db: Database, clock: Clock) -> None:
        super().__init__(db, clock)
        self.owner = secrets.randbits(62)  # names this process in the runs that it has claimed
        self.lock_number: int | None = None  # as the ledger has it
        self._former_locks: set[int] = set()  # which the server may not have freed yet
        self._missing_since: dict[int, float] = {}  # by the lock that we first missed then
        self._lock_file = ExitStack()
        self._checked_at: float | None = None  # by the wall clock

    @property
    def is_lost(self) -> bool:
        """Whether the lock in this process's row is gone, with its connection."""
        return self.lock_number is not None and self.lock_number != self._db.owner

    async def register(self, policies: Sequence[Policy], in_process: bool, app: str | None) -> None:
        """Store this process's lock and handlers. With `app`, they become that app's too."""
        lock_number = await self._db.register_owner()
        if self._db.shared and self.lock_number is None:
            with suppress(OSError):  # without the file, a successor only waits longer
                self._lock_file.close()
                path = _lock_path(self.owner)
                self._lock_file.enter_context(closing(FileLock(path))).acquire()
                self._lock_file.callback(path.unlink, missing_ok=True)

        async def work(tx: Transaction) -> list[str]:
            await tx.lock([HANDLERS_LOCK])
            await tx.run(
                "put_dispatcher",
                owner=self.owner,
                lock_number=lock_number,
                subscriptions=dumps(policies),
                in_process=int(in_process),
            )
            tx.announce(DISPATCHERS_TOPIC, here=False)
            return [] if app is None else await subscribe(tx, app, policies)

        for name in await self._db.write(work):
            log.warning("dispatcher.retired", handler=name, app=app)
        if self.lock_number is not None and self.lock_number != lock_number:
            self._former_locks.add(self.lock_number)
            self._missing_since.clear()  # the others may have been cut off too, and need time
        self.lock_number = lock_number

    async def leave(self) -> None:
        """Say that no handler of this process is running any more, so that nobody waits for it."""
        with self._lock_file, suppress(LedgerUnavailable):
            if self._db.shared and self.lock_number is not None and not self.is_lost:
                await self._db.write(lambda tx: tx.run("end_dispatcher", owner=self.owner))

    async def review(self) -> Review:
        """Count the attempts of dead dispatchers as interrupted, and follow a clock set back."""

        async def read(tx: Transaction) -> tuple[list[DispatcherRow], list[int]]:
            return await tx.fetch(DispatcherRow, "dispatchers"), await tx.values("running_owners")

        rows, busy = await self._db.read(read)
        locks = {row.lock_number for row in rows if row.lock_number is not None}
        live = await self._db.live_owners(locks | self._former_locks)

        now, patience = time.monotonic(), TAKEOVER if self._db.shared else 0
        self._missing_since = {lock: self._missing_since.get(lock, now) for lock in locks - live}
        awaited = {lock for lock, since in self._missing_since.items() if now - since < patience}
        awaited -= {
            row.lock_number for row in rows if row.lock_number in awaited and _has_died(row)
        }
        by_owner = {row.owner: row for row in rows}
        ours = by_owner.pop(self.owner, None)
        others = {key: row for key, row in by_owner.items() if row.lock_number in live | awaited}
        for owner in {*busy, *by_owner} - {*others, self.owner}:
            await self._recover(owner, by_owner.get(owner))
        await self._follow_clock()
        is_in_doubt = bool(self._former_locks)
        self._former_locks &= live

        joined = ours.joined if ours and not self._db.shared else 0
        older = [row for row in others.values() if row.joined < joined]
        return Review(
            is_registered=ours is not None and ours.lock_number in live,
            run_by_others=[policy for row in older for policy in row.policies],
            has_replicas=self._db.shared and bool(others),
            awaits_takeover=any(
                others[each].lock_number in awaited for each in others.keys() & busy
            ),
            is_in_doubt=is_in_doubt,
        )

    async def settle(self, under_way: Collection[Attempt]) -> list[Attempt]:
        """Compare our attempts with the ledger's. Returns those that others have taken over.

        A claim can be committed although we got an error. Nobody runs its attempts, so their
        start is undone.
        """
        ours = {(attempt.run, attempt.number): attempt for attempt in under_way}

        async def work(tx: Transaction) -> list[Attempt]:
            stored = {(each.run, each.number): each for each in await _attempts(tx, self.owner)}
            runs = Transitions(tx, self._clock.now())
            if unknown := stored.keys() - ours.keys():
                await runs.finish([not_started(stored[key], runs.now) for key in unknown])
                await runs.close()
            return [ours[key] for key in ours.keys() - stored.keys()]

        return await self._db.write(work)

    async def _recover(self, owner: int, dead: DispatcherRow | None) -> None:
        async def work(tx: Transaction) -> list[Outcome]:
            attempts = await _attempts(tx, owner, dead.policies if dead else ())
            rows = {row.owner: row for row in await tx.fetch(DispatcherRow, "dispatchers")}
            if rows.get(owner) != dead:  # it has come back, or another replica was first
                return []
            runs = Transitions(tx, self._clock.now())
            in_process = dead is None or bool(dead.in_process)
            outcomes = [
                interrupted(attempt, _CRASHED, runs.now, handler_process=in_process)
                for attempt in attempts
            ]
            await runs.finish(outcomes)
            await tx.run("remove_dispatcher", owner=owner)
            await runs.close()
            return outcomes

        for outcome in await self._db.write(work):
            log.warning("run.interrupted", run=str(outcome.attempt.run), state=outcome.state.value)
        if dead and self._db.shared and _has_died(dead):
            with suppress(OSError):
                _lock_path(owner).unlink()

    async def _follow_clock(self) -> None:
        # At the first review too, since the clock may have gone back before this start.
        if self._checked_at is None or self._clock.now() < self._checked_at:
            await self._db.write(lambda tx: follow_clock_back(tx, self._clock.now()))
        self._checked_at = self._clock.now()


def _lock_path(owner: int) -> Path:
    return Path(tempfile.gettempdir(), f"a2a-receiver-{owner}.lock")


def _has_died(row: DispatcherRow) -> bool:
    """Whether this dispatcher ran on this machine, and its process has certainly ended."""
    with suppress(OSError):
        if (path := _lock_path(row.owner)).exists():
            with closing(FileLock(path)) as lock:
                return lock.acquire(shared=True)
    return False


async def _attempts(tx: Transaction, owner: int, policies: Sequence[Policy] = ()) -> list[Attempt]:
    """One dispatcher's attempts, with their tasks and the dispatchers' rows locked."""
    rows = await tx.fetch(_RunningRow, "attempts_of_owner", owner=owner)
    await tx.lock({HANDLERS_LOCK, *(row.task_key for row in rows)})
    backoffs = {policy.name: policy.backoff for policy in policies}
    return [
        Attempt(
            run=RunId(row.task_number, row.seq, row.handler),
            number=row.attempt,
            owner=owner,
            budget=RetryBudget(
                used=row.used,
                free=bool(row.extra),
                max_attempts=row.max_attempts,
                at_most_once=bool(row.at_most_once),
                backoff=backoffs.get(row.handler, 1.0),
                interruptions=row.interruptions,
            ),
            task_key=row.task_key,
            source=row.source,
            task_id=row.task_id,
            kind=row.kind,
            update_id=row.update_id,
            isolated=bool(row.isolated),
        )
        # Read again under the locks, since an outcome may have been stored meanwhile.
        for row in await tx.fetch(_RunningRow, "attempts_of_owner", owner=owner)
    ]
