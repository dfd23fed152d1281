"""The list of runs, and retrying and discarding them."""

from collections.abc import Mapping
from typing import Any

from litestar import Response, get, post
from litestar.exceptions import ValidationException
from litestar.response import Redirect
from msgspec import Struct
from msgspec.structs import replace

from receiver.admin.feedback import read_feedback
from receiver.admin.requests import (
    PAGE_SIZE,
    AnyRequest,
    back_field,
    context_of,
    field,
    page,
    redirect,
    run_id_field,
    time_field,
)
from receiver.ledger.ledger import Ledger
from receiver.ledger.reports.rows import RunRow
from receiver.ledger.runs.manual import Selection
from receiver.ledger.runs.model import DISCARDABLE, RETRIABLE, RunState

_ANY_STATE = "|".join(RunState)
_APPLIES_TO = {"retry": RETRIABLE, "discard": DISCARDABLE}


class _Selected(Struct, frozen=True, kw_only=True):
    """The runs that a form selects, as they are now."""

    state: str | None  # None if the one run is gone
    counts: dict[str, int]  # by handler
    run: RunRow | None  # if the form names one run
    as_of: float  # a run that has changed since then is not among them


@get("/runs")
async def runs(request: AnyRequest) -> Response[str]:
    ledger, query = context_of(request).ledger, request.query_params
    state, handler = field(query, "state", _ANY_STATE), field(query, "handler")
    overdue, before = bool(field(query, "overdue")), run_id_field(query, "before")
    found = await ledger.reports.runs(
        state=state,
        handler=handler,
        overdue=overdue,
        before=str(before) if before else None,
        limit=PAGE_SIZE,
    )
    return page(
        request,
        "runs.html",
        page=found,
        state=state,
        handler=handler,
        overdue=overdue,
        counts=(await ledger.reports.summary()).runs,
        handlers=await context_of(request).handler_statuses(),
        feedback=await read_feedback(request),
    )


@get("/runs/confirm")
async def confirm(request: AnyRequest) -> Response[str]:
    """Say which runs a retry or discard would change, and ask. It needs no JavaScript."""
    ledger, query = context_of(request).ledger, request.query_params
    action = field(query, "action", "|".join(_APPLIES_TO)) or "retry"
    selection = _read_selection(query)
    selected = await _look_up(ledger, selection)
    return page(
        request,
        "confirm_runs.html",
        action=action,
        selected=selected,
        possible=bool(selected.counts) and selected.state in _APPLIES_TO[action],
        handler=selection.handler,
        repeating=await _may_repeat_an_effect(ledger, selected) if action == "retry" else [],
        back=back_field(query, "/runs"),
    )


@post("/runs/retry")
async def retry(request: AnyRequest) -> Redirect:
    """Retry the run `id`, or all runs in a `state`. Ask first where that could do harm."""
    ledger, form = context_of(request).ledger, await request.form()
    selection = _read_selection(form)
    if selection.unchanged_since is None:  # only the confirmation page sends it
        selected = await _look_up(ledger, selection)
        # A discarded run's Retry button appears where its Discard button just was.
        if selected.state == RunState.DISCARDED or await _may_repeat_an_effect(ledger, selected):
            fields = {name: form.get(name) for name in ("id", "state", "handler", "back")}
            return redirect(request, "/runs/confirm", action="retry", **fields)
        selection = replace(selection, unchanged_since=selected.as_of)
    changed = (await ledger.manual.retry(selection)).changed
    return _go_back(request, form, did=f"retry.{changed}")


@post("/runs/discard")
async def discard(request: AnyRequest) -> Redirect:
    """Discard the run `id`, or all runs in a `state`."""
    form = await request.form()
    changed = (await context_of(request).ledger.manual.discard(_read_selection(form))).changed
    return _go_back(request, form, did=f"discard.{changed}")


ROUTES = [runs, confirm, retry, discard]


def _read_selection(values: Mapping[str, Any]) -> Selection:
    as_of = time_field(values, "as_of")
    if run_id := run_id_field(values, "id"):
        return Selection(ids=(run_id,), unchanged_since=as_of)
    state, handler = field(values, "state", _ANY_STATE), field(values, "handler")
    if state is None or not (handler or "").isprintable():
        raise ValidationException("Give a run's id, or a run state and perhaps a handler.")
    return Selection(state=RunState(state), handler=handler, unchanged_since=as_of)


async def _look_up(ledger: Ledger, selection: Selection) -> _Selected:
    now = ledger.clock.now()
    if selection.state:
        counts = await ledger.reports.count_runs(state=selection.state, handler=selection.handler)
        return _Selected(state=selection.state, counts=counts, run=None, as_of=now)
    if run := await ledger.reports.run(selection.ids[0]):
        return _Selected(state=run.state, counts={run.handler: 1}, run=run, as_of=run.changed_at)
    return _Selected(state=None, counts={}, run=None, as_of=now)


async def _may_repeat_an_effect(ledger: Ledger, selected: _Selected) -> list[str]:
    """The handlers for which a retry of the selected runs could do something a second time.

    A handler without `at_most_once` is written to be repeated. A handler that no process has at
    the moment might have that option, so it counts as unsafe.
    """
    if selected.state not in RETRIABLE or (selected.run and selected.run.attempt == 0):
        return []
    if selected.state == RunState.RETRYING:  # its next attempt only comes sooner
        return []
    if selected.state == RunState.HELD:
        return list(selected.counts)
    handlers = await ledger.runs.handlers()
    safe = {handler.name for handler in handlers if handler.known and not handler.at_most_once}
    return [handler for handler in selected.counts if handler not in safe]


def _go_back(request: AnyRequest, form: Mapping[str, Any], did: str) -> Redirect:
    return redirect(request, back_field(form, "/runs"), did=did, run=form.get("id"))
