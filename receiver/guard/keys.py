"""The guard's store: for each key, what became of the try that took it."""

import asyncio
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.database import Database, Schema
from receiver.db.opening import open_database
from receiver.errors import LedgerUnavailable
from receiver.logs import log
from receiver.settings.values import is_postgres
from receiver.util.clock import Clock

SCHEMA = Schema("a2a_guard", 0x41324147, Path(__file__).with_name("migrations"))  # "A2AG"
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
        self.is_shared = is_postgres(location)
        self._location = location
        self._keep = keep
        self._opening: asyncio.Task[Database] | None = None
        self._upkeep: asyncio.Task[None] | None = None
        self._calling: dict[int, Try] = {}  # this process's tries, by attempt
        self._unsaved: dict[Try, Outcome] = {}

    async def open(self) -> Database:
        opening = self._opening = self._opening or asyncio.create_task(self._open())
        return await asyncio.shield(opening)

    async def close(self) -> None:
        if self._opening:
            await asyncio.wait([self._opening])
        if self._upkeep:
            self._upkeep.cancel()
            await asyncio.wait([self._upkeep])

    async def find(self, key: str) -> Try | None:
        rows = await (await self.open()).fetch(Try, "guard_key", key=key, now=self.clock.now())
        return rows[0] if rows else None

    async def is_alive(self, held: Try) -> bool:
        """Whether a process is still waiting for the agent's answer to this try."""
        database = await self.open()
        return held.attempt in self._calling or bool(await database.live_owners([held.owner]))

    async def is_claimed(self, task_id: str, held: Try) -> bool:
        """Whether another key leads to this task."""
        database = await self.open()
        return bool(await database.values("guard_other_key", task_id=task_id, key=held.key))

    async def give_up(self, held: Try, state: State) -> None:
        """End a try whose owner has died, unless the owner has come back or recorded it since."""
        names = {"key": held.key, "owner": held.owner, "state": state}
        await (await self.open()).write(lambda tx: tx.change("guard_give_up", **names))

    async def take(self, digests: Digests, *, replaces: Try | None) -> Try | None:
        """Start a try, which the caller must `settle`. None if another request was quicker."""
        database, now = await self.open(), self.clock.now()
        names: dict[str, Any] = {name: getattr(digests, name) for name in Digests.__struct_fields__}
        names |= {"attempt": secrets.randbits(62), "owner": await database.register_owner()}
        mine = self._calling[names["attempt"]] = Try(**names, taken_at=now)
        names |= {"now": now, "expires_at": now + self._keep}
        names["replaces"] = replaces and replaces.attempt
        try:
            if await database.write(lambda tx: tx.change("guard_take", **names)):
                return mine
        except BaseException:
            self._unsaved[mine] = Outcome("refused")  # it may have been committed
            raise
        del self._calling[mine.attempt]
        return None

    async def settle(self, held: Try, outcome: Outcome) -> None:
        """Record how a try ended. If the database is down, that is done once it is back."""
        try:
            await self._save(await self.open(), held, outcome)
        except BaseException as error:
            self._unsaved[held] = outcome
            if not isinstance(error, LedgerUnavailable):
                raise

    async def _save(self, database: Database, held: Try, outcome: Outcome) -> None:
        await database.write(
            lambda tx: tx.change(
                "guard_release" if outcome.state == "refused" else "guard_settle",
                key=held.key,
                attempt=held.attempt,
                state=outcome.state,
                task_id=outcome.task_id,
                answer=outcome.answer,
                expires_at=self.clock.now() + self._keep,
            )
        )
        self._calling.pop(held.attempt, None)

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
                    if self.clock.now() >= prune_at and await self._prune(database):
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
            await self._save(database, held, outcome)
            del self._unsaved[held]
        if self._calling:
            owner = await database.register_owner()
            if stale := [each for each in self._calling.values() if each.owner != owner]:
                tries = [(each.key, each.attempt) for each in stale]
                await database.write(
                    lambda tx: tx.change("guard_reclaim", owner=owner, tries=tries)
                )
                for each in stale:
                    if each.attempt in self._calling:
                        self._calling[each.attempt] = replace(each, owner=owner)

    async def _prune(self, database: Database) -> bool:
        """Returns whether no expired key is left."""
        names = {"now": self.clock.now(), "most": _PRUNED_AT_ONCE}
        return await database.write(lambda tx: tx.change("guard_prune", **names)) < _PRUNED_AT_ONCE
