"""The guard's store: for each key, what became of the try that took it."""

import asyncio
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from receiver.db.database import Database, Schema
from receiver.db.opening import open_database
from receiver.errors import LedgerUnavailable
from receiver.logs import log
from receiver.util.background import cancel_and_wait
from receiver.util.clock import Clock

SCHEMA = Schema("a2a_guard", 0x41324147, Path(__file__).with_name("migrations"))  # "A2AG"
# On PostgreSQL, an owner's lock also ends with its connection, while its agent works on. It has
# this many seconds to come back under a new lock, before it counts as dead.
TAKEOVER = 10.0
_LONGEST_CALL = 86400.0  # `keep` counts from the answer, so a call's key gets this much more
_UPKEEP_INTERVAL = 0.5
_PRUNE_INTERVAL = 60.0
_PRUNED_AT_ONCE = 1000

# `failed`: the agent's work has stopped. `unknown`: it may be going on. `refused` is never stored.
State = Literal["calling", "answered", "refused", "failed", "unknown"]


class Outcome(Struct, frozen=True):
    state: State
    task_id: str | None = None
    answer: str | None = None


class Digests(Struct, frozen=True):
    """All that is stored of a request."""

    key: str
    content: str
    credentials: str
    message: str


class Try(Digests, frozen=True):
    """A row of guard_keys."""

    attempt: int
    owner: int
    taken_at: float
    state: State = "calling"
    task_id: str | None = None
    answer: str | None = None


class Keys:
    """It opens at its first use, and closes with `close` or with its event loop.

    Every method but `settle` raises `LedgerUnavailable` while the database is down.
    """

    def __init__(self, location: str, keep: float) -> None:
        self.clock = Clock()
        self._location = location
        self._keep = keep
        self._opening: asyncio.Task[Database] | None = None
        self._upkeep: asyncio.Task[None] | None = None
        self._calling: dict[int, str] = {}  # the keys of this process's tries, by attempt
        self._unsaved: dict[Try, Outcome] = {}
        self._missing_since: dict[tuple[int, int], float] = {}  # by our owner and the missing one

    async def open(self) -> Database:
        opening = self._opening = self._opening or asyncio.create_task(self._open())
        return await asyncio.shield(opening)

    async def close(self) -> None:
        if self._opening:
            await asyncio.wait([self._opening])
        if self._upkeep:
            await cancel_and_wait(self._upkeep)

    async def find(self, key: str, if_dead: State) -> Try | None:
        """The try that holds the key. If its process died while calling, its state is `if_dead`."""
        rows = await (await self.open()).fetch(Try, "guard_key", key=key, now=self.clock.now())
        if rows and rows[0].state == "calling" and await self._is_dead(rows[0]):
            return replace(rows[0], state=if_dead)
        return rows[0] if rows else None

    async def _is_dead(self, held: Try) -> bool:
        database = await self.open()
        if held.attempt in self._calling or await database.live_owners([held.owner]):
            return False
        # An outage gives us a new owner too, so the time starts again when the database is back.
        owners, now = (await database.register_owner(), held.owner), self.clock.now()
        return not database.shared or now - self._missing_since.setdefault(owners, now) >= TAKEOVER

    async def is_claimed(self, task_id: str, held: Try) -> bool:
        """Whether another key leads to this task."""
        database = await self.open()
        return bool(await database.values("guard_other_key", task_id=task_id, key=held.key))

    async def take(self, digests: Digests, *, replaces: Try | None) -> Try | None:
        """Start a try, which the caller must `settle`. None if another request was quicker."""
        owner, now = await (await self.open()).register_owner(), self.clock.now()
        mine = Try(**asdict(digests), attempt=secrets.randbits(62), owner=owner, taken_at=now)
        self._calling[mine.attempt] = mine.key
        try:
            if await self._change(
                "guard_take",
                **asdict(mine),
                expires_at=now + self._keep + _LONGEST_CALL,
                old_attempt=replaces and replaces.attempt,
                old_owner=replaces and replaces.owner,
            ):
                return mine
        except BaseException:
            self._unsaved[mine] = Outcome("refused")  # it may have been committed
            raise
        del self._calling[mine.attempt]
        return None

    async def settle(self, held: Try, outcome: Outcome) -> None:
        """Record how a try ended. If the database is down, that is done once it is back."""
        try:
            await self._save(held, outcome)
        except BaseException as error:
            self._unsaved[held] = outcome
            if not isinstance(error, LedgerUnavailable):
                raise

    async def _save(self, held: Try, outcome: Outcome) -> None:
        statement = "guard_release" if outcome.state == "refused" else "guard_settle"
        names = asdict(outcome) | {"expires_at": self.clock.now() + self._keep}
        await self._change(statement, key=held.key, attempt=held.attempt, **names)
        self._calling.pop(held.attempt, None)

    async def _change(self, statement: str, **names: object) -> int:
        return await (await self.open()).write(lambda tx: tx.change(statement, **names))

    async def _open(self) -> Database:
        try:
            database = await open_database(self._location, SCHEMA)
        except BaseException:
            self._opening = None
            raise
        self._upkeep = asyncio.create_task(self._keep_up(database), name="receiver.guard")
        return database

    async def _keep_up(self, database: Database) -> None:
        """Being a task, it also closes the database under a server that has no lifespan."""
        prune_at = 0.0
        try:
            while True:
                await asyncio.sleep(_UPKEEP_INTERVAL)
                try:
                    await self._catch_up(database)
                    if self.clock.now() >= prune_at and await self._prune():
                        prune_at = self.clock.now() + min(self._keep, _PRUNE_INTERVAL)
                except LedgerUnavailable:
                    continue
                except Exception as error:
                    log.error("guard.upkeep_failed", cause=error)
        finally:
            with suppress(LedgerUnavailable):
                await self._catch_up(database)
            self._opening = self._upkeep = None
            await database.close()

    async def _catch_up(self, database: Database) -> None:
        """After an outage, store what was learnt during it, and show that our calls are alive."""
        for held, outcome in list(self._unsaved.items()):
            await self._save(held, outcome)
            del self._unsaved[held]
        # Not only after a known loss: it takes a statement to notice that a connection is dead.
        if database.shared and self._calling:
            tries = [(key, attempt) for attempt, key in self._calling.items()]
            await self._change("guard_reclaim", owner=await database.register_owner(), tries=tries)

    async def _prune(self) -> bool:
        """Returns whether no expired key is left."""
        pruned = await self._change("guard_prune", now=self.clock.now(), most=_PRUNED_AT_ONCE)
        return pruned < _PRUNED_AT_ONCE
