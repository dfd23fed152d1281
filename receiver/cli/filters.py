"""Options that select, and telling a misspelt one from one that merely matches nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from receiver.errors import ReceiverError, SetupError
from receiver.ledger.runs.model import RunState
from receiver.wiring import Components

F = TypeVar("F", bound=Callable[..., Any])


def filter_option(*names: str, **details: Any) -> Callable[[F], F]:
    """Refused if it is repeated, where click would keep the last value and drop the others."""

    def only(_context: object, _option: object, given: tuple[str, ...]) -> str | None:
        if len(set(given)) > 1:
            raise click.BadParameter("give it once, and run the command again for another value.")
        return given[0] if given else None

    return click.option(*names, multiple=True, callback=only, **details)


source_filter = filter_option("--source", metavar="NAME", help="Only this source.")
run_state_option = filter_option(
    "--run-state", type=click.Choice([*map(str, RunState)]), help="Only runs in this state."
)
handler_option = filter_option("--handler", metavar="NAME", help="Only this handler's runs.")
task_option = filter_option("--task", "task_id", metavar="ID", help="Only this task's runs.")


async def check_filters(
    components: Components,
    *,
    handler: str | None = None,
    source: str | None = None,
    task_id: str | None = None,
) -> None:
    """Raise for a name that neither the app, the settings nor the ledger knows."""
    ledger = components.ledger
    if handler is not None and handler not in components.handlers:
        with_runs = await ledger.reports.runs(handler=handler, limit=1)
        if not with_runs.items:
            names = dict.fromkeys(
                [*components.handlers, *(await ledger.reports.summary()).handlers]
            )
            raise SetupError(
                f"there is no handler {handler!r}; the handlers are {', '.join(names) or 'none'}"
            )
    sources = components.settings.sources
    if source is not None and source not in sources and not await ledger.reports.has_source(source):
        raise SetupError(f"there is no source {source!r}; the sources are {', '.join(sources)}")
    if task_id is not None:
        found = await ledger.reports.sources_of(task_id)
        if not found:
            raise unknown_task(task_id)
        if source is None and len(found) > 1:
            raise ambiguous_task(task_id, found)
        if source is not None and source not in found:
            raise ReceiverError(
                f"the source {source} has no task {task_id!r}; it is in {' and '.join(found)}"
            )


def unknown_task(task_id: str) -> ReceiverError:
    return ReceiverError(f"there is no task {task_id!r}. `receiver tasks TEXT` searches")


def ambiguous_task(task_id: str, sources: list[str]) -> SetupError:
    names = " and ".join(sources)
    return SetupError(f"the sources {names} each have a task {task_id!r}. Choose with --source")
