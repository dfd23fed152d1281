"""G1: once two different events of a task share a generation, its generations say nothing."""

from msgspec.structs import replace

from receiver.dedupe.changes import Changes, Delivery
from receiver.dedupe.keys import ExportKey, identify
from receiver.dedupe.state import GenerationUse, Seen
from receiver.protocol.events import MessageEvent, Snapshot


def without_shared_generation(changes: Changes, delivery: Delivery) -> Delivery:
    """The delivery as it is, or without its generation if the task's generations say nothing."""
    event, versions, state = delivery.event, delivery.versions, changes.state
    assert versions.generation_key and not isinstance(event, MessageEvent)
    if ExportKey.parse(delivery.sender_key):
        return delivery  # the updates that one snapshot gave are exported with its generation
    if not state.ignores_generations:
        # Two snapshots of one moment may differ in what they leave out, but not in their state.
        content = event.status.state.value if isinstance(event, Snapshot) else versions.content
        first = changes.fact(versions.generation_key, GenerationUse) or GenerationUse(content)
        changes.facts[versions.generation_key] = first
        if first.content == content:
            return delivery
        state.ignores_generations = True
        state.needs_refetch |= state.has_artifacts  # a repeated chunk may have been dropped

    event = replace(event, generation=0, corrections=None)
    plain = identify(delivery.source, event)
    key, plain_key = versions.update_key, plain.update_key
    changes.need([key, *plain.likely_keys()])
    if (earlier := changes.fact(key, Seen)) and not changes.fact(plain_key, Seen):
        changes.facts[plain_key] = replace(earlier, count=0)  # it came while generations counted
    # Arrivals go on being counted under the body's own digest.
    return replace(delivery, event=event, versions=replace(plain, content=versions.content))
