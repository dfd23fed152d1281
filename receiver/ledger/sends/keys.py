"""Send keys: which caller may call the agent next, and what the agent answered."""

from typing import Any

from msgspec import Struct

from receiver.db.database import Database, Transaction
from receiver.ledger.store import Store
from receiver.util.clock import Clock


class Send(Struct, frozen=True):
    """What is known under the key of a send or a reply."""

    key: str
    content: str  # digest
    tries: int
    refusals: int
    busy_until: float  # no other try begins before this time
    answer: str | None  # None until the agent is known to have the message


class TaskIds(Struct, frozen=True):
    task_id: str
    context_id: str | None


class SendKey:
    """One key's row. Each change is one guarded statement, so any number of processes may race."""

    def __init__(self, db: Database, clock: Clock, key: str) -> None:
        self._db = db
        self._clock = clock
        self.key = key

    async def find(self) -> Send | None:
        return next(iter(await self._db.fetch(Send, "read_send", key=self.key)), None)

    async def read(self) -> Send:
        [send] = await self._db.fetch(Send, "read_send", key=self.key)
        return send

    async def create(
        self, content: str, *, task_key: str | None = None, question: int | None = None
    ) -> Send:
        """Create the key unless it exists. Its content is that of whoever came first."""
        now = self._clock.now()
        await self._change(
            "create_send", content=content, task_key=task_key, question=question, now=now
        )
        return await self.read()

    async def claim(self, tries: int, seconds: float, *, alone_for: str | None = None) -> bool:
        """Begin the try that follows `tries`, and keep other callers waiting for `seconds`.

        A reply may pass its task's key as `alone_for`. Then it does not begin while another reply
        to its question is under way.
        """
        key, now = self.key, self._clock.now()

        async def work(tx: Transaction) -> bool:
            if alone_for is not None:
                await tx.lock([alone_for])
                if await tx.values("other_reply_under_way", key=key, now=now):
                    return False
            until = now + seconds
            return bool(await tx.values("claim_send", key=key, tries=tries, now=now, until=until))

        return await self._db.write(work)

    async def keep_busy(self, tries: int, seconds: float) -> None:
        """Let the try after `tries` begin in `seconds`, and no sooner."""
        await self._change("keep_send_busy", tries=tries, until=self._clock.now() + seconds)

    async def refuse(self, tries: int) -> None:
        """The agent has refused this try, so the next may begin now."""
        await self._change("refuse_send", tries=tries)

    async def settle(self, answer: str, task_key: str | None, *, ends_try: int = 0) -> str:
        """Store the answer unless there is one, and return the one that stands.

        `ends_try` is the number of the caller's own try, whose call is over.
        """
        now = self._clock.now()
        [stored] = await self._change(
            "settle_send", answer=answer, task_key=task_key, tries=ends_try, now=now
        )
        return str(stored)

    async def pin_question(self, seq: int) -> int:
        """Tie a reply to a status unless it is tied to one, and return the one that stands."""
        [pinned] = await self._change("pin_question", question=seq)
        return int(pinned)

    async def task_heard_of(self) -> TaskIds | None:
        """The task that arrived with the token of one of the tries."""
        for row in await self._db.fetch(TaskIds, "task_of_send", key=self.key):
            return TaskIds(task_id=row.task_id, context_id=row.context_id)
        return None

    async def _change(self, statement: str, **parameters: object) -> list[Any]:
        return await self._db.write(lambda tx: tx.values(statement, key=self.key, **parameters))


class Sends(Store):
    """The keys of sends and replies."""

    def key(self, key: str) -> SendKey:
        return SendKey(self._db, self._clock, key)

    async def tried_replies(self, task_key: str, question_seq: int) -> list[Send]:
        """The replies to a question that have reached the agent, or may have."""
        return await self._db.fetch(Send, "tried_replies", task_key=task_key, question=question_seq)

    async def has_reply(self, task_key: str, question_seq: int) -> bool:
        """Whether the agent is known to have a reply to the status with this seq."""
        replies = await self.tried_replies(task_key, question_seq)
        return any(reply.answer is not None for reply in replies)

    async def question_seq(self, task_key: str, update_id: str) -> int | None:
        """The seq of the task's status update with this id."""
        found = await self._db.values("question_seq", task_key=task_key, id=update_id)
        return found[0] if found else None

    async def that_started(self, task_key: str) -> Send | None:
        """The send that started a task, or None if the task was started elsewhere."""
        return next(iter(await self._db.fetch(Send, "send_of_task", task_key=task_key)), None)
