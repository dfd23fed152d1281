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
    pushed = delivery.is_pushed  # an agent's answer never makes us ask again at once
    release = not pushed and isinstance(event, Snapshot) and event.status.state in TERMINAL
    hold = 0.0
    if just_ended:
        reconcile_at = None
    if rules is not None and changes.updates and event.task_id is not None:
        reconciles = 0
        if not state.ended:
            overdue = reconcile_at is not None and reconcile_at <= now
            at_once = pushed and (changes.skips_generations or overdue)
            reconcile_at = now if at_once else now + rules.after
        elif just_ended and pushed:
            # A snapshot brings the artifacts itself, and a replay misses nothing of its files.
            lacks_artifacts = isinstance(event, StatusEvent) and delivery.replay is None
            if state.needs_refetch or (lacks_artifacts and created_at < rules.listening_since):
                reconcile_at, hold = now, rules.hold
            elif changes.skips_generations:
                reconcile_at = now
    return FollowingPlan(
        reconcile_at=reconcile_at, reconciles=reconciles, hold=hold, release=release
    )
