"""Dispatchers: who they are, what they handle, and what the dead ones left behind."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from receiver.db.database import Database, Transaction
from receiver.ledger.runs.model import INTERRUPTED, Outcome, RetryBudget, RunId, Subscription
from receiver.ledger.runs.outcomes import finish
from receiver.ledger.runs.scheduling import schedule
from receiver.protocol.jsontext import dumps

_CRASHED = "Interrupted: the process ended, or lost the ledger, during this attempt"


async def announce(db: Database, owner: int, subscriptions: Iterable[Subscription]) -> None:
    text = dumps(list(subscriptions))
    await db.write(lambda tx: tx.run("add_dispatcher", owner=owner, subscriptions=text))


async def subscribed(tx: Transaction, own: Iterable[Subscription]) -> list[Subscription]:
    """Who gets runs: this process's handlers, and those that only a dispatcher has."""
    by_name = {each.name: each for _, text in await tx.run("dispatchers") for each in _parse(text)}
    return list((by_name | {each.name: each for each in own}).values())


async def recover(db: Database, now: float) -> list[Outcome]:
    """Count the attempts of dead dispatchers as failed, and return their outcomes."""

    async def look(tx: Transaction) -> tuple[list[int], list[Outcome]]:
        # Liveness is read last: whoever was seen before, and is not alive now, is dead for good.
        owners, running = await tx.run("dispatchers"), await tx.run("running_runs")
        alive = set(await tx.live_owners())
        outcomes = []
        for task, seq, handler, attempt, owner, key, used, extra, limit, once in running:
            if owner not in alive:
                state, used = RetryBudget(used, bool(extra), limit, bool(once)).after_failure()
                run = RunId(task, seq, handler)
                outcomes.append(
                    Outcome(run, attempt, owner, key, state, used, INTERRUPTED, _CRASHED)
                )
        return [owner for owner, _ in owners if owner not in alive], outcomes

    async def mend(tx: Transaction) -> list[Outcome]:
        await tx.lock({outcome.task_key for outcome in outcomes})
        stored = [outcome for outcome in outcomes if await finish(tx, [outcome], now)]
        await schedule(tx, {(each.run.task, each.run.handler) for each in stored}, now)
        await tx.run("remove_dispatchers", owners=dead)
        return stored

    dead, outcomes = await db.read(look)
    return await db.write(mend) if dead or outcomes else []


@lru_cache(maxsize=32)
def _parse(text: str) -> list[Subscription]:
    return msgspec.json.decode(text, type=list[Subscription])
