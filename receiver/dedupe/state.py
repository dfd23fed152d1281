"""What is remembered of a task in order to recognise its duplicates.

Ledgers store `TaskState` and the facts as JSON arrays, so a new field goes last, with a default.
They hold digests and no content, since they outlive the payloads.
"""

from datetime import datetime
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.dedupe.keys import Versions, update_id
from receiver.protocol.events import Event, Single
from receiver.protocol.model import TERMINAL, Json, Message, State


class Current(Struct, frozen=True, array_like=True):
    """The task's current status."""

    state: State
    seq: int
    core: str
    full: str
    timestamp: datetime | None
    generation: int
    # From a snapshot: the position of its history's last user message. Otherwise None.
    turn: int | None
    ahead: bool = False  # a question that an agent's answer has brought, and no push has yet


class TaskState(Struct, array_like=True):
    seq: int = 0  # of the last update
    current: Current | None = None
    generation: int = 0  # the highest seen
    history: int = 0  # messages stored
    metadata: str = ""  # digest
    needs_refetch: bool = False  # a chunk was kept or dropped on a guess, or came without its first
    resumed: int = 0  # the seq of the last status with which the task went on after a question

    @property
    def ended(self) -> bool:
        return self.current is not None and self.current.state in TERMINAL


class Seen(Struct, frozen=True, array_like=True, tag="s"):
    """A version, with the last update that it gave."""

    update: str
    seq: int
    count: int = 1


class Stream(Struct, array_like=True, tag="a"):
    """An artifact. Its content is the chunks numbered from `first` up to `end`."""

    last: Seen | None = None
    previous: str = ""  # version of the last chunk
    first: int = 0
    end: int = 0
    head: int | None = None  # generation of its first chunk; None until that arrives
    whole: str = ""  # and that chunk's version
    closed: bool = False  # by `lastChunk`
    final: tuple[str, ...] = ()  # what the snapshots of the ended task have said
    brought: int = 0  # parts that snapshots have brought and no chunk has yet
    pushed: int = 0  # chunks that came as events
    top: int = 0  # highest generation of any chunk
    covered: int = 0  # generation of the last snapshot that gave all of its content

    @property
    def chunks(self) -> int:
        return self.end - self.first


class Chunk(Struct, frozen=True, array_like=True, tag="c"):
    parts: tuple[str, ...]
    append: bool
    generation: int
    replaces: bool


class SnapshotPartCount(Struct, frozen=True, array_like=True, tag="b"):
    """A part that snapshots have brought. Each time excuses one chunk with that part."""

    count: int
    pushed: int  # the stream's, at the last of those snapshots
    replay: str | None  # that it came in


class InHistory(Struct, frozen=True, array_like=True, tag="h"):
    position: int


class Arrivals(Struct, frozen=True, array_like=True, tag="n"):
    """How often an unversioned content has arrived, and how often in each recent replay."""

    count: int
    named: Seen
    replays: dict[str, int]


DedupeRecord = Seen | Stream | Chunk | SnapshotPartCount | InHistory | Arrivals
F = TypeVar("F", bound=DedupeRecord)


class Delivery(Struct, frozen=True):
    source: str
    event: Event
    versions: Versions
    sender_key: str | None = None
    replay: str | None = None  # names one replay command
    collapse: bool = False  # the source's `repeated_chunks`
    # For an agent's answer: how many updates the task had when the agent was asked.
    as_of: int | None = None
    streamed: bool = False  # an event of a stream, which is in order and repeats nothing

    @property
    def is_pushed(self) -> bool:
        """Whether it came by push or from a file, so that it may be a redelivery."""
        return self.as_of is None and not self.streamed

    @property
    def is_fetched(self) -> bool:
        """Whether it is the agent's answer to a call, or an event of the agent's stream."""
        return not self.is_pushed


class NeedsFacts(Exception):
    """`decide` wants facts that were not loaded. Load them, and decide again."""

    def __init__(self, keys: list[str]) -> None:
        self.keys = keys


class Known(Struct):
    state: TaskState
    facts: dict[str, DedupeRecord | None]  # None: looked for, and absent
    complete: bool  # whether `facts` has all that there are


class NewUpdate(Struct, frozen=True):
    id: str
    seq: int
    event: Single
    stale: bool
    ambiguous: bool
    replaces: bool


class Changes:
    """What one delivery adds. Reads see the changes made so far; `Known` is left as it was."""

    __slots__ = (
        "_known",
        "facts",
        "history",
        "metadata",
        "named",
        "skips_generations",
        "state",
        "updates",
    )

    named: Seen  # the update that the answer names

    def __init__(self, known: Known) -> None:
        self._known = known
        self.state = replace(known.state)
        self.facts: dict[str, DedupeRecord] = {}
        self.updates: list[NewUpdate] = []
        self.history: list[tuple[int, Message]] = []
        self.metadata: Json | None = None
        self.skips_generations = False  # generations were skipped

    def need(self, keys: list[str]) -> None:
        """Ask for many facts at once."""
        known = self._known
        missing = [key for key in keys if key not in known.facts and key not in self.facts]
        if missing and not known.complete:
            raise NeedsFacts(missing)

    def fact(self, key: str, kind: type[F]) -> F | None:
        known = self._known
        if key not in self.facts and key not in known.facts and not known.complete:
            raise NeedsFacts([key])
        fact = self.facts.get(key) or known.facts.get(key)
        return fact if isinstance(fact, kind) else None

    def add(
        self,
        event: Single,
        version: str,
        *,
        stale: bool = False,
        ambiguous: bool = False,
        replaces: bool = False,
    ) -> Seen:
        earlier = self.fact(version, Seen)
        count = earlier.count if earlier else 0
        self.state.seq += 1
        seen = Seen(update_id(version, count), self.state.seq, count + 1)
        self.facts[version] = self.facts[seen.update] = seen
        self.updates.append(NewUpdate(seen.update, seen.seq, event, stale, ambiguous, replaces))
        return seen
