"""A task's deliveries put through the duplicate rules, without a database."""

from hypothesis import settings

from receiver.dedupe import Delivery, Known, decide
from receiver.dedupe.keys import identify
from receiver.dedupe.state import TaskState
from receiver.protocol.assembly import ArtifactAssembly
from receiver.protocol.decode import decode
from receiver.protocol.events import ArtifactEvent, MessageEvent, StatusEvent
from tests.support import artifact, encode, message, snapshot, status

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


class Assembly:
    def __init__(self):
        self.status, self._by_id = None, {}

    def add(self, event, replaces):
        if isinstance(event, StatusEvent):
            self.status = event.status
        elif isinstance(event, ArtifactEvent):
            name = event.artifact.id
            self._by_id.setdefault(name, ArtifactAssembly(name)).add(event, replaces)

    def artifacts(self):
        return [each.artifact() for each in self._by_id.values()]


class Story:
    def __init__(self, *payloads, **options):
        self.known = Known(TaskState(), {}, complete=True)
        self.assembly = Assembly()
        self.updates = []
        for payload in payloads:
            self.hear(payload, **options)

    def hear(self, payload, **options):
        event = decode(encode(payload))
        changes = decide(self.known, Delivery("s", event, identify("s", event), **options))
        self.known.apply(changes)
        self.updates += changes.updates
        for new in changes.updates:
            if not new.stale:
                self.assembly.add(new.event, new.replaces)
        return changes.updates

    @property
    def statuses(self):
        return [
            f"{new.event.status.state}{'-' * new.stale}{'?' * new.ambiguous}"
            for new in self.updates
            if isinstance(new.event, StatusEvent)
        ]

    @property
    def messages(self):
        return [n.event.message.text for n in self.updates if isinstance(n.event, MessageEvent)]

    @property
    def text(self):
        return "|".join(each.text for each in self.assembly.artifacts())


def chunk(text, **fields):
    return artifact(text=text, append=True, **fields)


def whole(*texts, state="working", at=1, **fields):
    task = snapshot(state=state, at=at, **fields)
    task["task"]["artifacts"] = [{"artifactId": "a", "parts": [{"text": t} for t in texts]}]
    return task


def bare(state, **fields):
    return status(state=state, **fields)


def said(*texts):
    return [message(text, text, role="ROLE_USER")["message"] for text in texts]
