"""The commands that change runs. They run no handler: a sidecar, or the next replay, does."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

import click
from msgspec.structs import replace

from receiver.cli import output
from receiver.cli.filters import (
    check_filters,
    handler_option,
    run_state_option,
    source_filter,
    task_option,
)
from receiver.cli.process import fail_if
from receiver.cli.sends import change_sends
from receiver.cli.target import Target, json_option, with_target
from receiver.errors import SetupError
from receiver.ledger.runs import manual
from receiver.ledger.runs.model import RunId, RunState
from receiver.settings import values
from receiver.wiring import Components

_LONGEST_SECONDS = 10**9


def _selecting(command: Callable[..., None]) -> Callable[..., None]:
    ids = click.argument("ids", nargs=-1, metavar="[RUN]...")
    return ids(run_state_option(handler_option(task_option(source_filter(json_option(command))))))


def _selection(
    ids: tuple[str, ...],
    run_state: str | None,
    handler: str | None,
    task_id: str | None,
    source: str | None,
) -> manual.Selection:
    if not (ids or run_state or handler or task_id):
        raise click.UsageError("Name runs by id, or with --run-state, --handler or --task.")
    parsed = tuple(map(RunId.parse, ids))
    state = RunState(run_state) if run_state else None
    return manual.Selection(
        ids=parsed, state=state, handler=handler, task_id=task_id, source=source
    )


async def _check(components: Components, selection: manual.Selection) -> None:
    await check_filters(
        components, handler=selection.handler, source=selection.source, task_id=selection.task_id
    )


def _report(
    changed: manual.ChangedRuns, verb: str, selection: manual.Selection, as_json: bool
) -> None:
    missing = [str(run) for run in changed.missing]
    if as_json:
        output.print_json({verb: changed.changed, "skipped": changed.skipped, "missing": missing})
    else:
        print(f"{output.count(changed.changed, 'run')} {verb}.")
        for state, number in changed.skipped.items():
            needs_force = verb == "retried" and state == RunState.SUCCEEDED
            hint = " --force runs a success again." * needs_force
            print(f"{output.count(number, f'{state} run')} left alone.{hint}")
    filtered = "" if selection == manual.Selection(ids=selection.ids) else " that fits the filters"
    for run in missing:
        output.note(f"There is no run {output.printable(run)}{filtered}.")
    fail_if(missing or (selection.ids and changed.skipped))


@click.command()
@click.option("--force", is_flag=True, help="Run successes again too, repeating their effects.")
@_selecting
@with_target
async def retry(target: Target, force: bool, as_json: bool, **choice: Any) -> None:
    """Make runs due now, with fresh attempts if they had ended."""
    selection = _selection(**choice)
    async with target.open() as components:
        await _check(components, selection)
        changed = await components.ledger.manual.retry(selection, force=force)
    _report(changed, "retried", selection, as_json)


@click.command()
@click.option("--send", "keys", multiple=True, metavar="KEY", help="Give up this send instead.")
@_selecting
@with_target
async def discard(target: Target, keys: tuple[str, ...], as_json: bool, **choice: Any) -> None:
    """Give up on runs or sends. They need no more attention, and can be pruned."""
    if keys:
        source = choice.pop("source")
        if any(choice.values()):
            raise click.UsageError("Give --send for each key, and name no runs beside it.")
        async with target.open() as components:
            change = components.ledger.sends.discard
            await change_sends(components, change, "discarded", keys, None, source, as_json=as_json)
        return
    selection = _selection(**choice)
    async with target.open() as components:
        await _check(components, selection)
        changed = await components.ledger.manual.discard(selection)
    _report(changed, "discarded", selection, as_json)


@click.command()
@click.argument("name", metavar="HANDLER")
@click.option("--since", metavar="WHEN", help='A period back, such as "12h", or an ISO 8601 time.')
@source_filter
@json_option
@with_target
async def backfill(
    target: Target, name: str, since: str | None, source: str | None, as_json: bool
) -> None:
    """Give a new handler the updates that came before it."""
    target.require_handlers()
    async with target.open() as components:
        if name not in components.handlers:
            raise _unknown_handler(name, components.handlers)
        await check_filters(components, source=source)
        subscription = components.handlers[name].policy
        if source is not None:
            if subscription.source not in (None, source):
                raise SetupError(f"the handler {name} takes only the source {subscription.source}")
            subscription = replace(subscription, source=source)
        start = None if since is None else _time(since, components.clock.now())
        backfilled = await components.ledger.manual.backfill(subscription, start)
    if as_json:
        output.print_json(backfilled)
    else:
        print(f"{output.count(backfilled.runs, 'run')} added.")
    if backfilled.pruned_tasks:
        output.note(
            f"{output.count(backfilled.pruned_tasks, 'pruned task')} got none, since updates are "
            "deleted after keep_payloads."
        )


@click.command()
@click.argument("name", metavar="HANDLER")
@json_option
@with_target
async def pause(target: Target, name: str, as_json: bool) -> None:
    """Start no more of a handler's attempts. Its runs are still recorded, and wait."""
    await _set_paused(target, name, as_json, paused=True)


@click.command()
@click.argument("name", metavar="HANDLER")
@json_option
@with_target
async def resume(target: Target, name: str, as_json: bool) -> None:
    """Let a paused handler's runs go on."""
    await _set_paused(target, name, as_json, paused=False)


@click.command()
@click.argument("name", metavar="HANDLER")
@json_option
@with_target
async def retire(target: Target, name: str, as_json: bool) -> None:
    """Record no more runs for a handler whose app has gone. The runs that it has are kept."""
    async with target.open() as components:
        handlers = [each.name for each in await components.ledger.runs.handlers() if each.known]
        if name not in handlers:
            raise _unknown_handler(name, handlers)
        await components.ledger.runs.retire(name)
    if as_json:
        output.print_json({"handler": name, "retired": True})
    else:
        print(f"{name} is retired. `receiver discard --handler {name}` gives up its waiting runs.")
    if name in components.handlers:
        output.note(f"The app still has {name}, and its next start subscribes it again.")


async def _set_paused(target: Target, name: str, as_json: bool, *, paused: bool) -> None:
    async with target.open() as components:
        ledger = components.ledger
        handlers = {handler.name: handler for handler in await ledger.runs.handlers()}
        if name not in handlers:
            raise _unknown_handler(name, handlers)
        await (ledger.manual.pause(name) if paused else ledger.manual.resume(name))
    running = handlers[name].running
    if as_json:
        output.print_json({"handler": name, "paused": paused, "running": running})
    elif paused and running:
        print(f"{name} is paused. {output.count(running, 'attempt')} under way will finish.")
    else:
        print(f"{name} is {'paused' if paused else 'running'}.")


def _unknown_handler(name: str, known: Iterable[str]) -> SetupError:
    return SetupError(
        f"there is no handler {name!r}; the handlers are {', '.join(known) or 'none'}"
    )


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
