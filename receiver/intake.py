"""The one way into the ledger, for pushes, replayed files and agents' answers."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

import structlog

from receiver.errors import InvalidPayload, LedgerUnavailable
from receiver.ledger.entries import Entry, Receipt, Reconciling, Refusal
from receiver.ledger.ledger import Ledger
from receiver.protocol.decode import decode
from receiver.protocol.events import Event
from receiver.protocol.identity import Delivery
from receiver.protocol.versions import identify, sender_key_digest
from receiver.settings import Settings

__all__ = ["Intake", "Receipt", "sender_key"]

log = structlog.get_logger()


def sender_key(headers: Mapping[str, str]) -> str | None:
    """The key by which the sender names a delivery. Header names are in lower case."""
    key = headers.get("idempotency-key", "").strip()
    if len(key) > 1 and key[0] == key[-1] == '"':
        key = key[1:-1].replace('\\"', '"').replace("\\\\", "\\")
    return key or headers.get("webhook-id", "").strip() or None


class Intake:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.observers: list[Callable[[str, Receipt], None]] = []
        self._writer = ledger.writer
        self._settings = settings
        self._reconciling = Reconciling(settings.reconcile_after, settings.reconcile_hold)
        self._loop = asyncio.get_running_loop()

    def submit(
        self,
        body: bytes,
        *,
        source: str,
        sender_key: str | None = None,
        token: str | None = None,
        replay: str | None = None,
        ref: str | None = None,
        check: Callable[[Event], None] | None = None,
    ) -> asyncio.Future[Receipt]:
        """Queue a delivery. The future resolves once it, or its refusal, is on disk.

        Deliveries are recorded in the order of the calls. `token` is the hash of a one-task token,
        and `replay` names the replay that this is part of. `check` may raise to stop it.
        """
        settings = self._settings
        answer: asyncio.Future[Receipt] = self._loop.create_future()

        def refuse(receipt: Receipt) -> None:
            caps = (settings.max_refused, settings.max_refused_bytes)
            kept = self._writer.record(
                Refusal(source, receipt.reason or "", sender_key, body, *caps)
            )
            kept.add_done_callback(partial(settle, receipt))

        def settle(refused: Receipt | None, done: asyncio.Future[Receipt]) -> None:
            try:
                receipt = done.result()
                if receipt.result == "conflict":
                    return refuse(receipt)
            except Exception as error:
                unexpected = None if isinstance(error, LedgerUnavailable) else error
                log.error("delivery.failed", source=source, error=str(error), exc_info=unexpected)
                if not answer.done():
                    answer.set_exception(error)
                return
            if not answer.done():
                answer.set_result(refused or receipt)
            self._report(source, refused or receipt)

        try:
            event = decode(body, max_depth=settings.max_depth, max_id_length=settings.max_id_length)
        except InvalidPayload as error:
            refuse(Receipt("invalid", reason=str(error)))
            return answer
        if check:
            check(event)
        entry = self._entry(event, source, len(body), sender_key, token, replay, ref)
        self._writer.record(entry).add_done_callback(partial(settle, None))
        return answer

    receive = submit

    async def feed(
        self, event: Event, *, source: str, as_of: int, token: str | None = None
    ) -> Receipt:
        """Record an agent's answer. It is no redelivery, so it wakes no run.

        `as_of` is how many updates the task had when the agent was asked.
        """
        return await self._writer.record(self._entry(event, source, 0, token=token, as_of=as_of))

    def _entry(
        self,
        event: Event,
        source: str,
        size: int,
        key: str | None = None,
        token: str | None = None,
        replay: str | None = None,
        ref: str | None = None,
        as_of: int | None = None,
    ) -> Entry:
        rules = self._settings.source(source)
        collapse = rules.repeated_chunks == "collapse"
        return Entry(
            Delivery(source, event, identify(source, event), key, replay, collapse, as_of),
            key and sender_key_digest(source, key),
            token,
            ref,
            self._reconciling if rules.agent else None,
            size,
        )

    def _report(self, source: str, receipt: Receipt) -> None:
        if receipt.reason is None:
            event = f"delivery.{receipt.result}"
            log.info(event, source=source, task=receipt.task_id, update=receipt.update)
        else:
            log.warning(
                "delivery.refused", source=source, task=receipt.task_id, reason=receipt.reason
            )
        for observer in self.observers:
            observer(source, receipt)
