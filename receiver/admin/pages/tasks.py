"""The list of tasks, and the search for one."""

from litestar import Response, get
from litestar.response import Redirect

from receiver.admin.requests import NUMBER, PAGE_SIZE, AnyRequest, context_of, field, page, redirect
from receiver.protocol.model import State


@get("/tasks")
async def tasks(request: AnyRequest) -> Response[str]:
    context, query = context_of(request), request.query_params
    filters = {name: field(query, name) for name in ("q", "state", "source", "topic", "gone")}
    found = await context.ledger.reports.tasks(
        search=filters["q"],
        state=filters["state"],
        source=filters["source"],
        topic=filters["topic"],
        gone=bool(filters["gone"]),
        before=field(query, "before", NUMBER),
        limit=PAGE_SIZE,
    )
    sources = context.settings.sources
    return page(request, "tasks.html", page=found, filters=filters, states=State, sources=sources)


@get("/find")
async def find(request: AnyRequest) -> Redirect:
    """A whole id leads straight to its task, through an index. Anything else is a search."""
    context, wanted = context_of(request), field(request.query_params, "q") or ""
    found = [
        timeline.task
        for source in context.settings.sources
        if (timeline := await context.ledger.reports.timeline(source, wanted, limit=0))
    ]
    if len(found) == 1:
        return redirect(request, f"/tasks/{found[0].number}")
    return redirect(request, "/tasks", q=wanted)


ROUTES = [tasks, find]
