"""When a task's agent is asked next, and whether an ending's runs wait for the task's result."""

from receiver.dedupe import Changes
from receiver.ledger.deliveries.entries import Entry
from receiver.protocol.events import ArtifactEvent, Snapshot, StatusEvent
from receiver.protocol.model import TERMINAL, State

# Once a late artifact has come, the wait goes on for this many seconds, in case there are more.
AFTER_LATE_ARTIFACT = 0.1


def next_check(entry: Entry, changes: Changes, planned: float | None, now: float) -> float:
    """When to ask about an unfinished task that has a new update."""
    when_quiet = now + entry.rules.first_check
    if planned is None:
        planned = when_quiet
    if entry.is_pushed:
        return now if changes.skips_generations or planned <= now else when_quiet
    if entry.streamed and not isinstance(entry.event, Snapshot):
        return when_quiet
    return min(planned, when_quiet)  # quick polling goes on


def must_fetch_ending(entry: Entry, changes: Changes, created_at: float) -> bool:
    """Whether the task that this delivery ends may lack something that its agent has."""
    event = entry.event
    if entry.is_fetched:
        return entry.streamed and not isinstance(event, Snapshot) and changes.state.needs_refetch
    if changes.state.needs_refetch or changes.skips_generations:
        return True
    # A snapshot brings the artifacts itself, and a replay misses nothing of its files.
    if not isinstance(event, StatusEvent) or entry.replay is not None:
        return False
    # Pushes get lost and reordered, and only generations would show that.
    return not event.generation or created_at < entry.rules.listening_since


def is_final_answer(entry: Entry) -> bool:
    """Whether the agent tells here how the task ended, so that no run need wait."""
    event = entry.event
    return isinstance(event, Snapshot) and entry.is_fetched and event.status.state in TERMINAL


def awaits_artifacts(entry: Entry, changes: Changes) -> bool:
    """E1 of docs/identity.md: whether this ending may have overtaken the task's result."""
    event, state = entry.event, changes.state
    if entry.is_fetched or entry.replay is not None:
        return False
    if not (isinstance(event, StatusEvent) and event.status.state is State.COMPLETED):
        return False
    message = event.status.message
    has_result = state.has_artifacts or (message is not None and bool(message.parts))
    return not has_result or state.unfinished_artifacts > 0 or changes.skips_generations


def completes_result(changes: Changes) -> bool:
    """Whether the delivery brings an artifact, and leaves none unfinished."""
    has_artifact = any(isinstance(update.event, ArtifactEvent) for update in changes.updates)
    return has_artifact and not changes.state.unfinished_artifacts
