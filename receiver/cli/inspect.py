"""The commands that list what is in the ledger."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import click
from msgspec.structs import asdict

from receiver.cli import output
from receiver.cli.filters import (
    check_filters,
    filter_option,
    handler_option,
    run_state_option,
    source_filter,
    task_option,
)
from receiver.cli.process import fail_if
from receiver.cli.target import Target, json_option, with_target
from receiver.ledger.refused import file_name
from receiver.ledger.report_rows import Page, RefusedRow, RunRow, TaskRow
from receiver.ledger.runs.model import NEEDS_OPERATOR
from receiver.protocol.model import State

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


@click.command()
@json_option
@with_target
async def status(target: Target, as_json: bool) -> None:
    """Count tasks, updates and runs, and say what needs attention."""
    async with target.open() as components:
        summary = await components.ledger.reports.summary()
        # Without a handlers module, there is no telling which handlers exist.
        known = (
            components.handlers if target.has_module or components.handlers else summary.handlers
        )
        missing = {name: states for name, states in summary.handlers.items() if name not in known}
    if as_json:
        output.print_json(asdict(summary) | {"missing_handlers": missing})
        return
    print(f"Ledger   {output.ledger_name(target.settings.ledger)}")
    print(f"Tasks    {summary.tasks:,}")
    print(f"Updates  {summary.updates:,}")
    print(f"Runs     {_by_state(summary.runs) or 'none'}")
    for name, states in summary.handlers.items():
        print(f"         {output.printable(name)}: {_by_state(states)}")
    advice = [
        f"The handler {output.printable(name)} no longer exists, and has "
        f"{output.count(sum(states.values()), 'unfinished run')}. "
        "Bring it back, or see `receiver discard --handler`."
        for name, states in missing.items()
    ]
    if any(summary.runs[state] for state in NEEDS_OPERATOR):
        advice.append("Failed, rejected and held runs wait for `receiver retry` or `discard`.")
    if (summary.oldest_due_age or 0) >= 5:
        advice.append(f"A run has been due for {summary.oldest_due_age:,.0f} s.")
    if summary.refused:
        bodies = output.count(summary.refused, "body was", "bodies were")
        advice.append(f"{bodies} refused: see `receiver refused`.")
    if summary.gone:
        gone = output.count(summary.gone, "task")
        advice.append(f"Agents no longer know {gone}: see `receiver tasks --gone`.")
    if advice:
        print("", *advice, sep="\n")


def _by_state(counts: dict[str, int]) -> str:
    return ", ".join(f"{n:,} {output.word(state)}" for state, n in counts.items() if n)


@click.command()
@click.argument("search", required=False)
@filter_option("--state", type=click.Choice([*map(str, State)]), help="Only tasks in this state.")
@click.option("--gone", is_flag=True, help="Only tasks that their agent no longer knows.")
@source_filter
@limit_option
@json_option
@with_target
async def tasks(
    target: Target,
    search: str | None,
    state: str | None,
    gone: bool,
    source: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """List tasks, newest first. SEARCH is any part of an id or a ref."""

    def cells(task: TaskRow) -> Sequence[object]:
        state = (task.state or "-") + " (gone)" * (task.gone_at is not None)
        state += " (pruned)" * task.pruned
        heard = output.moment(task.heard_at)
        return task.task_id, task.source, state, task.updates, heard, task.ref

    async with target.open() as components:
        await check_filters(components, source=source)
        fetch = functools.partial(
            components.ledger.reports.tasks, search=search, state=state, gone=gone, source=source
        )
        columns = ("Task", "Source", "State", "Updates", "Last heard", "Ref")
        await _list(fetch, limit, as_json, "tasks", columns, cells)


@click.command()
@run_state_option
@handler_option
@task_option
@source_filter
@limit_option
@json_option
@with_target
async def runs(
    target: Target, run_state: str | None, limit: int | None, as_json: bool, **filters: str | None
) -> None:
    """List runs, those of the newest task first."""

    def cells(run: RunRow) -> Sequence[object]:
        error = run.error and output.printable(run.error, 200)
        return run.id, run.state, run.attempt, run.task_id, output.moment(run.changed_at), error

    async with target.open() as components:
        await check_filters(components, handler=filters["handler"], source=filters["source"])
        fetch = functools.partial(
            components.ledger.reports.runs,
            state=run_state,
            handler=filters["handler"],
            task_id=filters["task_id"],
            source=filters["source"],
        )
        columns = ("Run", "State", "Attempts", "Task", "Changed", "Last error")
        await _list(fetch, limit, as_json, "runs", columns, cells)


@click.command()
@click.argument("numbers", nargs=-1, type=click.IntRange(1, 2**63 - 1), metavar="[NUMBER]...")
@click.option("--clear", is_flag=True, help="Delete the bodies with these numbers, or all.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Also write the bodies there, to be mended and replayed.",
)
@source_filter
@limit_option
@json_option
@with_target
async def refused(
    target: Target,
    numbers: tuple[int, ...],
    clear: bool,
    out: Path | None,
    source: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """List refused bodies and the reasons, newest first."""
    if clear:
        if out or limit:
            raise click.UsageError("--clear goes with neither --out nor --limit.")
        await _clear(target, set(numbers), source, as_json)
        return
    if numbers:
        raise click.UsageError("Numbers need --clear.")

    def cells(row: RefusedRow) -> Sequence[object]:
        reason = output.printable(row.reason, 200)
        return row.number, output.moment(row.received_at), row.source, row.size, reason

    async with target.open() as components:
        await check_filters(components, source=source)
        fetch = functools.partial(components.ledger.reports.refused, source=source)
        columns = ("Number", "Received", "Source", "Bytes", "Reason")
        await _list(fetch, limit, as_json, "refused bodies", columns, cells)
        if out is None:
            return
        out.mkdir(parents=True, exist_ok=True)
        written = 0
        async for row in _items(fetch, limit):
            path = out / file_name(row)
            if path.exists():  # it may have been mended already
                continue
            if file := await components.ledger.reports.refused_file(row.number):
                _, content = file
                path.write_bytes(content)
                written += 1
        output.note(f"Wrote {output.count(written, 'new file')} to {out}.")


async def _clear(target: Target, numbers: set[int], source: str | None, as_json: bool) -> None:
    async with target.open() as components:
        await check_filters(components, source=source)
        cleared = await components.ledger.refused.clear(numbers, source)
    missing = sorted(numbers - cleared)
    if as_json:
        output.print_json({"cleared": len(cleared), "missing": missing})
    else:
        print(f"{output.count(len(cleared), 'refused body', 'refused bodies')} cleared.")
    for number in missing:
        output.note(f"There is no refused body {number}{f' from {source}' if source else ''}.")
    fail_if(missing)


async def _items(fetch: Fetch[T], limit: int | None) -> AsyncIterator[T]:
    """A page at a time, so that no read stays open while the output waits."""
    before = None
    while limit is None or limit > 0:
        page = await fetch(before=before, limit=min(limit or _PAGE, _PAGE))
        for item in page.items:
            yield item
        if (before := page.next) is None:
            return
        limit = limit and limit - len(page.items)


async def _list(
    fetch: Fetch[T],
    limit: int | None,
    as_json: bool,
    plural: str,
    columns: Sequence[str],
    cells: Callable[[T], Sequence[object]],
) -> None:
    if as_json:
        await output.print_json_array(_items(fetch, limit))
        return
    limit = limit or _SCREEN
    rows = [cells(item) async for item in _items(fetch, limit + 1)]
    if not rows:
        print(f"No {plural}.")
        return
    output.print_table(columns, rows[:limit])
    if len(rows) > limit:
        output.note(f"There are more {plural}: raise --limit, or use --json for all.")
