"""What goes into the duplicate rules, and what comes out."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from receiver.dedupe.keys import Versions, update_id
from receiver.dedupe.state import DedupeRecord, Seen, TaskState
from receiver.protocol.events import Event, Single
from receiver.protocol.model import Json, Message

R = TypeVar("R", bound=DedupeRecord)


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
    # Names one push, which the spool may record again if it cannot tell whether a commit failed.
    arrival: str | None = None

    @property
    def is_pushed(self) -> bool:
        """Whether it came by push or from a file, so that it may be a redelivery."""
        return self.as_of is None and not self.streamed

    @property
    def is_fetched(self) -> bool:
        """Whether it is the agent's answer to a call, or an event of the agent's stream."""
        return not self.is_pushed

    @property
    def is_polled(self) -> bool:
        """Whether it is an answer to a call, which may be ahead of the pushes or the stream."""
        return self.as_of is not None and not self.streamed

    @property
    def is_keyed(self) -> bool:
        return self.sender_key is not None


class NeedsMore(Exception):
    """`decide` wants facts, or a stored event, that were not loaded. Load them and call again."""

    def __init__(self, keys: Sequence[str] = (), seq: int | None = None) -> None:
        self.keys = keys
        self.seq = seq


class Known(Struct):
    """As much of a task as has been loaded. None stands for what was looked for and is absent."""

    state: TaskState
    facts: dict[str, DedupeRecord | None] = {}
    complete: bool = False  # whether `facts` has all that there are
    events: dict[int, Single | None] = {}  # by seq

    def __post_init__(self) -> None:
        if self.state.first_format_seq is None:
            self.state.first_format_seq = self.state.seq

    def apply(self, changes: "Changes") -> None:
        self.state = changes.state
        self.facts.update(changes.facts)
        for update in changes.updates:
            self.events[update.seq] = update.event


class NewUpdate(Struct, frozen=True, kw_only=True):
    id: str
    seq: int
    event: Single
    stale: bool
    ambiguous: bool
    replaces: bool  # an artifact that stands for everything before it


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

    named: Seen  # the update that the answer to the sender names

    def __init__(self, known: Known) -> None:
        self._known = known
        self.state = replace(known.state)
        self.facts: dict[str, DedupeRecord] = {}
        self.updates: list[NewUpdate] = []
        self.history: dict[int, Message] = {}  # by position
        self.metadata: Json | None = None
        self.skips_generations = False

    def need(self, keys: list[str]) -> None:
        """Ask for many facts at once."""
        known = self._known
        missing = [key for key in keys if key not in known.facts and key not in self.facts]
        if missing and not known.complete:
            raise NeedsMore(missing)

    def fact(self, key: str, kind: type[R]) -> R | None:
        known = self._known
        if key not in self.facts and key not in known.facts and not known.complete:
            raise NeedsMore([key])
        fact = self.facts.get(key) or known.facts.get(key)
        return fact if isinstance(fact, kind) else None

    def stored_event(self, seq: int) -> Single | None:
        """The event of an earlier delivery's update, unless its payload was pruned."""
        if seq not in self._known.events:
            raise NeedsMore(seq=seq)
        return self._known.events[seq]

    def add(
        self,
        event: Single,
        key: str,
        *,
        stale: bool = False,
        ambiguous: bool = False,
        replaces: bool = False,
    ) -> Seen:
        """Make a new update, whose version has this key."""
        earlier = self.fact(key, Seen)
        count = earlier.count if earlier else 0
        self.state.seq += 1
        seen = Seen(update=update_id(key, count), seq=self.state.seq, count=count + 1)
        self.facts[key] = self.facts[seen.update] = seen
        self.updates.append(
            NewUpdate(
                id=seen.update,
                seq=seen.seq,
                event=event,
                stale=stale,
                ambiguous=ambiguous,
                replaces=replaces,
            )
        )
        return seen
