"""Printing. What senders and handlers wrote passes `printable` before it reaches a terminal."""

import json
import os
import sys
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import click
import msgspec

from receiver import logs
from receiver.ledger.reports.rows import Page

T = TypeVar("T")
Fetch = Callable[..., Awaitable[Page[T]]]

_PAGE = 500
_SCREEN = 50

limit_option = click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"The most to list.  [default: {_SCREEN}; all with --json]",
)

_COLOURS = {
    **dict.fromkeys(["accepted", "succeeded", "completed", "sent"], "green"),
    **dict.fromkeys(["duplicate", "retrying", "input-required", "auth-required"], "yellow"),
    **dict.fromkeys(["refused", "failed", "rejected", "held", "unsure"], "red"),
}


def printable(text: str, limit: int | None = None) -> str:
    """One line without control characters, cut to about `limit` characters."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 3] + "..."
    return logs.printable(text)


def word(name: str, width: int = 0) -> str:
    """A state or a delivery's result, in its colour on a terminal."""
    colour = _COLOURS.get(name) if sys.stdout.isatty() and not os.getenv("NO_COLOR") else None
    padding = " " * (width - len(name))
    return (click.style(name, fg=colour) if colour else name) + padding


def count(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def note(text: str) -> None:
    """Something that is not the command's result."""
    print(text, file=sys.stderr)


def to_json(value: object, indent: int | None = None) -> str:
    """In ASCII, so that lone surrogates survive and no control character reaches a terminal."""
    return json.dumps(value, indent=indent, default=_json_value)


def _json_value(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def print_json(value: object) -> None:
    print(to_json(value))


async def print_json_array(items: AsyncIterable[object], end: str = "\n") -> None:
    """Print items as they come, one to a line."""
    opening = "["
    async for item in items:
        sys.stdout.write(f"{opening}\n{to_json(item)}")
        opening = ","
    sys.stdout.write(("[]" if opening == "[" else "\n]") + end)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A line for each row however narrow the terminal, so that ids can be copied and searched."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        texts = ["-" if value is None else printable(str(value)) for value in row]
        table.add_row(*(Text(text, _COLOURS.get(text, "")) for text in texts))
    console = Console(width=1_000_000, height=1)
    with console.capture() as rendered:
        console.print(table)
    for line in rendered.get().splitlines():
        print(line.rstrip())


async def each_item(fetch: Fetch[T], limit: int | None) -> AsyncIterator[T]:
    """A page at a time, so that no read stays open while the output waits."""
    before = None
    while limit is None or limit > 0:
        page = await fetch(before=before, limit=min(limit or _PAGE, _PAGE))
        for item in page.items:
            yield item
        if (before := page.next) is None:
            return
        limit = limit and limit - len(page.items)


async def print_list(
    fetch: Fetch[T],
    limit: int | None,
    as_json: bool,
    plural: str,
    cells: Callable[[T], dict[str, object]],
    optional: Sequence[str] = (),
) -> None:
    """`cells` gives a row by its headings. An `optional` column is left out if it is empty."""
    if as_json:
        await print_json_array(each_item(fetch, limit))
        return
    limit = limit or _SCREEN
    rows = [cells(item) async for item in each_item(fetch, limit + 1)]
    if not (shown := rows[:limit]):
        print(f"No {plural}.")
        return
    columns = [name for name in shown[0] if name not in optional or any(row[name] for row in shown)]
    print_table(columns, [[row[name] for name in columns] for row in shown])
    if len(rows) > limit:
        note(f"There are more {plural}: raise --limit, or use --json for all.")


def print_facts(facts: Iterable[tuple[str, str | None]]) -> None:
    """A line for each label that has a text."""
    for label, text in facts:
        if text:
            print(f"{label:8}  {printable(text, 1000)}")


def ledger_name(ledger: str) -> str:
    """Without a URL's password, which may be in its user part or its query."""
    scheme, is_url, rest = ledger.partition("://")
    if not is_url:
        return printable(ledger)
    return printable(f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}")
