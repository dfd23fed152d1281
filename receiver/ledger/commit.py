"""The transaction that the writer runs: store outcomes, record deliveries, start attempts."""

from collections import Counter
from collections.abc import Sequence

from receiver.db.database import Transaction
from receiver.ledger.counts import count
from receiver.ledger.deliveries.batch import Recording
from receiver.ledger.deliveries.entries import Entry, Invalid, Receipt
from receiver.ledger.runs.model import RUNS_TOPIC, Outcome, Policy
from receiver.ledger.runs.outcomes import store_outcomes
from receiver.ledger.runs.scheduling import Claim, ClaimRequest, reorder, reorder_and_claim
from receiver.ledger.runs.subscribers import read_subscribers
from receiver.ledger.runs.transitions import Transitions

Item = Entry | Invalid | Outcome


async def write_batch(
    tx: Transaction,
    items: Sequence[Item],
    request: ClaimRequest | None,
    own_policies: tuple[Policy, ...],
    now: float,
) -> tuple[Sequence[Receipt | bool], Claim | None]:
    """Returns a receipt for each delivery and a flag for each outcome, in the items' order."""
    outcomes = [item for item in items if isinstance(item, Outcome)]
    deliveries = [item for item in items if not isinstance(item, Outcome)]
    recording = Recording(deliveries, now)
    await tx.lock(recording.locks() | {outcome.attempt.task_key for outcome in outcomes})
    subscribers = await read_subscribers(tx, own_policies)

    stored = await store_outcomes(tx, outcomes, subscribers, now)
    runs = Transitions(tx, now, subscribers)
    if deliveries:
        await recording.record(tx, runs)

    changed = stored.queues | runs.queues
    new = stored.new_runs + runs.new
    claim = None
    if request:
        claim = await reorder_and_claim(tx, changed, now, new, request, subscribers)
    else:
        await reorder(tx, changed, now, new)
        if stored.queues:  # an attempt has ended, so a slot and a task are free
            tx.announce(RUNS_TOPIC)
    await count(tx, stored.totals + runs.totals + Counter(recording.totals), recording.traffic, now)

    if not deliveries:
        return stored.results, claim
    flags, receipts = iter(stored.results), iter(recording.receipts)
    return [next(flags) if isinstance(item, Outcome) else next(receipts) for item in items], claim
