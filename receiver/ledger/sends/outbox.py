"""The outbox: every change of a send's state, and what the scheduler reads.

Each change is one guarded statement, so any number of processes may race. It names the state and
the number of tries that its caller has seen, and does nothing if they have changed.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import groupby
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from receiver.db.database import Database, Transaction, Work
from receiver.errors import KeyConflict, ReceiverError
from receiver.ledger.counts import count
from receiver.ledger.sends.model import (
    DAY,
    NO_LIMITS,
    Limits,
    NewSend,
    Request,
    Send,
    SendState,
    Try,
    sends_topic,
)
from receiver.ledger.sends.tokens import Token, add_tokens
from receiver.ledger.tasks.following import Mode, expect_updates
from receiver.ledger.tasks.notice import Notice, Notify, SendFailure
from receiver.ledger.writer import Writer
from receiver.logs import log
from receiver.protocol.digest import digest, task_key
from receiver.protocol.jsontext import dumps, parse
from receiver.protocol.model import Json
from receiver.util.clock import Clock

T = TypeVar("T")
Item = TypeVar("Item")
# Makes one kind of change for several items, and returns a result for each.
Change = Callable[[Transaction, Sequence[Item]], Awaitable[list[T]]]

RESTORED = "the ledger was restored from a backup, and it may have been sent since"

# Held while sends change, and taken after any task's lock. It makes the limits exact, and keeps two
# transactions from locking the same rows in different orders.
_SENDS_LOCK = "sends"
_EXPIRED_AT_ONCE = 200
_CLOCK_SKEW = 2.0  # seconds by which replicas' clocks may differ
# A send that starts this late still counts as on time, so that delays do not lower the rate.
_RATE_SLACK = 0.02


class Room(Struct, frozen=True):
    """What a source's limits allow now."""

    sends: float  # how many may begin
    wait: float = math.inf  # seconds until the rate allows one more
    callers: int = 0  # how many callers of `send` wait for their turn
    turn_at: float = 0  # the time for which the next send counts against the rate


class Outbox:
    def __init__(self, db: Database, clock: Clock, notify: Notify) -> None:
        self._db = db
        self._clock = clock
        self._notify = notify
        self._writer = Writer(self._commit)

    async def get(self, key: str) -> Send | None:
        return next(iter(await self._db.fetch(Send, "read_sends", keys=[key])), None)

    async def request(self, key: str) -> Request | None:
        """None once it has been pruned or erased."""
        return (await self.requests([key])).get(key)

    async def requests(self, keys: Sequence[str]) -> dict[str, Request]:
        found = await self._db.rows("send_requests", keys=keys) if keys else []
        return {key: Request(**parse(request)) for key, request in found}

    async def that_started(self, task_key: str) -> str | None:
        """The key of the send that started a task, or None if the task was started elsewhere."""
        return next(iter(await self._db.values("send_of_task", task_key=task_key)), None)

    async def is_streaming(self, task_key: str) -> bool:
        """Whether the stream that has answered a send to this task is still being read."""
        return bool(await self._db.values("stream_holder", task_key=task_key))

    async def replies(self, task_key: str, question: int) -> list[Send]:
        return await self._select("replies_to_question", task_key=task_key, question=question)

    async def question_seq(self, task_key: str, update_id: str) -> int | None:
        """The seq of the task's status update with this id."""
        found = await self._db.values("question_seq", task_key=task_key, id=update_id)
        return next(iter(found), None)

    async def task_heard_of(self, key: str) -> tuple[str, str | None] | None:
        """The id and the context of a task that has arrived with the token of one of the tries."""
        found = await self._db.rows("task_of_send", key=key)
        return (found[0][0], found[0][1]) if found else None

    async def accounts(self, source: str, first: str, limit: int) -> list[str]:
        """`first`, and the accounts after it that have queued sends."""
        return await self._db.values("queued_accounts", source=source, account=first, limit=limit)

    async def next_queued(self, source: str, account: str, limit: int) -> list[Send]:
        return await self._select("next_queued_sends", source=source, account=account, limit=limit)

    async def next_unsure(self, source: str, limit: int) -> list[Send]:
        return await self._select("next_unsure_sends", source=source, limit=limit)

    async def room(self, source: str, limits: Limits) -> Room:
        if limits == NO_LIMITS:
            return Room(math.inf)
        return await self._db.read(lambda tx: _room(tx, source, limits, self._clock.now()))

    async def enqueue(self, new: NewSend, *, owner: int | None = None) -> Send:
        """Store a send unless its key is known. `owner` is the process of a caller who waits."""
        return await self._write_with_others(self._enqueue, (new, owner))

    async def _enqueue(
        self, tx: Transaction, calls: Sequence[tuple[NewSend, int | None]]
    ) -> list[Send]:
        for owner, group in groupby(calls, key=lambda call: call[1]):
            await queue_sends(tx, [new for new, _ in group], self._clock.now(), owner)
        return await _read_in_order(tx, [new.key for new, _ in calls])

    async def begin(self, send: Send, planned: Try, owner: int, limits: Limits) -> bool:
        """Take the right to call the agent. False: the send has changed, or must wait."""
        is_limited = limits != NO_LIMITS and send.reply_to is None and send.state == "queued"
        if not (is_limited or planned.is_only_reply):
            return await self._write_with_others(self._begin, (send, planned, owner))

        async def work(tx: Transaction) -> bool:
            now = self._clock.now()
            room = await _room(tx, send.source, limits, now) if is_limited else Room(1)
            if room.sends < 1 or not all(await self._begin(tx, [(send, planned, owner)])):
                return False
            if is_limited and limits.rate:
                next_at = room.turn_at + 1 / limits.rate
                await tx.run("take_send_turn", source=send.source, next_send_at=next_at)
            return True

        return await self._write(work)

    async def _begin(self, tx: Transaction, tries: Sequence[tuple[Send, Try, int]]) -> list[bool]:
        rows = [
            (
                *_as_seen(send).values(),
                owner,
                t.id,
                t.follow,
                int(t.is_only_reply),
                t.repeat_as,
                t.repeat_until,
            )
            for send, t, owner in tries
        ]
        now = self._clock.now()
        begun = set(await tx.values("begin_tries", tries=rows, now=now))
        # A push with a reply's token proves nothing: an agent may push after refusing a reply.
        tokens = [
            Token(planned.id, send.source, planned.labels, None if send.reply_to else send.key)
            for send, planned, _ in tries
            if planned.id in begun
        ]
        await add_tokens(tx, tokens, now)
        return [planned.id in begun for _, planned, _ in tries]

    async def reclaim(self, send: Send, try_id: str) -> int:
        """Show that a call is still under way, under this process's new name. Returns that."""
        owner = await self._db.register_owner()
        await self._write(lambda tx: tx.run("reclaim_try", **_of_try(send, try_id), owner=owner))
        return owner

    async def change_try(self, key: str, try_id: str, follow: str) -> None:
        await self._write(lambda tx: tx.run("change_try", key=key, try_id=try_id, follow=follow))

    async def fail(
        self,
        send: Send,
        try_id: str,
        state: SendState,
        error: str,
        *,
        delay: float = 0,
        has_caller: bool = False,
    ) -> None:
        """End a try, begun or not. `send` is its row before that try."""

        async def work(tx: Transaction) -> None:
            now = self._clock.now()
            if await tx.change(
                "fail_try",
                **_as_seen(send) | _of_try(send, try_id),
                new_state=state.value,
                owner=self._db.owner if has_caller and state is SendState.UNSURE else None,
                refusals=send.refusals + (state is not SendState.UNSURE and not send.unsure_at),
                error=error,
                due_at=now + delay,
                expires_at=now + DAY,
                now=now,
            ):
                tx.announce(send.key, sends_topic(send.source))
                if state is SendState.REFUSED:
                    await self.report_in(tx, send.key, to_handlers=not has_caller)

        await self._write(work)

    async def mark_sent(
        self, send: Send, task_id: str, answer: tuple[str | None, str | None, Json | None]
    ) -> None:
        """The agent has it, and the ledger has its task. A reply's task may be a new one."""
        key = task_key(send.source, task_id)

        async def work(tx: Transaction) -> None:
            await tx.lock([key, send.reply_to or key])
            await _mark_sent(tx, [(send.key, key, dumps(answer))], self._clock.now())
            if send.reply_to not in (None, key):
                await tx.run("continue_task", key=send.reply_to, task_id=task_id)
                await tx.run("move_sends_to_task", task_key=send.reply_to, new_key=key)
                tx.announce(str(send.reply_to))

        await self._db.write(work)  # by itself, so that its locks are taken first

    async def leave(self, key: str, source: str) -> None:
        """This process has stopped working on a send, and the scheduler takes over what is left."""

        async def work(tx: Transaction) -> None:
            if await tx.change("leave_send", key=key, owner=self._db.owner):
                tx.announce(sends_topic(source))

        await self._write(work)

    async def plan_search(self, key: str, due_at: float) -> None:
        await self._write(lambda tx: tx.run("plan_search", key=key, due_at=due_at))

    async def report(self, key: str, *, to_handlers: bool) -> None:
        """Nothing more will be tried. Without `to_handlers`, a caller has been told."""
        await self._write(lambda tx: self.report_in(tx, key, to_handlers=to_handlers))

    async def expire(self, key: str, *, to_handlers: bool) -> None:
        """Refuse a send that is still queued at its deadline, or a day after its first try."""

        async def work(tx: Transaction) -> None:
            error = "it was still queued at its deadline, or a day after its first try"
            if await tx.change("expire_send", key=key, error=error, now=self._clock.now()):
                await self.report_in(tx, key, to_handlers=to_handlers)

        await self._write(work)

    async def expire_due(self, source: str) -> float:
        """Expire some of a source's sends. Returns when the next one is due."""
        found = await self._db.rows("next_expiring_sends", source=source, limit=_EXPIRED_AT_ONCE)
        now = self._clock.now()
        await asyncio.gather(
            *(self.expire(key, to_handlers=True) for key, at in found if at <= now)
        )
        later = now if len(found) == _EXPIRED_AT_ONCE else math.inf
        return next((float(at) for _, at in found if at > now), later)

    async def recover(self, source: str) -> None:
        """Take the sends of processes that have died. A call that was under way is unsure."""
        owners = set(await self._db.values("send_owners", source=source))
        dead = owners - await self._db.live_owners(owners) if owners else set()

        async def work(tx: Transaction) -> None:
            error, now = "its process ended during the call", self._clock.now()
            for owner in dead:
                keys = await tx.values(
                    "recover_sends", source=source, owner=owner, error=error, now=now
                )
                tx.announce(*keys, sends_topic(source))

        if dead:
            await self._write(work)

    async def follow_clock_back(self, source: str) -> None:
        now = self._clock.now()
        times = {"now": now, "future": now + _CLOCK_SKEW}
        await self._write(lambda tx: tx.run("follow_clock_back_for_sends", source=source, **times))

    async def resend(self, send: Send, *, force: bool = False) -> bool:
        """Queue a send again. False: it has changed since it was read."""
        name = repr(send.name or send.key)
        if send.state not in ("refused", "unsure", "discarded"):
            raise ReceiverError(f"the send {name} is {send.state}, so it cannot be sent again")
        if send.unsure_at is not None and not force:
            raise ReceiverError(
                f"the agent may have started the send {name}, and the work would then run twice. "
                "Check with the agent, and pass --force to send it again"
            )
        if await self.request(send.key) is None:
            raise ReceiverError(
                f"the content of the send {name} is not in the ledger. Repeat the call that made "
                "it, and then try again"
            )
        return await self._change_by_hand("resend", send)

    async def discard(self, send: Send, reason: str | None = None) -> bool:
        """Give a send up. False: it has changed since it was read."""
        if send.state not in ("queued", "refused", "unsure"):
            name = repr(send.name or send.key)
            raise ReceiverError(f"the send {name} is {send.state}, so it cannot be discarded")
        return await self._change_by_hand("discard_send", send, error=reason)

    async def close(self) -> None:
        await self._writer.close()

    async def _change_by_hand(self, statement: str, send: Send, **values: object) -> bool:
        async def work(tx: Transaction) -> bool:
            changed = await tx.change(statement, **_as_seen(send), **values, now=self._clock.now())
            tx.announce(send.key, sends_topic(send.source))
            return bool(changed)

        return await self._write(work)

    async def report_in(self, tx: Transaction, key: str, *, to_handlers: bool) -> None:
        if not await tx.change("report_send", key=key):
            return
        [send] = await tx.fetch(Send, "read_sends", keys=[key])
        tx.announce(key, sends_topic(send.source))
        if to_handlers:  # the notice has a row of its own, which nobody else can have locked
            await self._notify(tx, [_failure_notice(send, self._clock.now())])
            log.error("send.given_up", source=send.source, state=send.state, error=send.error)

    async def _select(self, statement: str, **parameters: object) -> list[Send]:
        """The sends whose keys a statement returns, in its order."""

        async def read(tx: Transaction) -> list[Send]:
            return await _read_in_order(tx, await tx.values(statement, **parameters))

        return await self._db.read(read)

    def _write(self, work: Work[T]) -> asyncio.Future[T]:
        return self._write_with_others(_one_by_one, work)

    def _write_with_others(self, change: Change[Item, T], item: Item) -> asyncio.Future[T]:
        """Commit a change, in the order of the calls.

        Changes that wait together share a sync, and those in a row of one kind their statements.
        """
        return self._writer.submit((change, item))

    async def _commit(self, changes: Sequence[tuple[Change[Any, Any], Any]], _: bool) -> list[Any]:
        async def work(tx: Transaction) -> list[Any]:
            await tx.lock([_SENDS_LOCK])
            results = []
            for change, group in groupby(changes, key=lambda each: each[0]):
                results += await change(tx, [item for _, item in group])
            return results

        return await self._db.write(work)


async def queue_sends(
    tx: Transaction, sends: Sequence[NewSend], now: float, owner: int | None = None
) -> int:
    """Store sends whose keys are new or were refused, and count the new. Raises `KeyConflict`."""
    by_key: dict[str, NewSend] = {}
    for new in sends:
        _require_same_content(by_key.setdefault(new.key, new).content, new)
    if any(new.batch is None for new in sends):  # a batch takes long, and changes no other send
        await tx.lock([_SENDS_LOCK])
    stored = await tx.run("queue_sends", sends=list(by_key.values()), owner=owner, now=now)
    renewed = [key for key, was_refused in stored if was_refused]
    if renewed:
        await tx.run("detach_refused_tokens", keys=renewed)
    await count(tx, Counter(sends=len(stored) - len(renewed)))
    if known := list(by_key.keys() - {key for key, _ in stored}):
        for send in await tx.fetch(Send, "read_sends", keys=known):
            new = by_key[send.key]
            _require_same_content(send.content, new)
            await tx.run("join_send", **asdict(new), owner=owner)
    if owner is None:
        tx.announce(*{sends_topic(new.source) for new in sends})
    return len(stored) - len(renewed)


async def tasks_arrived(
    tx: Transaction, found: Collection[tuple[str, str, str, str | None]], now: float
) -> None:
    """Mark sends as sent, in the transaction that records a task with the token of their try.

    Each item is the send's key, and the task's key, id and context.
    """
    first: dict[str, tuple[str, str, str]] = {}
    for key, arrived, task_id, context_id in found:
        first.setdefault(key, (key, arrived, dumps([task_id, context_id, None])))
    if first:
        await _mark_sent(tx, list(first.values()), now)


async def doubt_restored_sends(tx: Transaction, now: float) -> None:
    """Make the open sends of a restored backup unsure."""
    await tx.run("doubt_restored_sends", error=RESTORED, now=now)


async def erase_sends(
    tx: Transaction, *, keys: Sequence[str] = (), ref: str | None = None, source: str | None = None
) -> None:
    """Erase the sends of some tasks, or with a ref. The ids stay, so a repeat sends nothing."""
    for key, state, answer in await tx.run("erase_sends", keys=keys, ref=ref, source=source):
        if state == SendState.SENDING:  # the agent's answer would bring its content back
            raise ReceiverError(
                f"a call for the send {key} is under way, so it cannot be erased. Try again when "
                "it has ended. After a crash, start the sidecar first"
            )
        tx.announce(key)
        if answer is not None:
            await tx.run("replace_answer", key=key, answer=dumps([*parse(answer)[:2], None]))


async def _mark_sent(tx: Transaction, sends: Sequence[tuple[str, str, str]], now: float) -> None:
    """Each item is a send's key, its task's key, and the agent's answer."""
    await tx.lock([_SENDS_LOCK])
    tasks: list[tuple[str, Mode | None]] = []
    for key, task, follow, restored in await tx.run("mark_sent", sends=sends, now=now):
        tasks.append((task, "poll" if follow == "send" else follow))
        if restored:
            await tx.run("mark_task_restored", task_key=task)
        tx.announce(key, task)
    await expect_updates(tx, tasks, now)


async def _one_by_one(tx: Transaction, works: Sequence[Work[T]]) -> list[T]:
    return [await work(tx) for work in works]


async def _read_in_order(tx: Transaction, keys: Sequence[str]) -> list[Send]:
    rows = await tx.fetch(Send, "read_sends", keys=keys) if keys else []
    by_key = {send.key: send for send in rows}
    return [by_key[key] for key in keys]


async def _room(tx: Transaction, source: str, limits: Limits, now: float) -> Room:
    [(tasks, callers, next_at)] = await tx.run(
        "source_load", source=source, counts_tasks=int(limits.max_tasks is not None)
    )
    free = math.inf if limits.max_tasks is None else limits.max_tasks - tasks
    if limits.rate is None:
        return Room(free, callers=callers)
    interval = 1 / limits.rate
    if not now - _RATE_SLACK <= next_at <= now + interval + _CLOCK_SKEW:
        next_at = now  # it has been idle, or the clock was set back
    if next_at > now:
        return Room(0, next_at - now, callers)
    return Room(min(free, 1 + (now - next_at) // interval), interval, callers, next_at)


def _as_seen(send: Send) -> dict[str, Any]:
    return {"key": send.key, "state": send.state, "tries": send.tries, "content": send.content}


def _of_try(send: Send, try_id: str) -> dict[str, Any]:
    """What finds a try that `recover` has made unsure, and undoes that unless it was reported."""
    before = {"unsure_at": send.unsure_at, "reported": send.reported}
    return {"key": send.key, "try_id": try_id, **before}


def key_conflict(name: str) -> KeyConflict:
    return KeyConflict(
        f"the key {name!r} was used before with different content. Repeat that call exactly, or "
        "give this one a key of its own"
    )


def _require_same_content(content: str, new: NewSend) -> None:
    if content != new.content:
        raise key_conflict(new.name)


def _failure_notice(send: Send, now: float) -> Notice:
    failed = SendFailure(
        key=send.name or send.key,
        source=send.source,
        state=send.state,
        ref=send.ref,
        topic=send.topic,
        error=send.error or "",
    )
    notice_id = digest(send.key, "send_failure", send.tries, now)
    return Notice(
        task_key=notice_id,
        kind="send_failure",
        id=notice_id,
        payload=dumps(asdict(failed)),
        source=send.source,
        ref=send.ref,
        topic=send.topic,
    )
