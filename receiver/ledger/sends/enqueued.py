"""Moving what `a2a_receiver.enqueue` has stored in callers' transactions into the outbox.

PostgreSQL cannot compute the digests that a send needs, so the function stores only the document.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from receiver.db.database import Database, Transaction
from receiver.ledger.sends.model import NewSend, Send, send_key
from receiver.ledger.sends.outbox import RESTORED, Outbox, key_conflict, queue_sends
from receiver.util.clock import Clock

ENQUEUED_TOPIC = "enqueued"  # the function announces it

_STEP_ROWS, _STEP_SIZE = 200, 8 * 2**20  # in one transaction
_PATIENCE = 10.0  # seconds in which a process that has a row's source may take it first


class Enqueued(Struct, frozen=True):
    """A row of ledger_enqueued. The migration describes the columns."""

    number: int
    source: str
    name: str
    ref: str | None
    topic: str | None
    enqueued_key: str
    enqueued_content: str
    enqueued_at: float
    traceparent: str | None
    request: str
    is_known_to_ledger: bool  # some process has called this source's agent


class Checked(Struct, frozen=True):
    row: Enqueued
    send: NewSend
    error: str | None = None  # why it is refused


class EnqueuedRows:
    def __init__(self, db: Database, clock: Clock, outbox: Outbox) -> None:
        self._db = db
        self._clock = clock
        self._outbox = outbox

    async def next(
        self, source: str | None, name: str | None, known: Collection[str]
    ) -> list[Enqueued]:
        """Some rows of `source`, or of its key `name`, and of the sources that are not `known`."""
        if self._db.dialect != "postgresql":
            return []
        return await self._db.fetch(
            Enqueued,
            "next_enqueued",
            source=source,
            name=name,
            known=list(known),
            patience=_PATIENCE,
            limit=_STEP_ROWS,
            size=_STEP_SIZE,
        )

    async def move(self, checked: Sequence[Checked]) -> None:
        """Make each row a send, unless another process has."""

        async def work(tx: Transaction) -> None:
            now, numbers = self._clock.now(), [each.row.number for each in checked]
            taken = set(await tx.values("take_enqueued", numbers=numbers))
            found = await _set_apart(tx, [each for each in checked if each.row.number in taken])
            await queue_sends(tx, [each.send for each in found], now)
            good = {each.send.key: each.row for each in found if each.error is None}
            hashes = [(key, row.enqueued_key, row.enqueued_content) for key, row in good.items()]
            await tx.run("mark_enqueued", sends=hashes, keys=list(good))
            (restored_at,) = await tx.values("last_restore")
            for each in found:
                key, at = each.send.key, each.row.enqueued_at
                if each.error:
                    if await tx.change("refuse_enqueued", key=key, error=each.error):
                        await self._outbox.report_in(tx, key, to_handlers=True)
                elif at < (restored_at or 0):
                    await tx.run("doubt_enqueued", key=key, enqueued_at=at, error=RESTORED, now=now)

        await self._db.write(work)


async def _set_apart(tx: Transaction, checked: Sequence[Checked]) -> list[Checked]:
    """Give a row whose key has other content a key of its own, under which it is refused.

    It keeps no content, or `resend` could start the same work a second time.
    """
    stored = await tx.fetch(Send, "read_sends", keys=[each.send.key for each in checked])
    contents = {send.key: send.content for send in stored if send.state != "refused"}
    found = []
    for each in checked:
        new = each.send
        is_repeat = contents.get(new.key) == new.content
        if contents.setdefault(new.key, new.content) != new.content:
            key = send_key(new.source, new.name, f"conflict {new.content}")
            error = each.error or str(key_conflict(new.name))
            found.append(Checked(each.row, replace(new, key=key, request=""), error))
        elif not (is_repeat and each.error):  # which says nothing against the send that is stored
            found.append(each)
    return found
