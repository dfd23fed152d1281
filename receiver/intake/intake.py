"""The one way into the ledger, for pushes, replayed files and agents' answers."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from receiver.dedupe.keys import Versions, identify, sender_key_digest
from receiver.errors import InvalidPayload, LedgerUnavailable
from receiver.intake.backlog import AwaitingSend, Backlog
from receiver.intake.ledger_files import claim_files
from receiver.intake.pending import PendingPushes
from receiver.intake.push import Push, UnknownToken, WrongTask
from receiver.intake.spool import Spool, SpoolStatus
from receiver.ledger.deliveries.entries import Entry, Receipt, Rules
from receiver.ledger.deliveries.lookups import Lookups
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.logs import log
from receiver.protocol.decode import decode
from receiver.protocol.events import Event, MessageEvent
from receiver.protocol.model import Message
from receiver.settings import Settings, Source

__all__ = ["Intake", "Receipt", "SpoolStatus"]

# What an entry has in place of an update, if its body is none.
_NO_EVENT = MessageEvent(task_id=None, context_id=None, message=Message(id="", role="agent"))
_NO_VERSIONS = Versions(task="", content="")
_REMOVED_SOURCE = Source()  # a spooled push may outlive its source's settings
_CLOCK_SKEW = 60.0  # seconds by which the clock of a process that sends may be ahead of ours


class Intake:
    """Decodes deliveries and records them in the order of the calls, after any that are spooled."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        # Called with the source and the receipt of each push or replayed delivery, once recorded.
        self.observers: list[Callable[[str, Receipt], None]] = []
        self._ledger = ledger
        self._lookups = Lookups(ledger.db)
        self._listening_since = ledger.clock.now()
        # Ids that no other process or restart makes.
        self._push_ids = map(f"d{secrets.token_hex(8)}{{:x}}".format, itertools.count())
        self._spool = Spool(settings.spool_path, settings.max_spool_bytes)
        self._backlog = Backlog(self._spool, ledger.health, self._record_spooled)
        self._pending = PendingPushes(self._spool, self._backlog, self._record_push)
        self.reconfigure(settings)

    async def open(self, *, may_write: bool) -> None:
        """Find the ledger's spool and token. Call it before the first delivery."""
        await claim_files(self._ledger, self._settings, self._spool, may_write=may_write)

    def reconfigure(self, settings: Settings) -> None:
        """Use these settings for the deliveries that follow. The spool keeps its path."""
        self._settings = settings
        self._spool.limit = settings.max_spool_bytes
        self._rules = Rules(
            first_check=settings.first_check,
            reconcile_hold=settings.reconcile_hold,
            reconcile_max=settings.reconcile_max,
            ending_grace=settings.ending_grace,
            listening_since=self._listening_since,
            max_task_bytes=settings.max_task_bytes,
            max_refused=settings.max_refused,
            max_refused_bytes=settings.max_refused_bytes,
        )

    def receive(
        self,
        content: Push | bytes | Event,
        *,
        source: str,
        labels: TaskLabels = NO_LABELS,
        token: str | None = None,
        sender_key: str | None = None,
        former_sender_key: str | None = None,
        replay: str | None = None,
        as_of: int | None = None,
        streamed: bool = False,
    ) -> asyncio.Future[Receipt]:
        """Queue a push, a body or an agent's answer. The future resolves once it is on disk.

        Nobody may ever repeat a `Push`, so it is spooled if the ledger cannot commit. If that
        fails too, the future raises `NotSpooled`. The options are for other deliveries:

        - `token`: the hash of a one-task token.
        - `replay`: it is from a file, as part of the replay with this name.
        - `as_of`: it is the answer to a call, made when the task had so many updates.
        - `streamed`: it is an event of the agent's stream.
        """
        if isinstance(content, Push):
            content.id, content.received_at = next(self._push_ids), self._ledger.clock.now()
            entry = self._decode(content, content.body, _labels(content))
            if content.claimed_task not in (None, entry.event.task_id) and not entry.invalid:
                raise WrongTask("The JWT's taskId names another task than the body does.")
            content.claimed_task = None  # so that no claim reaches the spool
            return self._pending.add(content, entry)

        self._settings.source(source)
        push = Push(
            source=source, token=token, sender_key=sender_key, former_sender_key=former_sender_key
        )
        entry = self._decode(push, content, labels, replay, as_of, streamed)
        record = self._record if isinstance(content, bytes) else self._ledger.record
        if self._backlog.is_clear(entry.versions.task):
            return record(entry)

        async def record_after_spooled() -> Receipt:
            await self._backlog.record_task(entry.versions.task, entry)
            return await record(entry)

        return asyncio.shield(self._backlog.in_line(entry.versions.task, record_after_spooled))

    async def record_spooled(self, task_key: str) -> None:
        """Record the pushes of this task that wait in the spool."""
        if not self._backlog.is_clear(task_key):
            record = partial(self._backlog.record_task, task_key)
            with suppress(AwaitingSend):
                await asyncio.shield(self._backlog.in_line(task_key, record))

    def watch_spool(self) -> None:
        """Until `close`, record in the background what any process has left in the spool."""
        self._backlog.watch()

    def spool_status(self) -> SpoolStatus:
        """How full the spool is. Another process's changes show within seconds."""
        return self._spool.status()

    async def close(self) -> None:
        """Wait until each push is in the ledger or the spool. Call it before the ledger closes."""
        await self._pending.close()
        await self._backlog.close()
        await self._spool.close()

    def _decode(
        self,
        push: Push,
        content: bytes | Event,
        labels: TaskLabels,
        replay: str | None = None,
        as_of: int | None = None,
        streamed: bool = False,
    ) -> Entry:
        settings, source = self._settings, push.source
        event: Event
        body, invalid = b"", None
        if isinstance(content, bytes):
            body = content
            try:
                event = decode(
                    body, max_depth=settings.max_depth, max_id_length=settings.max_id_length
                )
            except InvalidPayload as error:
                event, invalid = _NO_EVENT, str(error)
        else:
            event = content
        of_source = settings.sources.get(source, _REMOVED_SOURCE)
        versions = _NO_VERSIONS if invalid else identify(source, event)
        key, former_key = push.sender_key, push.former_sender_key
        return Entry(
            source=source,
            event=event,
            versions=versions,
            sender_key=key,
            replay=replay,
            collapse=of_source.repeated_chunks == "collapse",
            as_of=as_of,
            streamed=streamed,
            # Any other push is known again by its content.
            arrival=push.id if push.id and versions.unversioned else None,
            body=body,
            token=push.token,
            labels=labels,
            key_digest=key and sender_key_digest(source, key),
            former_key_digest=former_key and sender_key_digest(source, former_key),
            has_agent=of_source.agent is not None,
            rules=self._rules,
            invalid=invalid,
        )

    async def _record_spooled(self, push: Push, newer: Entry | None) -> None:
        labels = _labels(push)
        if push.needs_known_task and newer and not newer.invalid:  # which shows whose task it is
            push = replace(push, needs_known_task=False, token=newer.token)
            labels = newer.labels.filled_from(labels)
        try:
            await self._record_push(push, self._decode(push, push.body, labels))
        except (UnknownToken, WrongTask) as error:
            log.warning("spool.dropped", source=push.source, reason=str(error))
        except LedgerUnavailable:
            raise
        except Exception as error:
            # Kept as a refused body, where it can be replayed and does not block its task.
            reason = f"the spooled push could not be recorded ({type(error).__name__})"
            empty = self._decode(push, b"", labels)
            await self._record(replace(empty, body=push.body, invalid=reason))

    def _record_push(self, push: Push, entry: Entry) -> Awaitable[Receipt]:
        return self._look_up_and_record(push, entry) if push.needs_lookup else self._record(entry)

    async def _look_up_and_record(self, push: Push, entry: Entry) -> Receipt:
        """Record a push if the ledger shows what its headers could not."""
        is_admitted = not push.needs_token
        for token in push.unchecked_tokens:
            if await self._ledger.tokens.known_hash(push.source, token):
                return await self._record(replace(entry, token=token))
            is_admitted = is_admitted or await self._lookups.is_generated(token)
        if not is_admitted:
            raise UnknownToken("The token is not one of this source's.")
        if push.needs_known_task and not entry.invalid:
            await self._require_known_task(push, entry.versions.task)
        return await self._record(entry)

    async def _require_known_task(self, push: Push, task_key: str) -> None:
        patience = self._settings.send_timeout
        is_known, is_sending = await self._lookups.task_or_send(
            task_key, push.source, push.received_at - patience, push.received_at + _CLOCK_SKEW
        )
        if is_known:
            return
        waited = self._ledger.clock.now() - max(push.received_at, self._listening_since)
        if is_sending and waited < patience:
            raise AwaitingSend("its task is unknown, and a send has yet to be answered")
        raise WrongTask(
            "This source has set no audience, so a JWT is enough only for a task that this "
            "receiver has sent or tracks. For any other, send a token too."
        )

    def _record(self, entry: Entry) -> asyncio.Future[Receipt]:
        commit = self._ledger.record(entry)
        commit.add_done_callback(partial(self._report, entry.source))
        return commit

    def _report(self, source: str, commit: asyncio.Future[Receipt]) -> None:
        if commit.cancelled():
            return
        if error := commit.exception():
            self._listening_since = self._ledger.clock.now()
            self.reconfigure(self._settings)
            unexpected = None if isinstance(error, LedgerUnavailable) else error
            log.error("delivery.failed", source=source, error=str(error), cause=unexpected)
            return
        receipt = commit.result()
        task = receipt.task_id
        if receipt.reason is None:
            log.info(f"delivery.{receipt.result}", source=source, task=task, update=receipt.update)
        else:
            log.warning("delivery.refused", source=source, task=task, reason=receipt.reason)
        if count := receipt.unrecognised_parts:
            log.warning("delivery.unrecognised_parts", source=source, task=task, count=count)
        for observer in self.observers:
            observer(source, receipt)


def _labels(push: Push) -> TaskLabels:
    return TaskLabels(traceparent=push.traceparent) if push.traceparent else NO_LABELS
