"""What is remembered of a task in order to recognise its duplicates.

Ledgers store `TaskState` and the records as JSON arrays, so a new field goes last, with a default.
They hold digests and no content, since they outlive the payloads. The ledger keeps each record
under a key, and calls the pair a fact.
"""

from datetime import datetime

from msgspec import Struct

from receiver.protocol.model import TERMINAL, State
from receiver.protocol.timestamps import Timestamp


class CurrentStatus(Struct, frozen=True, array_like=True, kw_only=True):
    state: State
    seq: int
    base_key: str
    metadata_key: str
    timestamp: datetime | None
    generation: int
    turn: int | None  # for a snapshot's status: the position of its history's last user message
    ahead: bool = False  # a question that was fetched, and whose own push or event has not come
    timestamp_text: str | None = None  # as the sender wrote it
    streamed: bool = False

    @property
    def time(self) -> Timestamp | None:
        moment = self.timestamp
        return Timestamp(moment, self.timestamp_text or moment.isoformat()) if moment else None


class TaskState(Struct, array_like=True):
    seq: int = 0  # of the last update
    current: CurrentStatus | None = None
    generation: int = 0  # the highest seen
    history_length: int = 0
    metadata_digest: str = ""
    needs_refetch: bool = False  # a chunk was kept or dropped on a guess, or came without its first
    resumed_seq: int = 0  # of the last status with which the task went on after a question
    # How many of the updates were recorded in the first ledger format. None until `Known` sets it.
    first_format_seq: int | None = None
    ignores_generations: bool = False  # two different events have shared one
    has_artifacts: bool = False
    unfinished_artifacts: int = 0
    history_seq: int = 0  # `seq` at the time when the conversation last went on in the history
    history_edits: int = 0  # how often a message in the history has grown

    @property
    def ended(self) -> bool:
        return self.current is not None and self.current.state in TERMINAL


class Seen(Struct, frozen=True, array_like=True, tag="s"):
    """A version, with the last update that it gave."""

    update: str
    seq: int
    count: int = 1  # how many updates it has given


class TextDigest(Struct, frozen=True, array_like=True):
    """Enough of a text to tell whether another one begins with it."""

    size: int  # in bytes of UTF-16, in which a character that was split in two joins by itself
    digest: str


class ArtifactRecord(Struct, array_like=True, tag="a"):
    """An artifact. Its content is the `Chunk` records numbered from `first` up to `end`."""

    last: Seen | None = None
    previous_key: str = ""  # of the last chunk
    first: int = 0
    end: int = 0
    head_generation: int | None = None  # of its first chunk; None until that arrives
    head_key: str = ""  # of its first chunk
    closed: bool = False  # by `lastChunk`
    final_keys: tuple[str, ...] = ()  # what the snapshots of the ended task have said
    parts_ahead: int = 0  # parts that snapshots have delivered and no chunk has yet
    events: int = 0  # chunks that came as events, and snapshots that opened a stream
    top_generation: int = 0  # the highest of any chunk
    snapshot_generation: int = 0  # of the last snapshot that gave all of its content
    unfinished: bool = False  # the sender has shown that more chunks follow
    text_ahead: int = 0  # like `parts_ahead`, in `TextDigest.size`, if snapshots join the chunks

    @property
    def chunks(self) -> int:
        return self.end - self.first


class Chunk(Struct, frozen=True, array_like=True, kw_only=True, tag="c"):
    parts: tuple[str, ...]
    append: bool
    generation: int
    replaces: bool
    text: TextDigest | None = None  # None in the first ledger format


class SnapshotPartCount(Struct, frozen=True, array_like=True, kw_only=True, tag="b"):
    """How often snapshots delivered a part before its chunk. That many chunks are duplicates."""

    count: int
    events: int  # the artifact's, at the last of those snapshots
    replay: str | None  # the replay that this snapshot came in


class InHistory(Struct, frozen=True, array_like=True, kw_only=True, tag="h"):
    position: int
    parts_digest: str | None = None  # None in the first ledger format
    text: TextDigest | None = None  # of a message that is all text


class Arrivals(Struct, frozen=True, array_like=True, kw_only=True, tag="n"):
    """How often an unversioned content has arrived, and how often in each recent replay."""

    count: int
    named: Seen
    replays: dict[str, int]


class GenerationUse(Struct, frozen=True, array_like=True, tag="g"):
    """What first came with a generation."""

    content: str


class TextPlace(Struct, frozen=True, array_like=True, kw_only=True):
    seq: int
    length: int  # of that update's text


class LastText(Struct, frozen=True, array_like=True, kw_only=True, tag="t"):
    """The last long text of an artifact or a task. See ledger/deliveries/growing_text.py."""

    update: TextPlace
    digest: str
    checkpoint: TextPlace
    since_checkpoint: int = 0


DedupeRecord = (
    Seen
    | ArtifactRecord
    | Chunk
    | SnapshotPartCount
    | InHistory
    | Arrivals
    | GenerationUse
    | LastText
)
