"""Tasks: the list, each one's page and full texts, and answering and cancelling."""

from litestar import MediaType, Response, get, post
from litestar.exceptions import NotFoundException, ValidationException
from litestar.response import Redirect

from receiver.admin.rendering import join_chunks
from receiver.admin.requests import (
    NUMBER,
    PAGE_SIZE,
    AnyRequest,
    context_of,
    field,
    json_response,
    number_field,
    page,
    path_number,
    redirect,
)
from receiver.ledger.reports.rows import TASK_PROBLEMS, TaskRow, Timeline
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import State, Task
from receiver.results import Watched
from receiver.settings import values

_NO_TASK = "There is no such task. It may have been pruned."


@get("/tasks")
async def tasks(request: AnyRequest) -> Response[str]:
    context, query = context_of(request), request.query_params
    names = ("q", "state", "source", "topic", "silent", *TASK_PROBLEMS)
    filters = {name: field(query, name) for name in names}
    try:
        silent = values.period(filters["silent"]) if filters["silent"] else None
    except ValueError as error:
        raise ValidationException(f"The parameter silent must be {error}.") from None
    found = await context.ledger.reports.tasks(
        search=filters["q"],
        state=filters["state"],
        source=filters["source"],
        topic=filters["topic"],
        problems=[name for name in TASK_PROBLEMS if filters[name]],
        silent=silent,
        before=field(query, "before", NUMBER),
        limit=PAGE_SIZE,
    )
    choices = {"state": State, "source": context.settings.sources}
    return await page(request, "tasks.html", page=found, filters=filters, choices=choices)


@get("/find")
async def find(request: AnyRequest) -> Redirect:
    """A whole id leads straight to its task, through an index. Anything else is a search."""
    context, wanted = context_of(request), field(request.query_params, "q") or ""
    found = await context.ledger.reports.find(wanted, context.settings.sources)
    if len(found) == 1:
        return redirect(request, f"/tasks/{found[0].number}")
    return redirect(request, "/tasks", q=wanted)


@get("/tasks/{number:str}")
async def task(request: AnyRequest) -> Response[str]:
    context, after = context_of(request), number_field(request.query_params, "after") or 0
    timeline = await _timeline(request, after=after, limit=PAGE_SIZE)
    row = timeline.task
    task, source = await _assemble(request, row), context.settings.sources.get(row.source)
    question = task.question if task and not row.continued_by else None
    if task and question:
        step = await context.results.current(Watched.of(task.id, task.source))
        question = question if step.awaits_reply else None
    return await page(
        request,
        "task.html",
        timeline=timeline,
        task=task,
        question=question,
        has_agent=source and source.agent,
        after=after,
        handlers=await context.handler_statuses(),
    )


@post("/tasks/{number:str}/reply")
async def reply(request: AnyRequest) -> Redirect:
    """Answer the `question` that the page showed, unless the task has moved on."""
    row, form = await _row(request), await request.form()
    text, question = field(form, "text"), field(form, "question")
    if text is None or question is None:
        raise ValidationException("Type an answer first.")
    text = text.replace("\r\n", "\n")  # as it was typed, before the browser sent it
    agents = context_of(request).agents()
    sent = await agents.answer_by_hand(row.source, row.task_id or "", question, text)
    return redirect(request, f"/tasks/{row.number}", did=f"reply.{sent:d}")


@get("/tasks/{number:str}/cancel")
async def confirm_cancel(request: AnyRequest) -> Response[str]:
    return await page(request, "confirm_cancel.html", row=await _row(request))


@post("/tasks/{number:str}/cancel")
async def cancel(request: AnyRequest) -> Redirect:
    """Ask the agent to cancel the task, if that is still in the `state` that the page showed."""
    row = await _row(request)
    if unchanged := field(await request.form(), "state") == row.state:
        await context_of(request).agents().cancel(row.task_id or "", source=row.source)
    return redirect(request, f"/tasks/{row.number}", did=f"cancel.{unchanged:d}")


@get("/tasks/{number:str}/json")
async def task_json(request: AnyRequest) -> Response[bytes]:
    return json_response((await _load(request)).to_dict())


@get("/tasks/{number:str}/updates/{seq:str}")
async def update_json(request: AnyRequest) -> Response[bytes]:
    seq = path_number(request, "seq")
    updates = (await _timeline(request, after=seq - 1, limit=1)).updates
    if not updates or updates[0].seq != seq:
        raise NotFoundException("The task has no such update. It may have been pruned.")
    return json_response(updates[0].payload)


@get("/tasks/{number:str}/answer")
async def answer_text(request: AnyRequest) -> Response[bytes]:
    return _text((await _load(request)).text)


@get([f"/tasks/{{number:str}}/{kind}/{{position:str}}" for kind in ("artifacts", "history")])
async def parts_text(request: AnyRequest) -> Response[bytes]:
    """An artifact or a message, counted from 1: text as it is, and other parts as lines of JSON."""
    task, position = await _load(request), path_number(request, "position")
    items = task.history if "/history/" in request.scope["path"] else task.artifacts
    if not 1 <= position <= len(items):
        raise NotFoundException("The task has no such content. It may have been pruned.")
    pieces = join_chunks(items[position - 1].parts)
    return _text("\n".join(p if isinstance(p, str) else dumps(p.to_dict()) for p in pieces))


ROUTES = [tasks, find, task, reply, confirm_cancel, cancel]
ROUTES += [task_json, update_json, answer_text, parts_text]


async def _timeline(request: AnyRequest, *, after: int = 0, limit: int) -> Timeline:
    reports = context_of(request).ledger.reports
    timeline = await reports.timeline_at(path_number(request), after=after, limit=limit)
    if timeline is None:
        raise NotFoundException(_NO_TASK)
    return timeline


async def _row(request: AnyRequest) -> TaskRow:
    return (await _timeline(request, limit=0)).task


async def _assemble(request: AnyRequest, row: TaskRow) -> Task | None:
    """None if the row stands for a message without a task."""
    if row.task_id is None:
        return None
    return await context_of(request).ledger.tasks.load(row.source, row.task_id)


async def _load(request: AnyRequest) -> Task:
    assembled = await _assemble(request, await _row(request))
    if assembled is None:
        raise NotFoundException(_NO_TASK)
    return assembled


def _text(text: str) -> Response[bytes]:
    return Response(text.encode(errors="backslashreplace"), media_type=MediaType.TEXT)
