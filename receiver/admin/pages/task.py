"""One task's page, and the full text of whatever that page cuts short."""

from collections.abc import Iterable, Sequence

from litestar import MediaType, Response, get
from litestar.exceptions import NotFoundException

from receiver.admin.feedback import read_feedback
from receiver.admin.rendering import join_chunks
from receiver.admin.requests import (
    NUMBER,
    PAGE_SIZE,
    AnyRequest,
    context_of,
    field,
    page,
    path_number,
)
from receiver.ledger.reports.rows import TaskRow, Timeline
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Artifact, Message, Part, Task

_NO_TASK = "There is no such task. It may have been pruned."


@get("/tasks/{number:str}")
async def task(request: AnyRequest) -> Response[str]:
    after = int(field(request.query_params, "after", NUMBER) or 0)
    timeline = await _timeline(request, after=after, limit=PAGE_SIZE)
    return page(
        request,
        "task.html",
        timeline=timeline,
        task=await _assemble(request, timeline.task),
        after=after,
        handlers=await context_of(request).handler_statuses(),
        feedback=await read_feedback(request),
    )


@get("/tasks/{number:str}/json")
async def task_json(request: AnyRequest) -> Response[bytes]:
    return _json((await _load(request)).to_dict())


@get("/tasks/{number:str}/updates/{seq:str}")
async def update_json(request: AnyRequest) -> Response[bytes]:
    seq = path_number(request, "seq")
    updates = (await _timeline(request, after=seq - 1, limit=1)).updates
    if not updates or updates[0].seq != seq:
        raise NotFoundException("The task has no such update. It may have been pruned.")
    return _json(updates[0].payload)


@get("/tasks/{number:str}/answer")
async def answer_text(request: AnyRequest) -> Response[bytes]:
    return _text((await _load(request)).text)


@get("/tasks/{number:str}/artifacts/{position:str}")
async def artifact_text(request: AnyRequest) -> Response[bytes]:
    return _text_of_one(request, (await _load(request)).artifacts)


@get("/tasks/{number:str}/history/{position:str}")
async def message_text(request: AnyRequest) -> Response[bytes]:
    return _text_of_one(request, (await _load(request)).history)


ROUTES = [task, task_json, update_json, answer_text, artifact_text, message_text]


async def _timeline(request: AnyRequest, *, after: int = 0, limit: int) -> Timeline:
    reports = context_of(request).ledger.reports
    timeline = await reports.timeline_at(path_number(request), after=after, limit=limit)
    if timeline is None:
        raise NotFoundException(_NO_TASK)
    return timeline


async def _assemble(request: AnyRequest, row: TaskRow) -> Task | None:
    """None if the row stands for a message without a task."""
    if row.task_id is None:
        return None
    return await context_of(request).ledger.tasks.load(row.source, row.task_id)


async def _load(request: AnyRequest) -> Task:
    assembled = await _assemble(request, (await _timeline(request, limit=0)).task)
    if assembled is None:
        raise NotFoundException(_NO_TASK)
    return assembled


def _text_of_one(request: AnyRequest, items: Sequence[Artifact | Message]) -> Response[bytes]:
    """The artifact or message at the path's position, which counts from 1."""
    position = path_number(request, "position")
    if not 1 <= position <= len(items):
        raise NotFoundException("The task has no such content. It may have been pruned.")
    return _text(_as_text(items[position - 1].parts))


def _as_text(parts: Iterable[Part]) -> str:
    """Text as it is, and each other part as a line of JSON."""
    return "\n".join(
        piece if isinstance(piece, str) else dumps(piece.to_dict()) for piece in join_chunks(parts)
    )


def _text(text: str) -> Response[bytes]:
    return Response(text.encode(errors="backslashreplace"), media_type=MediaType.TEXT)


def _json(value: object) -> Response[bytes]:
    return Response(dumps(value).encode(), media_type=MediaType.JSON)
