"""Send keys: which caller may call the agent next, and what the agent answered."""

from typing import Any

import msgspec

from receiver.clock import Clock
from receiver.db.database import Database, Transaction
from receiver.db.text import escape, unescape
from receiver.ledger.store import Store


class Send(msgspec.Struct, frozen=True):
    content: str
    question: int | None
    tries: int
    busy_until: float
    answer: str | None


class SendKey:
    """One key's row. Each change is one guarded statement, so any number of processes may race."""

    def __init__(self, db: Database, clock: Clock, key: str) -> None:
        self._db = db
        self._clock = clock
        self.key = key

    async def open(
        self, content: str, *, task_key: str | None = None, question: int | None = None
    ) -> Send:
        """Find or create the key. Its content is that of whoever came first."""
        if not await self._db.query("read_send", key=self.key):
            now = self._clock.now()
            await self._change(
                "open_send", content=content, task_key=task_key, question=question, now=now
            )
        return await self.read()

    async def read(self) -> Send:
        [row] = await self._db.query("read_send", key=self.key)
        return Send(*row)

    async def claim(self, tries: int, seconds: float) -> bool:
        """Begin the try that follows `tries`, and keep other callers waiting for `seconds`."""
        now = self._clock.now()
        return bool(await self._change("claim_send", tries=tries, now=now, until=now + seconds))

    async def release(self, tries: int, *, after: float) -> None:
        await self._change("release_send", tries=tries, until=self._clock.now() + after)

    async def settle(self, answer: str, task_key: str | None) -> str:
        """Store the answer unless there is one, and return the one that stands."""
        now = self._clock.now()
        [(stored,)] = await self._change("settle_send", answer=answer, task_key=task_key, now=now)
        return str(stored)

    async def pin(self, question: int) -> int:
        """Tie a reply to a status unless it is tied to one, and return the one that stands."""
        [(pinned,)] = await self._change("pin_question", question=question)
        return int(pinned)

    async def pushed(self) -> tuple[str | None, str | None] | None:
        """The task id and context id that arrived with the token of one of its tries."""
        for task_id, context_id in await self._db.query("pushed_for_send", key=self.key):
            return unescape(task_id), unescape(context_id)
        return None

    async def _change(self, statement: str, **params: object) -> list[Any]:
        async def work(tx: Transaction) -> list[Any]:
            return await tx.run(statement, key=self.key, **params)

        return await self._db.write(work)


class Sends(Store):
    """The keys of sends and replies."""

    def key(self, key: str) -> SendKey:
        return SendKey(self._db, self._clock, key)

    async def tried_replies(self, task_key: str, question: int) -> list[tuple[str, bool]]:
        """The key of each reply to a question, and whether the agent is known to have it."""
        rows = await self._db.query("tried_replies", task_key=task_key, question=question)
        return [(key, bool(settled)) for key, settled in rows]

    async def has_reply(self, task_key: str, question_seq: int) -> bool:
        """Whether the agent is known to have a reply to the status with this seq."""
        return any(settled for _, settled in await self.tried_replies(task_key, question_seq))

    async def question_seq(self, task_key: str, update_id: str) -> int | None:
        """The seq of the task's status update with this id."""
        found = await self._db.values("question_seq", task_key=task_key, id=escape(update_id))
        return found[0] if found else None
