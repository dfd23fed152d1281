"""How long to wait before asking for a task again.

A task's quiet time is the sum of the waits since its last new update. No clock is read for it, so
setting the clock changes no task's pace.
"""

from receiver.ledger.tasks.following import FollowedTask, Turn
from receiver.settings import Settings

QUICKEST_POLL = 0.25
# Where polling stands in for a stream that the agent offers, it stays this quick for a while.
_IN_PLACE_OF_STREAM, _IN_PLACE_OF_STREAM_FOR = 1.0, 600.0


def quiet_so_far(task: FollowedTask) -> float:
    return (task.quiet_for or 0.0) if task.reconciles else 0.0


def slow_turn(quiet: float, settings: Settings) -> Turn:
    """For a task whose updates come by themselves: doubling, from `reconcile_after` on."""
    quiet = max(quiet, settings.reconcile_after)
    wait = min(quiet + settings.reconcile_after, settings.reconcile_max)
    return Turn(wait=wait, quiet_for=quiet + wait)


def quick_turn(
    task: FollowedTask,
    quiet: float,
    settings: Settings,
    *,
    in_place_of_stream: bool = False,
) -> Turn:
    """For a task whose updates come only by asking: after a fifth of its quiet time."""
    # A task that waits for a reply seldom moves without one, and a reply restarts the count.
    longest = settings.reconcile_after if task.is_working else settings.reconcile_max
    if in_place_of_stream and task.is_working and quiet < _IN_PLACE_OF_STREAM_FOR:
        longest = min(longest, _IN_PLACE_OF_STREAM)
    wait = min(max(quiet / 5, QUICKEST_POLL), longest)
    return Turn(wait=wait, quiet_for=quiet + wait)
