"""Tasks: the list, each one's page and full texts, and answering and cancelling."""

from litestar import MediaType, Response, get, post
from litestar.exceptions import NotFoundException, ValidationException
from litestar.response import Redirect

from receiver.admin.rendering import join_chunks
from receiver.admin.requests import NUMBER, PAGE_SIZE, AdminRequest, JsonResponse
from receiver.ledger.reports.rows import TASK_PROBLEMS, TaskRow, Timeline
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import State, Task
from receiver.results import Watched
from receiver.settings import values

_NO_TASK = "There is no such task. It may have been pruned."


@get("/tasks")
async def tasks(request: AdminRequest) -> Response[str]:
    context, query = request.context, request.query
    names = ("q", "state", "source", "topic", "silent", *TASK_PROBLEMS)
    filters = {name: query.text(name) for name in names}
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
        before=query.text("before", NUMBER),
        limit=PAGE_SIZE,
    )
    choices = {"state": State, "source": context.settings.sources}
    return await request.page("tasks.html", page=found, filters=filters, choices=choices)


@get("/find")
async def find(request: AdminRequest) -> Redirect:
    """A whole id leads straight to its task, through an index. Anything else is a search."""
    context, wanted = request.context, request.query.text("q") or ""
    found = await context.ledger.reports.find(wanted, context.settings.sources)
    if len(found) == 1:
        return request.redirect(f"/tasks/{found[0].number}")
    return request.redirect("/tasks", q=wanted)


@get("/tasks/{number:str}")
async def task(request: AdminRequest) -> Response[str]:
    context, after = request.context, request.query.number("after") or 0
    timeline = await _timeline(request, after=after, limit=PAGE_SIZE)
    row = timeline.task
    task, source = await _assemble(request, row), context.settings.sources.get(row.source)
    question = task.question if task and not row.continued_by else None
    if task and question:
        step = await context.results.current(Watched.of(task.id, task.source))
        question = question if step.awaits_reply else None
    return await request.page(
        "task.html",
        timeline=timeline,
        task=task,
        question=question,
        has_agent=source and source.agent and not row.continued_by,
        after=after,
        handlers=await context.handler_statuses(),
    )


@post("/tasks/{number:str}/reply")
async def reply(request: AdminRequest) -> Redirect:
    """Answer the `question` that the page showed, unless the task has moved on."""
    row, form = await _row(request), await request.fields()
    text, question = form.text("text"), form.text("question")
    if text is None or question is None:
        raise ValidationException("Type an answer first.")
    text = text.replace("\r\n", "\n")  # as it was typed, before the browser sent it
    agents = request.context.agents()
    sent = await agents.answer_by_hand(row.source, row.task_id or "", question, text)
    return request.redirect(f"/tasks/{row.number}", did=f"reply.{sent:d}")


@get("/tasks/{number:str}/cancel")
async def confirm_cancel(request: AdminRequest) -> Response[str]:
    return await request.page("confirm_cancel.html", row=await _row(request))


@post("/tasks/{number:str}/cancel")
async def cancel(request: AdminRequest) -> Redirect:
    """Ask the agent to cancel the task, if that is still in the `state` that the page showed."""
    row = await _row(request)
    if unchanged := (await request.fields()).text("state") == row.state:
        await request.context.agents().cancel(row.task_id or "", source=row.source)
    return request.redirect(f"/tasks/{row.number}", did=f"cancel.{unchanged:d}")


@get("/tasks/{number:str}/json")
async def task_json(request: AdminRequest) -> JsonResponse:
    return JsonResponse((await _load(request)).to_dict())


@get("/tasks/{number:str}/updates/{seq:str}")
async def update_json(request: AdminRequest) -> JsonResponse:
    seq = request.path_number("seq")
    updates = (await _timeline(request, after=seq - 1, limit=1)).updates
    if not updates or updates[0].seq != seq:
        raise NotFoundException("The task has no such update. It may have been pruned.")
    return JsonResponse(updates[0].payload)


@get("/tasks/{number:str}/answer")
async def answer_text(request: AdminRequest) -> Response[bytes]:
    return _text((await _load(request)).text)


@get([f"/tasks/{{number:str}}/{kind}/{{position:str}}" for kind in ("artifacts", "history")])
async def parts_text(request: AdminRequest) -> Response[bytes]:
    """An artifact or a message, counted from 1: text as it is, and other parts as lines of JSON."""
    task, position = await _load(request), request.path_number("position")
    items = task.history if "/history/" in request.scope["path"] else task.artifacts
    if not 1 <= position <= len(items):
        raise NotFoundException("The task has no such content. It may have been pruned.")
    pieces = join_chunks(items[position - 1].parts)
    return _text("\n".join(p if isinstance(p, str) else dumps(p.to_dict()) for p in pieces))


ROUTES = [tasks, find, task, reply, confirm_cancel, cancel]
ROUTES += [task_json, update_json, answer_text, parts_text]


async def _timeline(request: AdminRequest, *, after: int = 0, limit: int) -> Timeline:
    reports = request.ledger.reports
    timeline = await reports.timeline_at(request.path_number(), after=after, limit=limit)
    if timeline is None:
        raise NotFoundException(_NO_TASK)
    return timeline


async def _row(request: AdminRequest) -> TaskRow:
    return (await _timeline(request, limit=0)).task


async def _assemble(request: AdminRequest, row: TaskRow) -> Task | None:
    """None if the row stands for a message without a task."""
    if row.task_id is None:
        return None
    return await request.ledger.tasks.load(row.source, row.task_id)


async def _load(request: AdminRequest) -> Task:
    assembled = await _assemble(request, await _row(request))
    if assembled is None:
        raise NotFoundException(_NO_TASK)
    return assembled


def _text(text: str) -> Response[bytes]:
    return Response(text.encode(errors="backslashreplace"), media_type=MediaType.TEXT)
