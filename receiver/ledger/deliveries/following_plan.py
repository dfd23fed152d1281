"""When to ask a task's agent next, given what a delivery has added."""

from msgspec import Struct

from receiver.dedupe import Changes
from receiver.ledger.deliveries.entries import Entry
from receiver.protocol.events import Snapshot, StatusEvent
from receiver.protocol.model import TERMINAL


class FollowingPlan(Struct, frozen=True, kw_only=True):
    reconcile_at: float | None  # when to ask the agent next. None: never
    reconciles: int  # how often it was asked since the last new update
    hold: float = 0  # seconds for which a new status's runs wait for the agent's answer
    release: bool = False  # whether the runs that wait for that answer may start now


def plan_following(
    entry: Entry,
    changes: Changes,
    *,
    reconcile_at: float | None,
    reconciles: int,
    created_at: float,
    just_ended: bool,
    now: float,
) -> FollowingPlan:
    """`reconcile_at` and `reconciles` are the task's values before the delivery.

    `created_at` is infinite for a task that has no row yet.
    """
    delivery, state, rules = entry.delivery, changes.state, entry.reconciling
    event = delivery.event
    is_snapshot = isinstance(event, Snapshot)
    release = delivery.is_fetched and isinstance(event, Snapshot) and event.status.state in TERMINAL
    hold = 0.0
    if just_ended or release:
        reconcile_at = None
    if rules is not None and changes.updates and event.task_id is not None:
        reconciles = 0
        if not state.ended:
            planned = now + rules.after if reconcile_at is None else reconcile_at
            if delivery.is_pushed and (changes.skips_generations or planned <= now):
                reconcile_at = now
            elif delivery.is_fetched and (is_snapshot or not delivery.streamed):
                reconcile_at = min(planned, now + rules.after)  # quick polling goes on
            else:
                reconcile_at = now + rules.after
        elif just_ended and delivery.is_pushed:
            # Pushes get lost and reordered, and only generations would show that. A snapshot
            # brings the artifacts itself, and a replay misses nothing of its files.
            may_lack_artifacts = (
                isinstance(event, StatusEvent)
                and delivery.replay is None
                and (not event.generation or created_at < rules.listening_since)
            )
            if state.needs_refetch or may_lack_artifacts or changes.skips_generations:
                reconcile_at, hold = now, rules.hold
        elif just_ended and delivery.streamed and not is_snapshot and state.needs_refetch:
            reconcile_at, hold = now, rules.hold
    return FollowingPlan(
        reconcile_at=reconcile_at, reconciles=reconciles, hold=hold, release=release
    )
