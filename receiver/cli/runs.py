"""The commands that change runs. They run no handler: a sidecar, or the next replay, does."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import click
from msgspec.structs import replace

from receiver.cli import output
from receiver.cli.filters import (
    F,
    check_filters,
    handler_option,
    run_state_option,
    source_filter,
    task_option,
    unknown_handler,
)
from receiver.cli.process import fail_if
from receiver.cli.sends import change_sends
from receiver.cli.target import Target, command
from receiver.errors import SetupError
from receiver.ledger.runs.manual import ChangedRuns, ManualChanges, Selection
from receiver.ledger.runs.model import RunId, RunState
from receiver.ledger.sends.outbox import Outbox
from receiver.settings import values

_LONGEST_SECONDS = 10**9


def _selecting(function: F) -> F:
    ids = click.argument("ids", nargs=-1, metavar="[RUN]...")
    return ids(run_state_option(handler_option(task_option(source_filter(function)))))


async def _change_runs(
    target: Target,
    change: Callable[[ManualChanges, Selection], Awaitable[ChangedRuns]],
    verb: str,
    ids: tuple[str, ...],
    state: str | None,
    **names: str | None,  # of a handler, a task and a source
) -> None:
    if not (ids or state or names["handler"] or names["task_id"]):
        raise click.UsageError("Name runs by id, or with --run-state, --handler or --task.")
    by_id = Selection(ids=tuple(map(RunId.parse, ids)))
    selection = replace(by_id, state=RunState(state) if state else None, **names)
    async with target.open() as components:
        await check_filters(components, **names)
        changed = await change(components.ledger.manual, selection)
    missing = [str(run) for run in changed.missing]
    lines = [f"{output.count(changed.changed, 'run')} {verb}."]
    for skipped, number in changed.skipped.items():
        needs_force = verb == "retried" and skipped == RunState.SUCCEEDED
        hint = " --force runs a success again." * needs_force
        lines.append(f"{output.count(number, f'{skipped} run')} left alone.{hint}")
    target.report({verb: changed.changed, "skipped": changed.skipped, "missing": missing}, *lines)
    filtered = "" if selection == by_id else " that fits the filters"
    for run in missing:
        output.note(f"There is no run {output.printable(run)}{filtered}.")
    fail_if(missing or (ids and changed.skipped))


@command()
@click.option("--force", is_flag=True, help="Run successes again too, repeating their effects.")
@_selecting
async def retry(target: Target, force: bool, **choice: Any) -> None:
    """Make runs due now, with fresh attempts if they had ended."""
    await _change_runs(target, partial(ManualChanges.retry, force=force), "retried", **choice)


@command()
@click.option("--send", "keys", multiple=True, metavar="KEY", help="Give up this send instead.")
@_selecting
async def discard(target: Target, keys: tuple[str, ...], **choice: Any) -> None:
    """Give up on runs or sends. They need no more attention, and can be pruned."""
    if not keys:
        return await _change_runs(target, ManualChanges.discard, "discarded", **choice)
    source = choice.pop("source")
    if any(choice.values()):
        raise click.UsageError("Give --send for each key, and name no runs beside it.")
    await change_sends(target, Outbox.discard, "discarded", keys, source)


@command()
@click.argument("name", metavar="HANDLER")
@click.option("--since", metavar="WHEN", help='A period back, such as "12h", or an ISO 8601 time.')
@source_filter
async def backfill(target: Target, name: str, since: str | None, source: str | None) -> None:
    """Give a new handler the updates that came before it."""
    target.require_handlers()
    async with target.open() as components:
        if name not in components.handlers:
            raise unknown_handler(name, components.handlers)
        await check_filters(components, source=source)
        subscription = components.handlers[name].policy
        if source is not None:
            if subscription.source not in (None, source):
                raise SetupError(f"the handler {name} takes only the source {subscription.source}")
            subscription = replace(subscription, source=source)
        start = None if since is None else _time(since, components.clock.now())
        backfilled = await components.ledger.manual.backfill(subscription, start)
    target.report(backfilled, f"{output.count(backfilled.runs, 'run')} added.")
    if backfilled.pruned_tasks:
        output.note(
            f"{output.count(backfilled.pruned_tasks, 'pruned task')} got none, since updates are "
            "deleted after keep_payloads."
        )


@command()
@click.argument("name", metavar="HANDLER")
async def pause(target: Target, name: str) -> None:
    """Start no more of a handler's attempts. Its runs are still recorded, and wait."""
    await _set_paused(target, name, paused=True)


@command()
@click.argument("name", metavar="HANDLER")
async def resume(target: Target, name: str) -> None:
    """Let a paused handler's runs go on."""
    await _set_paused(target, name, paused=False)


@command()
@click.argument("name", metavar="HANDLER")
async def retire(target: Target, name: str) -> None:
    """Record no more runs for a handler whose app has gone. The runs that it has are kept."""
    async with target.open() as components:
        handlers = [each.name for each in await components.ledger.runs.handlers() if each.known]
        if name not in handlers:
            raise unknown_handler(name, handlers)
        await components.ledger.runs.retire(name)
    target.report(
        {"handler": name, "retired": True},
        f"{name} is retired. `receiver discard --handler {name}` gives up its waiting runs.",
    )
    if name in components.handlers:
        output.note(f"The app still has {name}, and its next start subscribes it again.")


async def _set_paused(target: Target, name: str, *, paused: bool) -> None:
    async with target.open() as components:
        ledger = components.ledger
        handlers = {handler.name: handler for handler in await ledger.runs.handlers()}
        if name not in handlers:
            raise unknown_handler(name, handlers)
        await (ledger.manual.pause(name) if paused else ledger.manual.resume(name))
    running = handlers[name].running
    text = f"{name} is {'paused' if paused else 'running'}."
    if paused and running:
        text += f" {output.count(running, 'attempt')} under way will finish."
    target.report({"handler": name, "paused": paused, "running": running}, text)


def _time(text: str, now: float) -> float:
    with suppress(ValueError):
        # A longer one is a time since the epoch, and as a period it would select everything.
        if (seconds := values.period(text)) < _LONGEST_SECONDS or text[-1].isalpha():
            return now - seconds
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise SetupError(
            f'--since {text!r} is neither a period such as "12h" nor a time such as '
            "2026-05-04 or 2026-05-04T09:00Z"
        ) from None
