"""The dispatchers of a ledger: their handlers, and recovering the attempts of dead ones."""

from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from receiver.db.database import Transaction
from receiver.ledger.runs.model import (
    Attempt,
    Outcome,
    Policy,
    RetryBudget,
    RunId,
    interrupted,
    not_started,
)
from receiver.ledger.runs.outcomes import store_outcomes
from receiver.ledger.runs.scheduling import reorder
from receiver.ledger.runs.subscribers import read_policies, read_subscribers
from receiver.ledger.store import Store
from receiver.protocol.jsontext import dumps

# Announced when a dispatcher's handlers change, and when this process loses its owner number.
DISPATCHERS_TOPIC = "dispatchers"
_CRASHED = "Interrupted: the process ended, or lost the ledger, during this attempt"


class DispatcherRow(Struct, frozen=True):
    owner: int
    subscriptions: str
    joined: int
    announced: int
    in_process: int

    @property
    def policies(self) -> tuple[Policy, ...]:
        return read_policies(self.subscriptions)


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
    alive: list[DispatcherRow]
    recovered: list[Outcome]


class Dispatchers(Store):
    @property
    def owner(self) -> int | None:
        """This process's number as a dispatcher. None before `register`, and once it is lost."""
        return self._db.owner

    @property
    def share_handlers(self) -> bool:
        """Whether several dispatchers run one handler side by side, as on PostgreSQL."""
        return self._db.shared

    async def register(self, policies: Sequence[Policy], *, in_process: bool) -> int:
        """Store this process's handlers, in place of its earlier ones. Returns `owner`."""
        owner = await self._db.register_owner()

        async def work(tx: Transaction) -> None:
            await tx.run(
                "announce_dispatcher",
                owner=owner,
                subscriptions=dumps(policies),
                in_process=int(in_process),
            )
            tx.announce(DISPATCHERS_TOPIC, here=False)

        await self._db.write(work)
        return owner

    async def review(self, former_owners: Collection[int] = ()) -> Review:
        """Find the dead dispatchers, and count their attempts as interrupted.

        `former_owners` are the numbers that this process had before it lost its connection.
        """

        async def read(tx: Transaction) -> tuple[list[DispatcherRow], list[int]]:
            return await tx.fetch(DispatcherRow, "dispatchers"), await tx.values("running_owners")

        rows, busy = await self._db.read(read)
        # Asked last: an owner that was in the ledger before, and has no lock now, is dead for good.
        live = await self._db.live_owners({*busy, *(row.owner for row in rows)})
        alive = [row for row in rows if row.owner in live]
        by_owner = {row.owner: row for row in rows}
        recovered = []
        for owner in set(busy) - live:
            row = by_owner.get(owner)
            crashed = owner not in former_owners and (row is None or bool(row.in_process))
            recovered += await self._recover(owner, row.policies if row else (), crashed)
        for row in rows:
            if row.owner not in live:
                await self._retire(row, alive)
        return Review(alive=alive, recovered=recovered)

    async def give_back(self, owner: int, under_way: Collection[RunId]) -> None:
        """Undo the start of this process's attempts that are not `under_way`.

        A claim can be committed although its caller got an error, and then nobody runs them.
        """
        now = self._clock.now()

        def outcome(attempt: Attempt) -> Outcome | None:
            return None if attempt.run in under_way else not_started(attempt, now)

        await self._end_attempts(owner, (), outcome)

    async def _recover(
        self, owner: int, policies: Sequence[Policy], handler_process: bool
    ) -> list[Outcome]:
        def outcome(attempt: Attempt) -> Outcome:
            now = self._clock.now()
            return interrupted(attempt, _CRASHED, now, handler_process=handler_process)

        return await self._end_attempts(owner, policies, outcome)

    async def _end_attempts(
        self,
        owner: int,
        policies: Sequence[Policy],
        outcome_of: Callable[[Attempt], Outcome | None],
    ) -> list[Outcome]:
        now = self._clock.now()
        backoffs = {policy.name: policy.backoff for policy in policies}

        async def work(tx: Transaction) -> list[Outcome]:
            rows = await tx.fetch(_RunningRow, "attempts_of_owner", owner=owner)
            await tx.lock({row.task_key for row in rows})
            # Read again under the locks, since another replica may have been first.
            rows = await tx.fetch(_RunningRow, "attempts_of_owner", owner=owner)
            attempts = [_attempt(row, owner, backoffs.get(row.handler, 1.0)) for row in rows]
            outcomes = [outcome for outcome in map(outcome_of, attempts) if outcome]
            subscribers = await read_subscribers(tx)
            stored = await store_outcomes(tx, outcomes, subscribers, now)
            await reorder(tx, stored.queues, now, stored.new_runs, stored.totals)
            return outcomes

        return await self._db.write(work)

    async def _retire(self, dead: DispatcherRow, alive: Sequence[DispatcherRow]) -> None:
        """Forget a dead dispatcher's handlers once newer code is running.

        While only older code is running, the dead one may just be restarting. Its own handlers
        then keep getting runs, so that they miss no update.
        """
        is_replaced = any(row.announced >= dead.announced for row in alive)
        running = {policy.name for row in alive for policy in row.policies}
        kept = [] if is_replaced else [each for each in dead.policies if each.name not in running]
        if not kept:
            await self._db.write(lambda tx: tx.run("remove_dispatcher", owner=dead.owner))
        elif len(kept) < len(dead.policies):
            await self._db.write(
                lambda tx: tx.run("shrink_dispatcher", owner=dead.owner, subscriptions=dumps(kept))
            )


def _attempt(row: _RunningRow, owner: int, backoff: float) -> Attempt:
    return Attempt(
        run=RunId(row.task_number, row.seq, row.handler),
        number=row.attempt,
        owner=owner,
        budget=RetryBudget(
            used=row.used,
            free=bool(row.extra),
            max_attempts=row.max_attempts,
            at_most_once=bool(row.at_most_once),
            backoff=backoff,
            interruptions=row.interruptions,
        ),
        task_key=row.task_key,
        source=row.source,
        task_id=row.task_id,
        kind=row.kind,
        update_id=row.update_id,
        isolated=bool(row.isolated),
    )
