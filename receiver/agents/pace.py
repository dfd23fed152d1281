"""How often an agent is called: the wait between a task's polls, and the pause after failures.

A task's quiet time is the sum of the waits since its last new update. No clock is read for it, so
setting the clock changes no task's pace.
"""

from receiver.ledger.tasks.following import QUICKEST_POLL, FollowedTask, Turn
from receiver.settings import Settings
from receiver.util.clock import Clock

# Where polling stands in for a stream that the agent offers, it stays this quick for a while.
_IN_PLACE_OF_STREAM, _IN_PLACE_OF_STREAM_FOR = 1.0, 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0


class Backoff:
    """A pause in calls, which doubles for as long as they fail."""

    def __init__(self, clock: Clock) -> None:
        self.failures = 0  # calls in a row
        self.retry_at = 0.0  # the time that the agent itself has named
        self._clock = clock
        self._length = 0.0
        self._since = self._until = 0.0

    @property
    def until(self) -> float:
        """When the pause ends, or 0. A clock that is set back ends it too."""
        return self._until if self._since <= self._clock.now() < self._until else 0

    def pause(self, at_least: float = 0) -> bool:
        """False: there is a pause already, so the calls that fail together count once."""
        now, is_new = self._clock.now(), not self.until
        if is_new:
            self._length = min(max(2 * self._length, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._since, self._until = now, now + self._length
        if at_least:
            self.retry_at = self._until = max(self._until, now + at_least)
        return is_new

    def reset(self) -> None:
        self.failures, self._length = 0, 0.0


def quiet_so_far(task: FollowedTask) -> float:
    return (task.quiet_for or 0.0) if task.reconciles else 0.0


def slow_turn(task: FollowedTask, quiet: float, settings: Settings) -> Turn:
    """For a task whose updates come by themselves, in case its stream or its agent has hung."""
    quiet = max(quiet, settings.first_check)
    wait = max(quiet / 5, settings.first_check if task.is_working else settings.reconcile_after)
    return turn_after(min(wait, settings.reconcile_max), quiet)


def quick_turn(
    task: FollowedTask, quiet: float, settings: Settings, *, in_place_of_stream: bool = False
) -> Turn:
    """For a task whose updates come only by asking: after a fifth of its quiet time."""
    # A task that waits for a reply seldom moves without one, and a reply restarts the count.
    longest = settings.reconcile_after if task.is_working else settings.reconcile_max
    if in_place_of_stream and task.is_working and quiet < _IN_PLACE_OF_STREAM_FOR:
        longest = min(longest, _IN_PLACE_OF_STREAM)
    return turn_after(min(max(quiet / 5, QUICKEST_POLL), longest), quiet)


def turn_after_failure(quiet: float, settings: Settings) -> Turn:
    """For a task whose fetch has failed: after all of its quiet time, which doubles the wait."""
    return turn_after(min(max(quiet, 2 * QUICKEST_POLL), settings.reconcile_after), quiet)


def turn_after_ending(waited: float) -> Turn:
    """An ended task that lacks its result is fetched again after a quarter of `waited`."""
    return Turn(wait=max(QUICKEST_POLL, waited / 4), quiet_for=0)


def turn_after(wait: float, quiet: float) -> Turn:
    return Turn(wait=wait, quiet_for=quiet + wait)
