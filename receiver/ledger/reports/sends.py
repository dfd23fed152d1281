"""Finding and listing sends, for the commands, the dashboard and `/api`."""

from collections.abc import Awaitable, Callable, Collection, Iterable

from msgspec.structs import replace

from receiver.db.database import Transaction
from receiver.db.text import search_pattern
from receiver.errors import NotFound, ReceiverError, SetupError
from receiver.ledger.reports.rows import END, Page, SendRow, TaskRow, numbered_page
from receiver.ledger.sends.model import Send, SendState, send_key
from receiver.ledger.store import Store
from receiver.protocol.decode import decode_value
from receiver.protocol.events import MessageEvent
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Message

_LONGEST = 2**31 - 2  # characters of a request


class SendReports(Store):
    async def page(
        self,
        sources: Iterable[str],
        *,
        search: str | None = None,
        state: str | None = None,
        source: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> Page[SendRow]:
        """Sends, newest first. `search` is any part of a key or a ref, in either case.

        A send whose key is stored only as a digest is found by its whole key in one of `sources`.
        """
        rows = await self._select(
            "report_send_page" if state in (None, SendState.SENT) else "report_send_page_in_state",
            pattern=search_pattern(search, self._db.dialect) if search else None,
            keys=_digests(search, sources) if search else [],
            state=state,
            source=source,
            before=int(before or END),
            limit=limit + 1,
        )
        return numbered_page(rows, limit)

    async def find(self, key: str, source: str | None, sources: Iterable[str] = ()) -> SendRow:
        """The one send with this key or digest, in `source` if that is given."""
        keys = _digests(key, [source] if source else sources)
        found = await self._db.fetch(SendRow, "report_sends", keys=keys)
        # Slower. The ledger may know sources that the caller does not.
        found = found or await self._select("report_sends_by_name", name=key, source=source)
        if not found:
            place = f" in the source {source}" if source else ""
            raise NotFound(f"there is no send {key!r}{place}. `receiver sends TEXT` searches")
        if len(found) > 1:
            choices = " and ".join(f"{each.digest} in {each.source}" for each in found)
            raise SetupError(
                f"several sends have the key {key!r}. Give the source, or one of the digests: "
                f"{choices}"
            )
        return found[0]

    async def get(self, digest: str) -> SendRow | None:
        return next(iter(await self._db.fetch(SendRow, "report_sends", keys=[digest])), None)

    async def contents(
        self, rows: Collection[SendRow], longest: int = _LONGEST
    ) -> dict[str, Message]:
        """Each send's message by its digest, unless it is pruned or longer than `longest`."""
        keys = [row.digest for row in rows]
        stored = await self._db.rows("report_send_requests", keys=keys, length=longest + 1)
        events = {
            key: decode_value({"message": parse(request)["message"]})
            for key, request in stored
            if len(request) <= longest
        }
        return {key: each.message for key, each in events.items() if isinstance(each, MessageEvent)}

    async def content(self, row: SendRow) -> Message | None:
        return (await self.contents([row])).get(row.digest)

    async def other_answers(self, task: TaskRow, question: str) -> Iterable[Message]:
        """The replies to a task's other questions, which the agent has or may have."""
        rows = await self._select("report_other_answers", task=task.number, question=question)
        return (await self.contents(rows)).values()

    async def change(self, row: SendRow, change: Callable[[Send], Awaitable[bool]]) -> None:
        """Apply the outbox's `resend` or `discard`, unless the send has changed since `row`."""
        found = await self._db.fetch(Send, "read_sends", keys=[row.digest])
        if not found or not await change(replace(found[0], state=row.state, tries=row.tries)):
            raise ReceiverError(f"the send {row.key!r} has just changed")

    async def _select(self, statement: str, **parameters: object) -> list[SendRow]:
        """The sends whose digests a statement gives."""

        async def read(tx: Transaction) -> list[SendRow]:
            keys = await tx.values(statement, **parameters)
            return await tx.fetch(SendRow, "report_sends", keys=keys)

        return await self._db.read(read)


def _digests(key: str, sources: Iterable[str]) -> list[str]:
    """What `key` may be stored under. It may be a digest itself."""
    return [key, *(send_key(source, key, kind) for source in sources for kind in ("send", "reply"))]
