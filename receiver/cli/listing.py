"""Printing a paged report, as a table or as JSON."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

import click

from receiver.cli import output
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
        await output.print_json_array(each_item(fetch, limit))
        return
    limit = limit or _SCREEN
    rows = [cells(item) async for item in each_item(fetch, limit + 1)]
    if not (shown := rows[:limit]):
        print(f"No {plural}.")
        return
    columns = [name for name in shown[0] if name not in optional or any(row[name] for row in shown)]
    output.print_table(columns, [[row[name] for name in columns] for row in shown])
    if len(rows) > limit:
        output.note(f"There are more {plural}: raise --limit, or use --json for all.")
