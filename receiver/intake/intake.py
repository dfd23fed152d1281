"""The one way into the ledger, for pushes, replayed files and agents' answers."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from receiver.dedupe import Delivery
from receiver.dedupe.keys import identify, sender_key_digest
from receiver.errors import InvalidPayload, LedgerUnavailable
from receiver.ledger.deliveries.entries import (
    NO_LABELS,
    Body,
    Entry,
    Invalid,
    Receipt,
    Reconciling,
    TaskLabels,
)
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.protocol.decode import decode
from receiver.protocol.events import Event
from receiver.settings import Settings

__all__ = ["Intake", "Receipt", "sender_key"]


def sender_key(headers: Mapping[str, str]) -> str | None:
    """The key by which the sender names a delivery. Header names are in lower case."""
    key = headers.get("idempotency-key", "").strip()
    if len(key) > 1 and key[0] == key[-1] == '"':
        key = key[1:-1].replace('\\"', '"').replace("\\\\", "\\")
    return key or headers.get("webhook-id", "").strip() or None


class Intake:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.observers: list[Callable[[str, Receipt], None]] = []
        self._ledger = ledger
        self._clock = ledger.clock
        self._listening_since = self._clock.now()
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Use these settings for the deliveries that follow."""
        self._settings = settings
        self._max_kept = (settings.max_refused, settings.max_refused_bytes)

    def receive(
        self,
        body: bytes,
        *,
        source: str,
        sender_key: str | None = None,
        token: str | None = None,
        replay: str | None = None,
        ref: str | None = None,
        labels: TaskLabels = NO_LABELS,
        check: Callable[[Event], None] | None = None,
    ) -> asyncio.Future[Receipt]:
        """Queue a delivery. The future resolves once it, or its refusal, is on disk.

        Deliveries are recorded in the order of the calls. `token` is the hash of a one-task token,
        and `replay` names the replay that this is part of. `check` may raise to stop it.
        """
        settings = self._settings
        # A replayed body is still in its file, so it need not be kept if it is refused.
        raw = Body(source, sender_key, token, body, None if replay else self._max_kept)
        try:
            event = decode(body, max_depth=settings.max_depth, max_id_length=settings.max_id_length)
        except InvalidPayload as error:
            answer = self._ledger.record(Invalid(raw, str(error)))
        else:
            if check:
                check(event)
            if ref is not None:
                labels = TaskLabels(ref=ref).filled_from(labels)
            answer = self._ledger.record(self._entry(event, raw, labels, replay=replay))
        answer.add_done_callback(partial(self._report, source))
        return answer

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
        """Record an agent's answer. It is no redelivery, so it wakes no run.

        `as_of` is how many updates the task had when the agent was asked.
        """
        raw = Body(source, None, token, b"", None)
        return await self._ledger.record(
            self._entry(event, raw, labels, as_of=as_of, streamed=streamed)
        )

    def _entry(
        self,
        event: Event,
        body: Body,
        labels: TaskLabels,
        *,
        replay: str | None = None,
        as_of: int | None = None,
        streamed: bool = False,
    ) -> Entry:
        source, key = body.source, body.sender_key
        rules = self._settings.source(source)
        delivery = Delivery(
            source=source,
            event=event,
            versions=identify(source, event),
            sender_key=key,
            replay=replay,
            collapse=rules.repeated_chunks == "collapse",
            as_of=as_of,
            streamed=streamed,
        )
        return Entry(
            delivery=delivery,
            body=body,
            sender_key=key and sender_key_digest(source, key),
            reconciling=self._reconciling() if rules.agent else None,
            labels=labels,
            ending_grace=self._settings.ending_grace,
        )

    def _reconciling(self) -> Reconciling:
        settings = self._settings
        return Reconciling(settings.reconcile_after, settings.reconcile_hold, self._listening_since)

    def _report(self, source: str, answer: asyncio.Future[Receipt]) -> None:
        if answer.cancelled():
            return
        if error := answer.exception():
            self._listening_since = self._clock.now()
            unexpected = None if isinstance(error, LedgerUnavailable) else error
            log.error("delivery.failed", source=source, error=str(error), cause=unexpected)
            return
        receipt = answer.result()
        if receipt.reason is None:
            event = f"delivery.{receipt.result}"
            log.info(event, source=source, task=receipt.task_id, update=receipt.update)
        else:
            log.warning(
                "delivery.refused", source=source, task=receipt.task_id, reason=receipt.reason
            )
        for observer in self.observers:
            observer(source, receipt)
