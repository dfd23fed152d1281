"""The dashboard's pages and its two changes, retry and discard."""

import re
from typing import Any

from litestar import MediaType, Request, Response, get, post
from litestar.datastructures import State as AppState
from litestar.exceptions import NotFoundException, ValidationException
from litestar.response import Redirect

from receiver.admin import chart
from receiver.admin.context import AdminContext
from receiver.admin.rendering import link, render
from receiver.errors import SetupError
from receiver.ledger.runs import manual
from receiver.ledger.runs.model import RunId, RunState
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import State

PAGE = 50
_NUMBER = r"[0-9]{1,18}"
_NOTICE = re.compile(rf"(retry|discard)\.({_NUMBER})")
_OWN_PAGE = re.compile(r"/(runs|tasks/[0-9]+)?(\?[\w=&%.+~-]*)?", re.ASCII)

AnyRequest = Request[Any, Any, AppState]


@get("/")
async def overview(request: AnyRequest) -> Response[str]:
    context = context_of(request)
    chosen = _query(request, "span", "|".join(chart.SPANS)) or "1h"
    span = chart.SPANS[chosen]
    traffic = await context.ledger.reports.traffic(steps=span.steps, minutes=span.minutes)
    return _page(
        request,
        "overview.html",
        summary=await context.ledger.reports.summary(),
        ledger_bytes=await context.ledger.reports.size(),
        tasks=(await context.ledger.reports.tasks(limit=6)).items,
        handlers=context.handlers,
        chart=chart.lay_out(traffic, span),
        chosen=chosen,
        spans=chart.SPANS,
        series=chart.SERIES,
    )


@get("/tasks")
async def tasks(request: AnyRequest) -> Response[str]:
    context = context_of(request)
    filters = {name: _query(request, name) for name in ("q", "state", "source", "gone")}
    page = await context.ledger.reports.tasks(
        search=filters["q"],
        state=filters["state"],
        source=filters["source"],
        gone=bool(filters["gone"]),
        before=_query(request, "before", _NUMBER),
        limit=PAGE,
    )
    sources = context.settings.sources
    return _page(request, "tasks.html", page=page, filters=filters, states=State, sources=sources)


@get("/find")
async def find(request: AnyRequest) -> Redirect:
    """A whole id leads straight to its task, through an index. Anything else is a search."""
    context, wanted = context_of(request), _query(request, "q") or ""
    found = [
        timeline.task
        for source in context.settings.sources
        if (timeline := await context.ledger.reports.timeline(source, wanted, limit=0))
    ]
    return Redirect(f"/tasks/{found[0].number}" if len(found) == 1 else link("/tasks", q=wanted))


@get("/tasks/{number:str}")
async def task(request: AnyRequest) -> Response[str]:
    ledger = context_of(request).ledger
    after = int(_query(request, "after", _NUMBER) or 0)
    timeline = await ledger.reports.timeline_at(_number(request), after=after, limit=PAGE)
    if timeline is None:
        raise NotFoundException("There is no such task. It may have been pruned.")
    row = timeline.task
    assembled = None if row.task_id is None else await ledger.tasks.load(row.source, row.task_id)
    return _page(request, "task.html", timeline=timeline, task=assembled, after=after)


@get("/tasks/{number:str}/json")
async def task_json(request: AnyRequest) -> Response[bytes]:
    ledger = context_of(request).ledger
    timeline = await ledger.reports.timeline_at(_number(request), limit=0)
    assembled = None
    if timeline and timeline.task.task_id is not None:
        assembled = await ledger.tasks.load(timeline.task.source, timeline.task.task_id)
    if assembled is None:
        raise NotFoundException("There is no such task. It may have been pruned.")
    return Response(dumps(assembled.to_dict()).encode(), media_type=MediaType.JSON)


@get("/runs")
async def runs(request: AnyRequest) -> Response[str]:
    ledger = context_of(request).ledger
    state, handler = _query(request, "state", "|".join(RunState)), _query(request, "handler")
    before = _query(request, "before")
    page = await ledger.reports.runs(
        state=state, handler=handler, before=before and str(_run_id(before)), limit=PAGE
    )
    counts = (await ledger.reports.summary()).runs
    return _page(request, "runs.html", page=page, state=state, handler=handler, counts=counts)


@post(["/runs/retry", "/runs/discard"])
async def mend(request: AnyRequest) -> Redirect:
    """Mend the run `id`, or all runs in a `state`, and go `back` to the page that asked."""
    form = await request.form()
    fields = {name: str(form.get(name, "")) for name in ("id", "state", "handler", "back")}
    if fields["id"]:
        selection = manual.Selection(ids=(_run_id(fields["id"]),))
    elif fields["state"] in set(RunState) and fields["handler"].isprintable():
        state = RunState(fields["state"])
        selection = manual.Selection(state=state, handler=fields["handler"] or None)
    else:
        raise ValidationException("Give a run's id, or a run state and perhaps a handler.")
    action = request.scope["path"].removeprefix("/runs/")
    changes = context_of(request).ledger.manual
    mended = await (changes.retry if action == "retry" else changes.discard)(selection)
    back = fields["back"] if _OWN_PAGE.fullmatch(fields["back"]) else "/runs"
    separator = "&" if "?" in back else "?"
    return Redirect(f"{back}{separator}did={action}.{mended.changed}", status_code=303)


@get("/refused")
async def refused(request: AnyRequest) -> Response[str]:
    before = _query(request, "before", _NUMBER)
    page = await context_of(request).ledger.reports.refused(before=before, limit=PAGE)
    return _page(request, "refused.html", page=page)


@get("/refused/{number:str}")
async def refused_body(request: AnyRequest) -> Response[bytes]:
    number = _number(request)
    body = await context_of(request).ledger.reports.refused_body(number)
    if body is None:
        raise NotFoundException("That body is no longer kept.")
    headers = {"Content-Disposition": f'attachment; filename="refused-{number}.json"'}
    return Response(body, media_type="application/octet-stream", headers=headers)


ROUTES = [overview, tasks, find, task, task_json, runs, mend, refused, refused_body]


def context_of(request: AnyRequest) -> AdminContext:
    context: AdminContext = request.app.state.context
    return context


def _query(request: AnyRequest, name: str, pattern: str = "(?s).*") -> str | None:
    value: str = request.query_params.get(name, "").strip()
    if value and not re.fullmatch(pattern, value):
        raise ValidationException(f"The query parameter {name} cannot be {value!r}.")
    return value or None


def _run_id(text: str) -> RunId:
    try:
        return RunId.parse(text)
    except SetupError as error:
        raise ValidationException(str(error)) from None


def _number(request: AnyRequest) -> int:
    if not re.fullmatch(_NUMBER, number := request.path_params["number"]):
        raise NotFoundException()
    return int(number)


def _page(request: AnyRequest, template: str, **values: Any) -> Response[str]:
    query = request.query_params
    kept = {name: query.get(name) for name in ("span", "state", "handler", "before", "after")}
    notice = _NOTICE.fullmatch(query.get("did", ""))
    page = render(
        template,
        now=context_of(request).ledger.clock.now(),
        here=link(request.url.path, **kept),
        paged="before" in query,
        size=PAGE,
        notice=notice and (notice[1], int(notice[2])),
        **values,
    )
    return Response(page, media_type=MediaType.HTML)
