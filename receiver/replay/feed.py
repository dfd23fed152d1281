"""Feeding the entries of payload files to the intake, in order and in bounded memory."""

import asyncio
import threading
import uuid
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from receiver.errors import SetupError
from receiver.intake.intake import Intake, Receipt
from receiver.intake.push import sender_keys
from receiver.ledger.tasks.labels import TaskLabels
from receiver.replay.files import FileEntry
from receiver.settings import DEFAULT_SOURCE, Settings

_BATCH_ENTRIES = 256
_BATCH_BYTES = 8 * 2**20


async def replay(
    settings: Settings, intake: Intake, entries: Iterable[FileEntry], *, source: str | None = None
) -> AsyncGenerator[tuple[FileEntry, Receipt], None]:
    """Each entry with its receipt, once it is committed. `source` overrides the entries' own."""
    replay_id = uuid.uuid4().hex

    def submit(entry: FileEntry) -> asyncio.Future[Receipt]:
        name = source or entry.source or DEFAULT_SOURCE
        if problem := objection(entry, name, settings):
            refused = asyncio.get_running_loop().create_future()
            refused.set_result(Receipt(result="invalid", reason=problem))
            return refused
        # A capture gets the key that its push got.
        signed = bool(settings.source(name).signing_secrets)
        key, former_key = sender_keys(entry.headers, signed=signed)
        return intake.receive(
            entry.body,
            source=name,
            sender_key=key,
            former_sender_key=former_key,
            replay=replay_id,
            labels=TaskLabels(ref=entry.ref, topic=entry.topic),
        )

    async with aclosing(batches(entries)) as incoming:
        async for batch in incoming:
            # Submitted together, so that they share a commit.
            receipts = await asyncio.gather(*map(submit, batch))
            for pair in zip(batch, receipts, strict=True):
                yield pair


def objection(entry: FileEntry, source: str, settings: Settings) -> str | None:
    """Why the webhook would not have let this entry reach the intake."""
    try:
        settings.source(source)
    except SetupError as error:
        return str(error)
    if len(entry.body) > settings.max_body_bytes:
        return f"the body is over max_body_bytes ({settings.max_body_bytes:,})"
    return entry.problem


async def batches(entries: Iterable[FileEntry]) -> AsyncGenerator[list[FileEntry], None]:
    """Whatever has been read since the last batch, up to a bound.

    The reading is done by a thread that nobody waits for, since a pipe may block for ever.
    """
    ahead = _ReadAhead(entries)
    try:
        while batch := await ahead.take():
            yield batch
    finally:
        ahead.close()


class _ReadAhead:
    def __init__(self, entries: Iterable[FileEntry]) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._room = threading.Condition()  # guards the fields below
        self._batch: list[FileEntry] = []
        self._bytes = 0
        self._ended = False
        self._error: Exception | None = None
        threading.Thread(target=self._read, args=[entries], name="reader", daemon=True).start()

    async def take(self) -> list[FileEntry]:
        while True:
            self._arrived.clear()
            with self._room:
                if self._error and not self._batch:
                    raise self._error
                if self._batch or self._ended:
                    batch, self._batch, self._bytes = self._batch, [], 0
                    self._room.notify()
                    return batch
            await self._arrived.wait()

    def close(self) -> None:
        with self._room:
            self._ended = True
            self._room.notify()

    def _read(self, entries: Iterable[FileEntry]) -> None:
        try:
            for entry in entries:
                with self._room:
                    self._room.wait_for(self._has_room)
                    if self._ended:
                        return
                    self._batch.append(entry)
                    self._bytes += len(entry.body)
                    if len(self._batch) == 1:
                        self._loop.call_soon_threadsafe(self._arrived.set)
        except Exception as error:
            self._error = error
        with self._room:
            if not self._ended:
                self._ended = True
                self._loop.call_soon_threadsafe(self._arrived.set)

    def _has_room(self) -> bool:
        return self._ended or (len(self._batch) < _BATCH_ENTRIES and self._bytes < _BATCH_BYTES)
