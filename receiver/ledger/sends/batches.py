"""Batches: sends that are stored together, and one notice when all of them are settled."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import asdict, replace

from receiver.db.database import Database, Transaction
from receiver.errors import KeyConflict
from receiver.ledger.sends.model import NewSend
from receiver.ledger.sends.outbox import queue_sends
from receiver.ledger.tasks.notice import Batch, Notice, Notify
from receiver.logs import log
from receiver.protocol.digest import digest
from receiver.protocol.jsontext import dumps
from receiver.util.clock import Clock

# The sends in one statement, and their characters. PostgreSQL takes at most 256 MB of JSON.
_STEP, _STEP_LENGTH = 2000, 4_000_000


class BatchRow(Struct, frozen=True):
    number: int
    key: str
    name: str
    source: str
    topic: str | None
    size: int
    content: str
    created_at: float
    done_at: float | None


class BatchProgress(Struct, frozen=True):
    row: BatchRow
    counts: dict[str, int]  # of its items, by state
    open: int  # how many are not settled

    @property
    def batch(self) -> Batch:
        return Batch(name=self.row.name, size=self.row.size, counts=self.counts)


class ItemRow(Struct, frozen=True):
    place: int
    key: str  # of its send
    ref: str | None
    task: int | None
    task_id: str | None
    state: str
    error: str | None


def batch_key(name: str) -> str:
    return digest("batch", name)


def _steps(sends: Sequence[NewSend], batch: int) -> Iterator[list[NewSend]]:
    """The sends with their places in a batch, in lists that each fit one statement."""
    step, length = list[NewSend](), 0
    for place, send in enumerate(sends, 1):
        step.append(replace(send, batch=batch, place=place))
        length += len(send.request)
        if len(step) == _STEP or length >= _STEP_LENGTH or place == len(sends):
            yield step
            step, length = [], 0


class Batches:
    def __init__(self, db: Database, clock: Clock, notify: Notify) -> None:
        self._db = db
        self._clock = clock
        self._notify = notify

    async def add(
        self, name: str, source: str, topic: str | None, sends: Sequence[NewSend]
    ) -> None:
        """Store all the sends or none. A batch with this name and these items is left as it is."""
        key, size = batch_key(name), len(sends)
        content = digest(source, topic, sorted(send.content for send in sends))
        row = {"key": key, "name": name, "source": source, "topic": topic, "content": content}

        async def work(tx: Transaction) -> None:
            now = self._clock.now()
            for number in await tx.values("add_batch", **row, size=size, now=now):
                for step in _steps(sends, number):
                    if await queue_sends(tx, step, now) < len(step):
                        raise KeyConflict(
                            f"the keys of the batch {name!r} are NAME/REF, and another send has "
                            "one of them. Give the batch another name"
                        )
                return
            [earlier] = await tx.fetch(BatchRow, "batch_by_key", key=key)
            if earlier.content != content:
                raise KeyConflict(
                    f"the batch {name!r} was sent before with other items. Repeat that call "
                    "exactly, or give this batch a name of its own"
                )

        await self._db.write(work)

    async def find(self, name: str) -> BatchRow | None:
        return next(iter(await self._db.fetch(BatchRow, "batch_by_key", key=batch_key(name))), None)

    async def newest(self, *, before: int = 2**63 - 1, limit: int) -> list[BatchRow]:
        return await self._db.fetch(BatchRow, "newest_batches", before=before, limit=limit)

    async def progress(self, row: BatchRow) -> BatchProgress:
        """It reads every item."""
        return await self._db.read(partial(self._progress, row))

    async def items(
        self, row: BatchRow, *, after: int, limit: int, only_failed: bool = False
    ) -> list[ItemRow]:
        """The items after a place, in the batch's order."""
        filters = {"batch": row.number, "after": after, "only_failed": int(only_failed)}
        return await self._db.fetch(ItemRow, "batch_items", **filters, limit=limit)

    async def finish_settled(self, source: str, first_open: Mapping[int, int]) -> dict[int, int]:
        """Raise the notice of each batch whose items are all settled.

        Returns the place of each other batch's first open item. Pass that to the next call, which
        goes on from there, so that each item is passed once however often this is called.
        """
        rows = await self._db.rows("open_batches", source=source)
        keys = {row[0]: row[1] for row in rows}
        starts, now = [(number, first_open.get(number, 0)) for number in keys], self._clock.now()
        if not starts:
            return {}
        found = await self._db.rows("first_open_items", batches=starts, now=now)
        for number, place in found:
            if place is None:
                await self._db.write(partial(self._finish, keys[number]))
        return {number: place for number, place in found if place is not None}

    async def _finish(self, key: str, tx: Transaction) -> None:
        await tx.lock([key])
        [row] = await tx.fetch(BatchRow, "batch_by_key", key=key)
        progress = await self._progress(row, tx)  # an earlier item may have been sent again
        now = self._clock.now()
        if progress.open or not await tx.change("finish_batch", batch=row.number, now=now):
            return
        notice = Notice(
            task_key=key,
            kind="batch",
            id=digest(key, row.content),
            payload=dumps(asdict(progress.batch)),
            source=row.source,
            topic=row.topic,
        )
        await self._notify(tx, [notice])
        log.info("batch.done", source=row.source, size=row.size)

    async def _progress(self, row: BatchRow, tx: Transaction) -> BatchProgress:
        found = await tx.run("count_items", batch=row.number, now=self._clock.now())
        counts = {state: items for state, items, _ in found}
        return BatchProgress(row, counts, sum(items - settled for _, items, settled in found))
