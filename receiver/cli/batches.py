"""`receiver send --batch`, which reads a file of prompts, and `receiver results`."""

import asyncio
import io
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, Unpack

import click
import msgspec
import structlog
from structlog.typing import EventDict

from receiver import batches
from receiver.cli import output
from receiver.cli.process import fail_if
from receiver.cli.target import Target, command
from receiver.errors import InvalidPayload
from receiver.ledger.sends.batches import BatchProgress, BatchRow
from receiver.protocol import jsontext
from receiver.protocol.model import Content
from receiver.protocol.text_files import open_text
from receiver.wiring import Components

_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_TABLES = (".csv", ".tsv", ".json", ".xlsx")  # whose lines are not prompts


class _Item(msgspec.Struct, forbid_unknown_fields=True):
    ref: str | int
    content: str | list[Any] | dict[str, Any]


def read_items(file: io.BufferedReader) -> tuple[dict[str, Content], dict[str, int]]:
    """Each item's content and line number, by ref. The ref of a plain prompt is 1, 2, and so on."""
    name = str(getattr(file, "name", "")).lower()
    if name.endswith(_TABLES):
        raise InvalidPayload(
            f"{file.name}: save the prompts as .txt, one a line, or as .jsonl with ref and content"
        )
    items: dict[str, Content] = {}
    lines: dict[str, int] = {}
    for number, line in _lines(file):
        try:
            if _NOT_TEXT.search(line):
                raise InvalidPayload("it is not UTF-8. Save the file as UTF-8")
            item = _Item(len(items) + 1, line)
            if name.endswith((".jsonl", ".ndjson")):
                item = msgspec.convert(jsontext.loads(line), _Item)
            if (ref := str(item.ref)) in items:
                raise InvalidPayload(f"the ref {ref!r} is on line {lines[ref]} too")
            if len(items) == batches.MAX_ITEMS:
                raise InvalidPayload(f"a batch has at most {batches.MAX_ITEMS:,} items")
        except (InvalidPayload, msgspec.ValidationError) as error:
            reason = str(error).replace("the body", "it")
            raise InvalidPayload(f"{file.name}, line {number}: {reason}") from None
        items[ref], lines[ref] = item.content, number
    return items, lines


def _lines(file: io.BufferedReader) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with open_text(file, "surrogateescape") as text:
            for number, line in enumerate(text, 1):
                # Files that were joined have a byte-order mark where each began.
                if line := line.removeprefix("\ufeff").strip():
                    yield number, line
    except UnicodeError as error:
        raise InvalidPayload(f"{file.name}, after line {number}: {error}") from None


async def send_file(
    target: Target,
    name: str,
    file: io.BufferedReader,
    *,
    wait: bool,
    **options: Unpack[batches.BatchOptions],
) -> None:
    """Store a batch. With `wait`, exit with 1 unless every item is completed."""
    items, lines = read_items(file)
    async with target.open(create=True) as parts:
        batch = await batches.send_batch(
            parts.settings,
            parts.ledger,
            name,
            items,
            lambda ref: f"{file.name}, line {lines[ref]}",
            **options,
        )
        if wait:
            batch = (await _wait_for(parts, await batches.find_batch(parts.ledger, name))).batch
    items_by_state = output.count(batch.size, "item") + _counts(batch.counts)
    target.report(batch, f"{output.printable(name)}: {items_by_state}")
    fail_if(wait and batch.counts.get("completed", 0) < batch.size)


async def _wait_for(parts: Components, row: BatchRow) -> BatchProgress:
    """Show a progress bar. This process makes the sends itself while no sidecar does."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    console, told = Console(stderr=True, markup=False, highlight=False, emoji=False), set[str]()

    def tell_once(_logger: object, _level: str, event: EventDict) -> EventDict:
        """Log lines would break the bar, and a busy agent's refusals would fill the screen."""
        if "error" not in event:
            return event
        if (line := f"{event['event']}: {event['error']}") not in told:
            told.add(line)
            console.print(output.printable(line), soft_wrap=True)
        raise structlog.DropEvent

    if console.is_terminal and parts.settings.log_level == "info":
        structlog.get_config()["processors"].insert(0, tell_once)
    async with parts.agents.following([row.source]):
        with Progress(*columns, console=console) as bar:
            shown = bar.add_task("", total=row.size)
            while True:
                began = time.monotonic()
                progress = await parts.ledger.batches.progress(row)
                description = _counts(progress.counts).removeprefix(", ")
                bar.update(shown, completed=row.size - progress.open, description=description)
                if not progress.open:
                    await parts.ledger.batches.finish_settled(row.source, {})
                    return progress
                await asyncio.sleep(0.2 + 10 * (time.monotonic() - began))


def _counts(counts: dict[str, int]) -> str:
    return "".join(f", {count:,} {state}" for state, count in counts.items())


@command(json=False)
@click.argument("name")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV in place of JSON lines.")
async def results(target: Target, name: str, as_csv: bool) -> None:
    """Print a batch's results as they stand: one JSON line for each item, in the batch's order."""
    async with target.open() as parts:
        items = batches.read_results(parts.ledger, await batches.find_batch(parts.ledger, name))
        if not as_csv:
            async for item in items:
                output.print_json(item)
            return
        async for row in batches.as_csv(items):
            if sys.stdout.isatty():
                print(output.printable(row.rstrip("\r\n")))
            else:
                sys.stdout.buffer.write(row.encode())
