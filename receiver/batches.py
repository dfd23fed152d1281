"""Sending a batch, and reading its progress and its results."""

import asyncio
import csv
import io
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from msgspec import Struct
from msgspec.structs import astuple

from receiver.agents import calls
from receiver.errors import InvalidPayload, NotFound
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.batches import BatchRow, ItemRow
from receiver.ledger.tasks.notice import Batch
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Content, Task
from receiver.settings import DEFAULT_SOURCE, Settings

MAX_ITEMS = 250_000  # one transaction stores them, and on SQLite other writers wait for it
_STEP = 200  # items that are checked, or read, without a break
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@\-\uff1d\uff0b\uff20\uff0d]")


class BatchOptions(TypedDict, total=False):
    source: str
    topic: str | None
    deadline: float | None
    account: str | None


class ItemResult(Struct, frozen=True):
    """One row of a batch's results. `state` is its task's, "overdue", or else its send's."""

    ref: str | None
    state: str
    text: str
    data: Any
    error: str | None
    task_id: str | None


async def send_batch(
    settings: Settings,
    ledger: Ledger,
    name: str,
    items: Mapping[str, Content],
    where: Callable[[str], str] = lambda ref: f"the item {ref!r:.80}",
    /,
    **options: Unpack[BatchOptions],
) -> Batch:
    """`where` names an item in an error."""
    if unknown := options.keys() - BatchOptions.__optional_keys__:
        raise TypeError(f"a batch has no option {min(unknown)!r}")
    source, now, sends = options.get("source", DEFAULT_SOURCE), ledger.clock.now(), []
    calls.require_agent(settings, source)
    calls.require_text("the name of a batch", name)
    topic = calls.task_labels({**options, "ref": None}, now).topic
    if not isinstance(items, Mapping):
        raise InvalidPayload(
            f"items must map each ref to its content, and is a {type(items).__name__}"
        )
    if len(items) > MAX_ITEMS:
        raise InvalidPayload(f"a batch has at most {MAX_ITEMS:,} items. Split these {len(items):,}")
    for ref, content in list(items.items()):
        try:
            calls.require_text("ref", ref)
            sends.append(
                calls.new_send(settings, now, content, f"{name}/{ref}", ref=ref, **options)
            )
        except InvalidPayload as error:
            raise InvalidPayload(f"{where(ref)}: {error}") from None
        if len(sends) % _STEP == 0:
            await asyncio.sleep(0)
    await ledger.batches.add(name, source, topic, sends)
    batch = await get_batch(ledger, name)
    assert batch
    return batch


async def find_batch(ledger: Ledger, name: str) -> BatchRow:
    if row := await ledger.batches.find(name):
        return row
    raise NotFound(f"the ledger has no batch {name!r}")


async def get_batch(ledger: Ledger, name: str) -> Batch | None:
    row = await ledger.batches.find(name)
    return (await ledger.batches.progress(row)).batch if row else None


async def read_results(ledger: Ledger, batch: BatchRow) -> AsyncIterator[ItemResult]:
    """In the batch's order, a few at a time."""
    after = 0
    while items := await ledger.batches.items(batch, after=after, limit=_STEP):
        for result in await results_of(ledger, items):
            yield result
        after = items[-1].place


async def results_of(ledger: Ledger, items: Sequence[ItemRow]) -> list[ItemResult]:
    numbers = [item.task for item in items if item.task is not None]
    tasks = {row.number: task for row, task in await ledger.tasks.load_many(numbers)}
    return [_result(item, tasks.get(item.task or 0)) for item in items]


def _result(item: ItemRow, task: Task | None) -> ItemResult:
    error = item.error
    if task is None:
        return ItemResult(item.ref, item.state, "", None, error, item.task_id)
    if task.pruned:
        error = "its content is no longer in the ledger"
    elif item.state in ("failed", "rejected", "canceled"):
        error = task.status.text or f"the task ended as {item.state}"
    elif item.state == "overdue" and error is None:
        error = "its agent does not know it" if task.gone else "it has missed its deadline"
    return ItemResult(item.ref, item.state, task.text, task.data, error, item.task_id)


async def as_csv(results: AsyncIterator[ItemResult]) -> AsyncIterator[str]:
    """A header, and a row for each result."""
    yield _csv_row(ItemResult.__struct_fields__)
    async for result in results:
        ref, state, text, data, error, task_id = astuple(result)
        yield _csv_row([ref, state, text, None if data is None else dumps(data), error, task_id])


def _csv_row(cells: Iterable[str | None]) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    row = io.StringIO()
    texts = (f"'{cell}" if _FORMULA.match(cell or "") else cell for cell in cells)
    # All are quoted, since some spreadsheets also split at a semicolon.
    csv.writer(row, quoting=csv.QUOTE_ALL).writerow(texts)
    return row.getvalue().encode(errors="replace").decode()  # half a character has no UTF-8
