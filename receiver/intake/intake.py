"""The one way into the ledger, for pushes, replayed files and agents' answers."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from receiver.dedupe import Delivery
from receiver.dedupe.keys import identify, sender_key_digest
from receiver.errors import InvalidPayload, LedgerUnavailable
from receiver.intake.backlog import Backlog
from receiver.intake.pending import PendingPushes, Submit
from receiver.intake.push import Push, PushIds, UnknownToken, sender_key, sender_keys
from receiver.intake.spool import Spool, SpoolStatus
from receiver.ledger.deliveries.entries import Body, Entry, Invalid, Receipt, Reconciling
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.logs import log
from receiver.protocol.decode import decode
from receiver.protocol.events import Event
from receiver.settings import Settings, Source

__all__ = ["Intake", "Receipt", "SpoolStatus", "sender_key", "sender_keys"]

_NO_TASK = ""  # stands for the task key of a body that is not an update


class Intake:
    """Decodes deliveries and records them in the order of the calls, after any that are spooled."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        # Called with the source and the receipt of each push or replayed delivery, once recorded.
        self.observers: list[Callable[[str, Receipt], None]] = []
        self.new_push_id = PushIds().new
        self._ledger = ledger
        self._listening_since = ledger.clock.now()
        self._spool = Spool(settings.spool_path, settings.max_spool_bytes)
        self._backlog = Backlog(self._spool, ledger.health, self._record_spooled)
        self._pending = PendingPushes(self._spool, self._backlog)
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Use these settings for the deliveries that follow. The spool keeps its path."""
        self._settings = settings
        self._spool.limit = settings.max_spool_bytes
        self._max_kept = (settings.max_refused, settings.max_refused_bytes)

    def push(
        self, push: Push, check: Callable[[Event], None] | None = None
    ) -> asyncio.Future[Receipt]:
        """Record a push that its sender may never repeat. `check` may raise to refuse it.

        If the ledger cannot commit, the push is spooled and the future raises `NotCommitted`.
        """
        item = self._decode_push(push)
        if check and isinstance(item, Entry):
            check(item.delivery.event)
        if push.unchecked_tokens:
            return self._pending.add(
                push, _task_key(item), lambda: asyncio.create_task(self._check_and_record(push))
            )
        return self._pending.add(push, _task_key(item), partial(self._record, item))

    def receive(
        self,
        content: bytes | Event,
        *,
        source: str,
        sender_key: str | None = None,
        former_sender_key: str | None = None,
        token: str | None = None,
        replay: str | None = None,
        ref: str | None = None,
        labels: TaskLabels = NO_LABELS,
        as_of: int | None = None,
        streamed: bool = False,
    ) -> asyncio.Future[Receipt]:
        """Queue a delivery whose caller can repeat it. The future resolves once it is on disk.

        `token` is the hash of a one-task token, and `replay` names the replay that this is part of.
        """
        self._settings.source(source)
        if ref is not None:
            labels = TaskLabels(ref=ref).filled_from(labels)
        if not isinstance(content, bytes):
            raw = Body(source=source, sender_key=None, token=token, content=b"", max_kept=None)
            entry = self._entry(content, raw, labels, as_of=as_of, streamed=streamed)
            return self._after_spooled(_task_key(entry), partial(self._ledger.record, entry))
        # A replayed body is still in its file, so it need not be kept if it is refused.
        max_kept = None if replay else self._max_kept
        raw = Body(
            source=source, sender_key=sender_key, token=token, content=content, max_kept=max_kept
        )
        item = self._decode(raw, labels, former_sender_key, replay=replay)
        return self._after_spooled(_task_key(item), partial(self._record, item))

    async def feed(
        self,
        event: Event,
        *,
        source: str,
        as_of: int | None,
        token: str | None = None,
        labels: TaskLabels = NO_LABELS,
        streamed: bool = False,
    ) -> Receipt:
        """Record an agent's answer, or an event of its stream. Neither is ever a redelivery.

        `as_of` is how many updates the task had when the agent was asked.
        """
        return await self.receive(
            event, source=source, as_of=as_of, token=token, labels=labels, streamed=streamed
        )

    async def record_spooled(self, task_key: str) -> None:
        """Record the pushes of this task that wait in the spool."""
        if not self._backlog.is_clear(task_key):
            record = partial(self._backlog.record_task, task_key)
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

    def _after_spooled(self, task_key: str, submit: Submit) -> asyncio.Future[Receipt]:
        if self._backlog.is_clear(task_key):
            return submit()

        async def record() -> Receipt:
            await self._backlog.record_task(task_key)
            return await submit()

        return asyncio.shield(self._backlog.in_line(task_key, record))

    async def _record_spooled(self, push: Push) -> None:
        try:
            await self._check_and_record(push)
        except UnknownToken as error:
            log.warning("spool.dropped", source=push.source, reason=str(error))
        except LedgerUnavailable:
            raise
        except Exception as error:
            # Kept as a refused body, where it can be replayed and does not block its task.
            reason = f"the spooled push could not be recorded ({type(error).__name__})"
            await self._record(Invalid(body=self._body(push), reason=reason))

    async def _check_and_record(self, push: Push) -> Receipt:
        for token in push.unchecked_tokens:
            if await self._ledger.tokens.known_hash(push.source, token):
                push = replace(push, token=token)
                break
        if push.needs_token and push.token is None:
            raise UnknownToken("The token is not one of this source's.")
        return await self._record(self._decode_push(push))

    def _body(self, push: Push) -> Body:
        return Body(
            source=push.source,
            sender_key=push.sender_key,
            token=push.token,
            content=push.body,
            max_kept=self._max_kept,
        )

    def _decode_push(self, push: Push) -> Entry | Invalid:
        labels = TaskLabels(traceparent=push.traceparent) if push.traceparent else NO_LABELS
        return self._decode(self._body(push), labels, push.former_sender_key, push_id=push.id)

    def _decode(
        self,
        body: Body,
        labels: TaskLabels,
        former_sender_key: str | None,
        *,
        replay: str | None = None,
        push_id: str | None = None,
    ) -> Entry | Invalid:
        settings = self._settings
        try:
            event = decode(
                body.content, max_depth=settings.max_depth, max_id_length=settings.max_id_length
            )
        except InvalidPayload as error:
            return Invalid(body=body, reason=str(error))
        return self._entry(event, body, labels, former_sender_key, replay=replay, push_id=push_id)

    def _entry(
        self,
        event: Event,
        body: Body,
        labels: TaskLabels,
        former_sender_key: str | None = None,
        *,
        replay: str | None = None,
        push_id: str | None = None,
        as_of: int | None = None,
        streamed: bool = False,
    ) -> Entry:
        settings, source, key = self._settings, body.source, body.sender_key
        # A spooled push may outlive its source's settings.
        rules = settings.sources.get(source) or Source()
        versions = identify(source, event)
        delivery = Delivery(
            source=source,
            event=event,
            versions=versions,
            sender_key=key,
            replay=replay,
            collapse=rules.repeated_chunks == "collapse",
            as_of=as_of,
            streamed=streamed,
            # Any other push is known again by its content.
            arrival=push_id if versions.unversioned else None,
        )
        return Entry(
            delivery=delivery,
            body=body,
            sender_key=key and sender_key_digest(source, key),
            former_sender_key=former_sender_key and sender_key_digest(source, former_sender_key),
            reconciling=self._reconciling() if rules.agent else None,
            labels=labels,
            ending_grace=settings.ending_grace,
        )

    def _reconciling(self) -> Reconciling:
        return Reconciling(
            after=self._settings.first_check,
            hold=self._settings.reconcile_hold,
            listening_since=self._listening_since,
        )

    def _record(self, item: Entry | Invalid) -> asyncio.Future[Receipt]:
        commit = self._ledger.record(item)
        commit.add_done_callback(partial(self._report, item.body.source))
        return commit

    def _report(self, source: str, commit: asyncio.Future[Receipt]) -> None:
        if commit.cancelled():
            return
        if error := commit.exception():
            self._listening_since = self._ledger.clock.now()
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


def _task_key(item: Entry | Invalid) -> str:
    return item.delivery.versions.task if isinstance(item, Entry) else _NO_TASK
