"""E1 of docs/identity.md: a pushed `completed` event waits for the artifacts that it overtook."""

from receiver.dedupe import Changes, Delivery
from receiver.protocol.events import ArtifactEvent, StatusEvent
from receiver.protocol.model import State

# Once a late artifact has come, the wait goes on for this many seconds, in case there are more.
SETTLE = 0.1


def awaits_artifacts(delivery: Delivery, changes: Changes) -> bool:
    """Whether the ending that this delivery brings may have overtaken the task's result."""
    event, state = delivery.event, changes.state
    if not delivery.is_pushed or delivery.replay is not None:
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
