"""The one way into the ledger, for pushes, replayed files and agents' answers."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from receiver.dedupe.keys import identify, sender_key_digest
from receiver.errors import InvalidPayload, LedgerUnavailable
from receiver.intake.backlog import AwaitingSend, Backlog
from receiver.intake.ledger_files import claim_files
from receiver.intake.pending import PendingPushes
from receiver.intake.push import Push, Sender, UnknownToken, WrongTask
from receiver.intake.spool import Spool, SpoolStatus
from receiver.ledger.deliveries.entries import Entry, Invalid, Receipt, Rules
from receiver.ledger.deliveries.lookups import Lookups
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.logs import log
from receiver.protocol.decode import decode
from receiver.protocol.events import Event
from receiver.settings import Settings, Source

__all__ = ["Intake", "Receipt", "SpoolStatus"]

_NO_TASK = ""  # stands for the task key of a body that is not an update
_REMOVED_SOURCE = Source()  # a spooled push may outlive its source's settings
_CLOCK_SKEW = 60.0  # seconds by which the clock of a process that sends may be ahead of ours
_OUR_OWN_CODE = Sender()  # the sender of whatever does not come through the webhook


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
        self._pending = PendingPushes(self._spool, self._backlog)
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
            ending_grace=settings.ending_grace,
            listening_since=self._listening_since,
            max_task_bytes=settings.max_task_bytes,
            max_refused=settings.max_refused,
            max_refused_bytes=settings.max_refused_bytes,
        )

    def receive(
        self,
        content: bytes | Event,
        *,
        source: str,
        labels: TaskLabels = NO_LABELS,
        token: str | None = None,
        sender_key: str | None = None,
        former_sender_key: str | None = None,
        sender: Sender | None = None,
        replay: str | None = None,
        as_of: int | None = None,
        streamed: bool = False,
    ) -> asyncio.Future[Receipt]:
        """Queue a body, or an agent's decoded answer. The future resolves once it is on disk.

        `token` is the hash of a one-task token. The last four say how the delivery came:

        - `sender`: to the webhook. Nobody may ever repeat it, so it is spooled if the ledger
          cannot commit. If that fails too, the future raises `NotSpooled`.
        - `replay`: from a file, as part of the replay with this name.
        - `as_of`: as the answer to a call, made when the task had so many updates.
        - `streamed`: as an event of the agent's stream.
        """
        if sender is None:
            self._settings.source(source)
        shown = sender or _OUR_OWN_CODE
        is_body = isinstance(content, bytes)
        push = Push(
            id=next(self._push_ids) if sender else "",
            source=source,
            body=content if isinstance(content, bytes) else b"",
            sender_key=sender_key,
            former_sender_key=former_sender_key,
            token=token or shown.token,
            unchecked_tokens=shown.unchecked_tokens,
            needs_token=shown.needs_token,
            needs_known_task=shown.needs_known_task,
            received_at=self._ledger.clock.now(),
            traceparent=labels.traceparent,
        )
        item = self._decode(push, content, labels, replay, as_of, streamed)
        task_key = item.versions.task if isinstance(item, Entry) else _NO_TASK
        submit = partial(self._record if is_body else self._ledger.record, item)
        if sender:
            if sender.claims and isinstance(item, Entry):
                _check_claimed_task(sender.claims.get("taskId"), item.event)
            if push.unchecked_tokens or push.needs_known_task:
                return self._pending.add(
                    push, task_key, partial(self._check_and_record, push, item)
                )
            return self._pending.add(push, task_key, submit, item)
        if self._backlog.is_clear(task_key):
            return submit()

        async def record_after_spooled() -> Receipt:
            await self._backlog.record_task(task_key, item)
            return await submit()

        return asyncio.shield(self._backlog.in_line(task_key, record_after_spooled))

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
    ) -> Entry | Invalid:
        settings, source = self._settings, push.source
        if isinstance(content, bytes):
            try:
                content = decode(
                    content, max_depth=settings.max_depth, max_id_length=settings.max_id_length
                )
            except InvalidPayload as error:
                return self._invalid(push, str(error), replay)
        of_source = settings.sources.get(source, _REMOVED_SOURCE)
        versions = identify(source, content)
        key, former_key = push.sender_key, push.former_sender_key
        return Entry(
            source=source,
            event=content,
            versions=versions,
            sender_key=key,
            replay=replay,
            collapse=of_source.repeated_chunks == "collapse",
            as_of=as_of,
            streamed=streamed,
            # Any other push is known again by its content.
            arrival=push.id if push.id and versions.unversioned else None,
            body=push.body,
            token=push.token,
            labels=labels,
            key_digest=key and sender_key_digest(source, key),
            former_key_digest=former_key and sender_key_digest(source, former_key),
            has_agent=of_source.agent is not None,
            rules=self._rules,
        )

    def _invalid(self, push: Push, reason: str, replay: str | None = None) -> Invalid:
        return Invalid(
            source=push.source,
            body=push.body,
            sender_key=push.sender_key,
            token=push.token,
            replay=replay,
            reason=reason,
            rules=self._rules,
        )

    async def _record_spooled(self, push: Push, newer: Entry | Invalid | None) -> None:
        """`newer` is a trusted delivery of the same task, which waits behind this one."""
        labels = TaskLabels(traceparent=push.traceparent)
        if push.needs_known_task and isinstance(newer, Entry):
            push = replace(push, needs_known_task=False, token=newer.token)
            labels = newer.labels.filled_from(labels)
        try:
            await self._check_and_record(push, self._decode(push, push.body, labels))
        except (UnknownToken, WrongTask) as error:
            log.warning("spool.dropped", source=push.source, reason=str(error))
        except LedgerUnavailable:
            raise
        except Exception as error:
            # Kept as a refused body, where it can be replayed and does not block its task.
            reason = f"the spooled push could not be recorded ({type(error).__name__})"
            await self._record(self._invalid(push, reason))

    async def _check_and_record(self, push: Push, item: Entry | Invalid) -> Receipt:
        """Record a push if the ledger shows what its headers could not."""
        for token in push.unchecked_tokens:
            if await self._ledger.tokens.known_hash(push.source, token):
                return await self._record(replace(item, token=token))
        if push.needs_token:
            raise UnknownToken("The token is not one of this source's.")
        if push.needs_known_task and isinstance(item, Entry):
            await self._require_known_task(push, item.versions.task)
        return await self._record(item)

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
            "A JWT without an audience is accepted only for a task that this receiver has sent "
            "or tracks. For any other, send a token too."
        )

    def _record(self, item: Entry | Invalid) -> asyncio.Future[Receipt]:
        commit = self._ledger.record(item)
        commit.add_done_callback(partial(self._report, item.source))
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


def _check_claimed_task(claimed: object, event: Event) -> None:
    if claimed not in (None, event.task_id):
        raise WrongTask("The JWT's taskId names another task than the body does.")
