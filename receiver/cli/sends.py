"""The commands for what waits on the way to an agent: failed sends, and open questions."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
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
from receiver.cli.target import Target, command
from receiver.errors import InvalidPayload, LedgerUnavailable, ReceiverError
from receiver.ledger.reports.rows import SendRow
from receiver.ledger.sends.model import Send, SendState
from receiver.ledger.sends.outbox import Outbox
from receiver.protocol import jsontext
from receiver.protocol.model import Message


@command()
@click.argument("search", required=False)
@filter_option("--state", type=click.Choice([*map(str, SendState)]), help="Only in this state.")
@source_filter
@output.limit_option
async def sends(target: Target, limit: int | None, **filters: Any) -> None:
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
        await output.print_list(fetch, limit, target.as_json, "sends", cells, ("Topic", "Error"))


@command()
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@filter_option("--state", type=click.Choice(["refused"]), help="Take every send in this state.")
@click.option("--force", is_flag=True, help="Take unsure sends too. Their work may run twice.")
@source_filter
async def resend(
    target: Target, keys: tuple[str, ...], state: str | None, force: bool, source: str | None
) -> None:
    """Queue refused, unsure or discarded sends again. The sidecar makes the calls."""
    if bool(keys) == bool(state):
        raise click.UsageError("Give either keys or --state refused.")
    change = functools.partial(Outbox.resend, force=force)
    await change_sends(target, change, "queued", keys, source, state)


async def change_sends(
    target: Target,
    change: Callable[[Outbox, Send], Awaitable[bool]],
    verb: str,
    keys: Sequence[str],
    source: str | None,
    state: str | None = None,
) -> None:
    """Change the sends with these keys, or all in a state. One that fails stops no other."""
    changed, skipped = 0, list[str]()

    async def change_one(row: SendRow) -> None:
        nonlocal changed
        try:
            await reports.change(row, functools.partial(change, components.ledger.sends))
            changed += 1
        except LedgerUnavailable:
            raise
        except ReceiverError as error:
            skipped.append(str(error))

    async with target.open() as components:
        reports, sources = components.ledger.reports.sends, components.settings.sources
        await check_filters(components, source=source)
        # Every key is looked up first, so that a misspelt one changes nothing.
        named = [await reports.find(key, source, sources) for key in keys]
        await asyncio.gather(*map(change_one, {row.digest: row for row in named}.values()))
        before = None
        while state:
            page = await reports.page((), state=state, source=source, before=before, limit=200)
            await asyncio.gather(*map(change_one, page.items))  # together, to share a commit
            if (before := page.next) is None:
                break
    target.report({verb: changed, "skipped": skipped}, f"{output.count(changed, 'send')} {verb}.")
    for reason in skipped:
        output.note(output.printable(f"Left alone: {reason}."))
    fail_if(skipped)


@command()
@click.argument("task_id", metavar="TASK")
@click.argument("text")
@click.option(
    "--question",
    metavar="ID",
    help="Answer only this question, as `receiver show` names it.  [default: the open one]",
)
@task_source_option
async def reply(
    target: Target, task_id: str, text: str, question: str | None, source: str | None
) -> None:
    """Answer a task's question, once. A JSON object goes as data, if the question is data."""
    target.log_only_problems()
    async with target.open() as components:
        row, ledger = await find_task(components, task_id, source), components.ledger
        if row.continued_by:
            raise ReceiverError(f"nothing was sent: the task goes on as {row.continued_by!r}")
        task = await ledger.tasks.load(row.source, task_id)
        asked = task and task.question
        if not asked or question not in (None, asked.id):
            problem = "asks another question now" if asked else f"is {row.state}, and asks nothing"
            raise ReceiverError(f"nothing was sent: the task {task_id!r} {problem}")
        words = output.printable(asked.text or output.to_json(asked.data), 300)
        # A repeated "yes" to "Spend $5?" must not answer "Spend $5000?".
        earlier = await ledger.reports.sends.other_answers(row, asked.id)
        if question is None and any(_says(message, text) for message in earlier):
            raise ReceiverError(
                f"nothing was sent: an earlier question has had this answer. The task now asks: "
                f"{words}\nTo give that the same answer, add --question {asked.id}"
            )
        if not await components.agents.answer_by_hand(row.source, task_id, asked.id, text):
            raise ReceiverError(
                "nothing was sent: that question has another answer, or is no longer open"
            )
    answered = {"task_id": task_id, "source": row.source, "question": asked.id}
    target.report(answered, f"Answered: {words}")


def _says(message: Message, text: str) -> bool:
    """Whether the message is what was typed, as text or as data."""
    with suppress(InvalidPayload):
        if jsontext.loads(text) in [part.data for part in message.parts if part.data is not None]:
            return True
    return message.text == text


@command()
@click.argument("task_id", metavar="TASK")
@task_source_option
async def cancel(target: Target, task_id: str, source: str | None) -> None:
    """Ask a task's agent to cancel it. It is safe to repeat."""
    target.log_only_problems()
    async with target.open() as components:
        source = (await find_task(components, task_id, source)).source
        await components.agents.cancel(task_id, source=source)
        task_id = await components.ledger.following.latest_id(source, task_id)
        state = (await find_task(components, task_id, source)).state
    target.report(
        {"task_id": task_id, "source": source, "state": state},
        f"The task is {output.word(state or 'unknown')}.",
    )
