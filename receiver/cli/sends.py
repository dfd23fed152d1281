"""The commands for what waits on the way to an agent: failed sends, and open questions."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import click

from receiver.cli import output
from receiver.cli.filters import (
    check_filters,
    filter_option,
    find_task,
    source_filter,
    task_source_option,
)
from receiver.cli.process import fail_if
from receiver.cli.target import Target, json_option, with_target
from receiver.errors import LedgerUnavailable, ReceiverError
from receiver.ledger.reports.rows import SendRow
from receiver.ledger.sends.model import Send, SendState
from receiver.wiring import Components


@click.command()
@click.argument("search", required=False)
@filter_option("--state", type=click.Choice([*map(str, SendState)]), help="Only in this state.")
@source_filter
@output.limit_option
@json_option
@with_target
async def sends(target: Target, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List sends and replies, newest first. SEARCH is any part of a key or a ref."""

    def cells(send: SendRow) -> dict[str, object]:
        return {
            "Key": send.key,
            "Source": send.source or None,
            "State": send.state,
            "Tries": send.tries,
            "Changed": output.moment(send.changed_at),
            "Ref": send.ref,
            "Topic": send.topic,
            "Task": send.task_id,
            "Error": send.error and output.printable(send.error, 200),
        }

    async with target.open() as components:
        await check_filters(components, source=filters["source"])
        page = components.ledger.reports.sends.page
        fetch = functools.partial(page, components.settings.sources, **filters)
        await output.print_list(fetch, limit, as_json, "sends", cells, ("Topic", "Error"))


@click.command()
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@filter_option("--state", type=click.Choice(["refused"]), help="Take every send in this state.")
@click.option("--force", is_flag=True, help="Take unsure sends too. Their work may run twice.")
@source_filter
@json_option
@with_target
async def resend(
    target: Target,
    keys: tuple[str, ...],
    state: str | None,
    force: bool,
    source: str | None,
    as_json: bool,
) -> None:
    """Queue refused, unsure or discarded sends again. The sidecar makes the calls."""
    if bool(keys) == bool(state):
        raise click.UsageError("Give either keys or --state refused.")
    async with target.open() as components:
        change = functools.partial(components.ledger.sends.resend, force=force)
        await change_sends(components, change, "queued", keys, state, source, as_json=as_json)


async def change_sends(
    components: Components,
    change: Callable[[Send], Awaitable[bool]],
    verb: str,
    keys: Sequence[str],
    state: str | None,
    source: str | None,
    *,
    as_json: bool,
) -> None:
    """Change the sends with these keys, or all in a state. One that fails stops no other."""
    reports, sources = components.ledger.reports.sends, components.settings.sources
    await check_filters(components, source=source)
    # Every key is looked up first, so that a misspelt one changes nothing.
    named = {row.digest: row for row in [await reports.find(key, source, sources) for key in keys]}
    changed, skipped = 0, []

    async def change_one(row: SendRow) -> None:
        nonlocal changed
        try:
            await reports.change(row, change)
            changed += 1
        except LedgerUnavailable:
            raise
        except ReceiverError as error:
            skipped.append(str(error))

    await asyncio.gather(*map(change_one, named.values()))
    before = None
    while state:
        page = await reports.page((), state=state, source=source, before=before, limit=200)
        await asyncio.gather(*map(change_one, page.items))  # together, to share a commit
        if (before := page.next) is None:
            break
    if as_json:
        output.print_json({verb: changed, "skipped": skipped})
    else:
        print(f"{output.count(changed, 'send')} {verb}.")
    for reason in skipped:
        output.note(output.printable(f"Left alone: {reason}."))
    fail_if(skipped)


@click.command()
@click.argument("task_id", metavar="TASK")
@click.argument("text")
@click.option(
    "--question",
    metavar="ID",
    help="Answer only this question, as `receiver show` names it.  [default: the open one]",
)
@task_source_option
@json_option
@with_target
async def reply(
    target: Target, task_id: str, text: str, question: str | None, source: str | None, as_json: bool
) -> None:
    """Answer a task's question. Each question gets one answer."""
    target.log_only_problems()
    async with target.open() as components:
        row = await find_task(components, task_id, source)
        task = await components.ledger.tasks.load(row.source, task_id)
        asked = task and task.question
        if not asked or question not in (None, asked.id):
            problem = "asks another question now" if asked else f"is {row.state}, and asks nothing"
            raise ReceiverError(f"nothing was sent: the task {task_id!r} {problem}")
        if not await components.agents.answer_by_hand(row.source, task_id, asked.id, text):
            raise ReceiverError(
                "nothing was sent: that question has another answer, or is no longer open"
            )
    if as_json:
        output.print_json({"task_id": task_id, "source": row.source, "question": asked.id})
    else:
        print(f"Answered: {output.printable(asked.text or output.to_json(asked.data), 300)}")


@click.command()
@click.argument("task_id", metavar="TASK")
@task_source_option
@json_option
@with_target
async def cancel(target: Target, task_id: str, source: str | None, as_json: bool) -> None:
    """Ask a task's agent to cancel it. It is safe to repeat."""
    target.log_only_problems()
    async with target.open() as components:
        source = (await find_task(components, task_id, source)).source
        await components.agents.cancel(task_id, source=source)
        state = (await find_task(components, task_id, source)).state
    if as_json:
        output.print_json({"task_id": task_id, "source": source, "state": state})
    else:
        print(f"The task is {output.word(state or 'unknown')}.")
