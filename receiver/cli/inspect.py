"""The commands that list what is in the ledger."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict

from receiver.cli import output
from receiver.cli.filters import (
    check_filters,
    filter_option,
    handler_option,
    read_with,
    run_state_option,
    source_filter,
    task_option,
)
from receiver.cli.output import each_item, limit_option, print_list
from receiver.cli.process import fail_if
from receiver.cli.show import load_task
from receiver.cli.target import Target, command
from receiver.intake import spool_file
from receiver.ledger.reports.refused import file_name
from receiver.ledger.reports.rows import TASK_PROBLEMS, Page, RefusedRow, RunRow, Summary
from receiver.ledger.runs.model import NEEDS_OPERATOR
from receiver.ledger.tasks.following import AgentStatus
from receiver.protocol.model import QUESTIONS, State
from receiver.settings import values


@command()
async def status(target: Target) -> None:
    """Count tasks, updates and runs, and say what needs attention."""
    async with target.open() as components:
        ledger, sources = components.ledger, components.settings.sources
        summary = await ledger.reports.summary()
        paused = [handler.name for handler in await ledger.runs.handlers() if handler.paused]
        failing = [
            agent
            for agent in await ledger.following.agents()
            if agent.last_error and agent.source in sources and sources[agent.source].agent
        ]
        restored = await ledger.restores.last()
        # Without a handlers module, there is no telling which handlers exist.
        known = (
            components.handlers if target.has_module or components.handlers else summary.handlers
        )
    missing = {name: states for name, states in summary.handlers.items() if name not in known}
    spool = target.settings.spool_path
    is_spooling = spool_file.has_entries(str(spool))
    if target.as_json:
        errors = {a.source: {"error": a.last_error, "since": a.failing_since} for a in failing}
        extras = {"missing_handlers": missing, "paused_handlers": paused, "failing_sources": errors}
        output.print_json(asdict(summary) | extras | {"spooled": is_spooling, "restored": restored})
        return
    print(f"Ledger   {output.ledger_name(target.settings.ledger)}")
    if restored and restored.at:
        print(f"         restored from a backup at {output.moment(restored.at)}")
    print(f"Sends    {_by_state(summary.sends) or 'none'}")
    print(f"Tasks    {summary.tasks:,}")
    print(f"Updates  {summary.updates:,}")
    print(f"Runs     {_by_state(summary.runs) or 'none'}")
    for name, states in summary.handlers.items():
        print(f"         {output.printable(name)}: {_by_state(states)}")
    advice = list(_advice(summary, missing, paused, failing))
    if restored and not restored.at:
        advice.append(
            "This is a restored copy. Its first use makes unfinished sends unsure, and holds the "
            "at_most_once runs of unfinished tasks."
        )
    if is_spooling:
        advice.append(f"Pushes wait in {spool} until a running sidecar has recorded them.")
    if advice:
        print("", *map(output.printable, advice), sep="\n")


def _advice(
    summary: Summary,
    missing: dict[str, dict[str, int]],
    paused: list[str],
    failing: list[AgentStatus],
) -> Iterator[str]:
    for agent in failing:
        since = f" since {output.moment(agent.failing_since)}" if agent.failing_since else ""
        yield f"Calls to the agent of {agent.source} have failed{since}: {agent.last_error}"
    for name in paused:
        yield f"The handler {name} is paused, so its runs wait for `receiver resume {name}`."
    for name, states in missing.items():
        unfinished = output.count(sum(states.values()), "unfinished run")
        yield (
            f"The handler {name} no longer exists, and has {unfinished}. "
            "Bring it back, or see `receiver discard --handler`."
        )
    for state in ("unsure", "refused"):
        if number := summary.sends[state]:
            sends = output.count(number, "send is", "sends are")
            yield f"{sends} {state}: see `receiver sends --state {state}`."
    if summary.queue_behind:
        yield f"The oldest queued send has waited for {summary.oldest_queued_age:,.0f} s."
    if any(summary.runs[state] for state in NEEDS_OPERATOR):
        yield "Failed, rejected and held runs wait for `receiver retry` or `discard`."
    if summary.behind:
        yield f"A run has been due for {summary.oldest_due_age:,.0f} s."
    if summary.refused:
        bodies = output.count(summary.refused, "body was", "bodies were")
        yield f"{bodies} refused: see `receiver refused`."
    for problem, phrase in TASK_PROBLEMS.items():
        if number := getattr(summary, problem):
            option = {"questions": "--questions", "gone": "--gone"}.get(problem, "--overdue")
            yield f"{output.count(number, 'task')} {phrase}: see `receiver tasks {option}`."


def _by_state(counts: dict[str, int]) -> str:
    return ", ".join(f"{n:,} {output.word(state)}" for state, n in counts.items() if n)


@command()
@click.argument("search", required=False)
@filter_option("--state", type=click.Choice([*map(str, State)]), help="Only tasks in this state.")
@click.option("--gone", is_flag=True, help="Only tasks that their agent no longer knows.")
@click.option("--overdue", is_flag=True, help="Only unfinished tasks that are overdue.")
@click.option("--questions", is_flag=True, help="Only tasks whose question has no reply yet.")
@click.option(
    "--silent",
    metavar="PERIOD",
    type=read_with(values.period),
    help="Only unfinished tasks without a new update for this long, such as 30m.",
)
@filter_option("--topic", metavar="NAME", help="Only tasks with this topic.")
@click.option("--answers", is_flag=True, help="With --json, add each answer. It is much slower.")
@source_filter
@limit_option
async def tasks(target: Target, answers: bool, limit: int | None, **filters: Any) -> None:
    """List tasks, newest first. SEARCH is any part of an id or a ref."""
    filters["problems"] = [name for name in TASK_PROBLEMS if filters.pop(name, False)]

    def cells(task: dict[str, Any]) -> dict[str, object]:
        notes = {"gone": task["gone_at"], "overdue": task["overdue"], "pruned": task["pruned"]}
        asks, text = task["state"] in QUESTIONS, output.printable(task["answer"] or "", 60) or None
        return {
            "Task": task["task_id"],
            "Source": task["source"],
            "State": (task["state"] or "-") + "".join(f" ({n})" for n in notes if notes[n]),
            "Updates": task["updates"],
            "Last update": output.moment(task["updated_at"]),
            "Ref": task["ref"],
            "Topic": task["topic"],
            "Deadline": task["deadline_at"] and output.moment(task["deadline_at"]),
            "Answer": None if asks else text,
            "Question": text if asks else None,
            "Error": task["error"] and output.printable(task["error"], 200),
        }

    async with target.open() as components:
        await check_filters(components, source=filters["source"])

        async def fetch(before: str | None, limit: int) -> Page[dict[str, Any]]:
            page = await components.ledger.reports.tasks(before=before, limit=limit, **filters)
            items = [asdict(row) for row in page.items]
            if answers or not target.as_json:
                for row, item in zip(page.items, items, strict=True):
                    task = await load_task(components.ledger, row)
                    item["answer"] = task and task.text
            return Page(items, page.next)

        optional = ("Topic", "Deadline", "Answer", "Question", "Error")
        await print_list(fetch, limit, target.as_json, "tasks", cells, optional)


@command()
@run_state_option
@handler_option
@task_option
@source_filter
@limit_option
async def runs(target: Target, limit: int | None, **filters: Any) -> None:
    """List runs, those of the newest task first."""

    def cells(run: RunRow) -> dict[str, object]:
        return {
            "Run": run.id,
            "State": run.state,
            "Attempts": run.attempt,
            "Task": run.task_id,
            "Changed": output.moment(run.changed_at),
            "Last error": run.error and output.printable(run.error, 200),
        }

    async with target.open() as components:
        await check_filters(components, handler=filters["handler"], source=filters["source"])
        fetch = functools.partial(components.ledger.reports.runs, **filters)
        await print_list(fetch, limit, target.as_json, "runs", cells)


@command()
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
async def refused(
    target: Target,
    numbers: tuple[int, ...],
    clear: bool,
    out: Path | None,
    source: str | None,
    limit: int | None,
) -> None:
    """List refused bodies and the reasons, newest first."""
    if clear:
        if out or limit:
            raise click.UsageError("--clear goes with neither --out nor --limit.")
        return await _clear(target, set(numbers), source)
    if numbers:
        raise click.UsageError("Numbers need --clear.")

    def cells(row: RefusedRow) -> dict[str, object]:
        return {
            "Number": row.number,
            "Received": output.moment(row.received_at),
            "Source": row.source,
            "Bytes": row.size,
            "Reason": output.printable(row.reason, 200),
        }

    async with target.open() as components:
        await check_filters(components, source=source)
        fetch = functools.partial(components.ledger.reports.refused, source=source)
        await print_list(fetch, limit, target.as_json, "refused bodies", cells)
        if out is None:
            return
        out.mkdir(parents=True, exist_ok=True)
        written = 0
        async for row in each_item(fetch, limit):
            path = out / file_name(row)
            if path.exists():  # it may have been mended already
                continue
            if file := await components.ledger.reports.refused_file(row.number):
                _, content = file
                path.write_bytes(content)
                written += 1
        output.note(f"Wrote {output.count(written, 'new file')} to {out}.")


async def _clear(target: Target, numbers: set[int], source: str | None) -> None:
    async with target.open() as components:
        await check_filters(components, source=source)
        cleared = await components.ledger.refused.clear(numbers, source)
    missing = sorted(numbers - cleared)
    target.report(
        {"cleared": len(cleared), "missing": missing},
        f"{output.count(len(cleared), 'refused body', 'refused bodies')} cleared.",
    )
    for number in missing:
        output.note(f"There is no refused body {number}{f' from {source}' if source else ''}.")
    fail_if(missing)
