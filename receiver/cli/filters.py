"""Options that select, and telling a misspelt one from one that merely matches nothing."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from receiver.errors import NotFound, ReceiverError, SetupError
from receiver.ledger.reports.rows import TaskRow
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


def read_with(read: Callable[[str], object]) -> Callable[[str], object]:
    """An option's `type`, from the reader of a setting."""

    def convert(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise click.BadParameter(f"it must be {error}.") from None

    return convert


source_filter = filter_option("--source", metavar="NAME", help="Only this source.")
task_source_option = click.option(
    "--source", metavar="NAME", help="The task's source, if several have this id."
)
run_state_option = filter_option(
    "--run-state",
    "state",
    type=click.Choice([*map(str, RunState)]),
    help="Only runs in this state.",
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
            waiting = (await ledger.reports.summary()).handlers
            raise unknown_handler(handler, dict.fromkeys([*components.handlers, *waiting]))
    sources = components.settings.sources
    if source is not None and source not in sources and not await ledger.reports.has_source(source):
        raise SetupError(f"there is no source {source!r}; the sources are {', '.join(sources)}")
    if task_id is not None:
        await find_task(components, task_id, source)


def unknown_handler(name: str, known: Iterable[str]) -> SetupError:
    names = ", ".join(known) or "none"
    return SetupError(f"there is no handler {name!r}; the handlers are {names}")


async def find_task(components: Components, task_id: str, source: str | None) -> TaskRow:
    """The one task with this id, in `source` if that is given."""
    reports = components.ledger.reports
    found = await reports.find(task_id, [source] if source else components.settings.sources)
    # Slower. The ledger may know sources that these settings do not.
    found = found or await reports.find(task_id)
    names = " and ".join(sorted(task.source for task in found))
    if not found:
        raise NotFound(f"there is no task {task_id!r}. `receiver tasks` and `sends` search")
    if source not in (None, found[0].source):
        await check_filters(components, source=source)
        raise ReceiverError(f"the source {source} has no task {task_id!r}; it is in {names}")
    if len(found) > 1:
        raise SetupError(f"the sources {names} each have a task {task_id!r}. Choose with --source")
    return found[0]
