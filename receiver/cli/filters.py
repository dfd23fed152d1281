"""Tells a misspelt filter from one that merely matches nothing."""

from receiver.errors import ReceiverError, SetupError
from receiver.ledger import reports
from receiver.runtime import Runtime


async def check_filters(
    runtime: Runtime,
    *,
    handler: str | None = None,
    source: str | None = None,
    task_id: str | None = None,
) -> None:
    """Raise for a name that neither the app, the settings nor the ledger knows."""
    ledger = runtime.ledger
    if handler is not None and handler not in runtime.handlers:
        with_runs = await reports.runs(ledger, handler=handler, limit=1)
        if not with_runs.items:
            names = dict.fromkeys([*runtime.handlers, *(await reports.summary(ledger)).handlers])
            raise SetupError(
                f"there is no handler {handler!r}; the handlers are {', '.join(names) or 'none'}"
            )
    sources = runtime.settings.sources
    if (
        source is not None
        and source not in sources
        and not await reports.has_source(ledger, source)
    ):
        raise SetupError(f"there is no source {source!r}; the sources are {', '.join(sources)}")
    if task_id is not None:
        found = await reports.sources_of(ledger, task_id)
        if not found:
            raise ReceiverError(f"there is no task {task_id!r}. `receiver tasks TEXT` searches")
        if source is not None and source not in found:
            raise ReceiverError(
                f"the source {source} has no task {task_id!r}; it is in {' and '.join(found)}"
            )
