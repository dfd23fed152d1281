"""Runs and their handlers: the lists, retrying and discarding, pausing and resuming."""

from collections.abc import Mapping
from typing import Any

from litestar import Response, get, post
from litestar.exceptions import NotFoundException, ValidationException
from litestar.response import Redirect
from msgspec.structs import replace

from receiver.admin.context import AdminContext
from receiver.admin.requests import PAGE_SIZE, AdminRequest, Fields
from receiver.ledger.reports.rows import RunRow
from receiver.ledger.runs.manual import Selection
from receiver.ledger.runs.model import DISCARDABLE, RETRIABLE, RunId, RunState

_STATE = "|".join(RunState)
_APPLIES_TO = {"retry": RETRIABLE, "discard": DISCARDABLE}


@get("/runs")
async def runs(request: AdminRequest) -> Response[str]:
    context, query = request.context, request.query
    filters: dict[str, Any] = {
        "state": query.text("state", f"({_STATE})(,({_STATE}))*"),
        "handler": query.text("handler"),
        "overdue": bool(query.text("overdue")),
    }
    reports = context.ledger.reports
    return await request.page(
        "runs.html",
        page=await reports.runs(before=query.text("before"), limit=PAGE_SIZE, **filters),
        counts=(await reports.summary()).runs,
        handlers=await context.handler_statuses(),
        **filters,
    )


@get("/runs/confirm")
async def confirm(request: AdminRequest) -> Response[str]:
    """Say which runs a retry or discard would change, and ask."""
    context, query = request.context, request.query
    action = query.text("action", "|".join(_APPLIES_TO)) or "retry"
    selection, run, counts = await _select(context, query)
    return await request.page(
        "confirm_runs.html",
        action=action,
        selection=selection,
        run=run,
        counts=counts if selection.state in _APPLIES_TO[action] else {},
        repeating=await _may_repeat(context, selection, counts) if action == "retry" else [],
        back=query.back("/runs"),
    )


@post("/runs/retry")
async def retry(request: AdminRequest) -> Redirect:
    """Retry the run `id`, or all runs in a `state`. Ask first where that could do harm."""
    context, form = request.context, await request.fields()
    selection, _, counts = await _select(context, form)
    if counts and "confirmed" not in form:
        was_given_up = selection.state == RunState.DISCARDED
        if was_given_up or await _may_repeat(context, selection, counts):
            names = ("id", "state", "attempt", "as_of", "handler", "back")
            return request.redirect("/runs/confirm", **{name: form.get(name) for name in names})
    changed = (await context.ledger.manual.retry(selection)).changed
    return request.redirect(form.back("/runs"), did=f"retry.{changed}", row=form.get("id"))


@post("/runs/discard")
async def discard(request: AdminRequest) -> Redirect:
    """Discard the run `id`, or all runs in a `state`."""
    context, form = request.context, await request.fields()
    selection, _, _ = await _select(context, form)
    did = f"discard.{(await context.ledger.manual.discard(selection)).changed}"
    return request.redirect(form.back("/runs"), did=did, row=form.get("id"))


@get("/handlers")
async def handlers(request: AdminRequest) -> Response[str]:
    context = request.context
    return await request.page(
        "handlers.html",
        handlers=await context.handler_statuses(),
        counts=(await context.ledger.reports.summary()).handlers,
        workers=context.workers and context.workers(),
    )


@post(["/handlers/pause", "/handlers/resume"])
async def pause_or_resume(request: AdminRequest) -> Redirect:
    context, form = request.context, await request.fields()
    name, action = form.text("handler") or "", request.scope["path"].rpartition("/")[2]
    if (handler := (await context.handler_statuses()).get(name)) is None:
        raise NotFoundException(f"There is no handler {name!r}.")
    manual, pausing = context.ledger.manual, action == "pause"
    await (manual.pause(name) if pausing else manual.resume(name))
    did = f"{action}.{handler.paused != pausing:d}"
    return request.redirect(form.back("/handlers"), did=did, row=name)


ROUTES = [runs, confirm, retry, discard, handlers, pause_or_resume]


async def _select(
    context: AdminContext, values: Fields
) -> tuple[Selection, RunRow | None, dict[str, int]]:
    """What a form selects, the run if it names one, and how many runs of each handler that is.

    A version that the form leaves out is the current one. A run that has changed is not counted.
    """
    reports = context.ledger.reports
    state, handler = values.text("state", _STATE), values.text("handler")
    selection = Selection(
        state=RunState(state) if state else None,
        attempt=values.number("attempt"),
        unchanged_since=values.time("as_of"),
    )
    if name := values.text("id"):
        selection = replace(selection, ids=[RunId.parse(name)])
        if (run := await reports.run(selection.ids[0])) is None:
            return selection, None, {}
        current = replace(
            selection,
            state=RunState(run.state),
            attempt=run.attempt,
            unchanged_since=run.changed_at,
        )
        if selection.unchanged_since is None:
            selection = current
        return selection, run, {run.handler: 1} if selection == current else {}
    if state is None or not (handler or "").isprintable():
        raise ValidationException("Give a run's id, or a run state and perhaps a handler.")
    as_of = selection.unchanged_since or context.ledger.clock.now()
    selection = replace(selection, handler=handler, unchanged_since=as_of)
    return selection, None, await reports.count_runs(state=state, handler=handler)


async def _may_repeat(
    context: AdminContext, selection: Selection, counts: Mapping[str, int]
) -> list[str]:
    """The handlers for which a retry of the selected runs could do something a second time.

    A handler without `at_most_once` is written to be repeated. A handler that no process has at
    the moment might have that option, so it counts as unsafe.
    """
    # The next attempt of a `retrying` run only comes sooner.
    if selection.state not in RETRIABLE - {RunState.RETRYING} or selection.attempt == 0:
        return []
    if selection.state == RunState.HELD:
        return list(counts)
    handlers = (await context.handler_statuses()).values()
    safe = {handler.name for handler in handlers if handler.known and not handler.at_most_once}
    return [handler for handler in counts if handler not in safe]
