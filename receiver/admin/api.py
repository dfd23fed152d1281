"""The JSON routes under `/api`, for apps in other languages."""

from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from typing import Annotated, Any

from litestar import Litestar, Response, Router, get, post
from litestar.exceptions import HTTPException, NotFoundException, ValidationException
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.spec import Components, SecurityScheme
from litestar.params import FromQuery, JSONBody, QueryParameter
from litestar.response import Stream
from msgspec import Meta, Struct
from msgspec.structs import asdict

from receiver.admin.pages.batches import stream_results
from receiver.admin.requests import AdminRequest, JsonResponse
from receiver.agents.sent import Sent
from receiver.batches import find_batch, send_batch
from receiver.ledger.ledger import Ledger
from receiver.ledger.reports.rows import END, Page, SendRow
from receiver.ledger.sends.model import SendState, send_key
from receiver.ledger.tasks.notice import Batch
from receiver.protocol.document import TaskDocument
from receiver.settings import DEFAULT_SOURCE

MAX_WAIT = 300  # seconds. A waiter whose client has left lasts no longer than this.

Text = Annotated[str, Meta(min_length=1)]
Key = Annotated[str, Meta(min_length=1, description="Repeating a key sends nothing more.")]
Content = Annotated[
    str | list[str | dict[str, Any]],
    Meta(description='A text, or a list of texts and A2A parts such as {"data": {"id": 7}}.'),
]


class _Body(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str = DEFAULT_SOURCE


class _Labelled(_Body, frozen=True, kw_only=True):
    topic: str | None = None
    deadline: Annotated[float | None, Meta(description="Seconds until it is overdue.")] = None
    account: str | None = None


class SendRequest(_Labelled, frozen=True, kw_only=True):
    content: Content
    key: Key
    ref: str | None = None
    context_id: str | None = None
    metadata: dict[str, Any] | None = None
    extensions: list[str] | None = None
    reference_task_ids: list[str] | None = None
    accepted_output_modes: list[str] | None = None
    queue: Annotated[bool, Meta(description="Answer as soon as the send is stored.")] = False


class ReplyRequest(_Body, frozen=True, kw_only=True):
    task_id: Text
    content: Content
    key: Key
    question: Annotated[
        str | None, Meta(description="The task's `question`. Only that question is answered.")
    ] = None


class CancelRequest(_Body, frozen=True, kw_only=True):
    task_id: Text | None = None
    key: Annotated[Text | None, Meta(description="A send's key, in place of task_id.")] = None


class DiscardRequest(_Body, frozen=True, kw_only=True):
    key: Text


class ResendRequest(DiscardRequest, frozen=True, kw_only=True):
    force: Annotated[bool, Meta(description="Even if unsure. The work may run twice.")] = False


class TrackRequest(_Labelled, frozen=True, kw_only=True):
    task_id: Text
    ref: str | None = None


class BatchRequest(_Labelled, frozen=True, kw_only=True):
    name: Text
    items: Annotated[dict[str, Content], Meta(description="Each item's content, by its ref.")]


class BatchDocument(Batch, frozen=True, kw_only=True):
    """A batch's progress. `counts` has its items by state."""

    open: Annotated[int, Meta(description="How many items are not settled yet.")]


class SentDocument(Struct, frozen=True, kw_only=True):
    task_id: Annotated[str | None, Meta(description="Null if queued, or for a message alone.")]
    context_id: str | None
    source: str
    key: str | None
    message: Annotated[dict[str, Any] | None, Meta(description="A2A 1.0 JSON.")]


class SendDocument(SendRow):
    """A send or a reply, with its content."""

    message: Annotated[dict[str, Any] | None, Meta(description="A2A 1.0 JSON, unless pruned.")]


class Problem(Struct, frozen=True, kw_only=True):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    detail: str


def _problems(*statuses: int) -> dict[int, ResponseSpec]:
    meanings = {
        400: "The request is wrong, or names a source that cannot serve it.",
        401: "admin_token is missing or wrong.",
        403: "The request came from another site, or names another host.",
        404: "There is no such task, send or batch.",
        409: "The key was used with other content, or the question or send has moved on.",
        502: "The agent refused or did not answer. It is safe to repeat the request.",
        503: "The ledger is unavailable. It is safe to repeat the request.",
    }
    return {
        status: ResponseSpec(
            Problem,
            description=meanings[status],
            media_type="application/problem+json",
            generate_examples=False,
        )
        for status in sorted({400, 401, 403, 503, *statuses})
    }


@post("/send", status_code=200, operation_id="send", responses=_problems(409, 502))
async def send(request: AdminRequest, data: JSONBody[SendRequest]) -> SentDocument:
    """Start a task at the source's agent, once for each key."""
    agents, options = request.context.agents(), asdict(data)
    call = agents.enqueue if options.pop("queue") else agents.send
    return _sent_document(await call(**options))


@post("/reply", status_code=200, operation_id="reply", responses=_problems(404, 409, 502))
async def reply(request: AdminRequest, data: JSONBody[ReplyRequest]) -> SentDocument:
    """Answer a task's question, once for each key."""
    context, options = request.context, asdict(data)
    sent = await context.agents().reply(options.pop("task_id"), **options)
    if sent is None:
        hint = await context.results.other_source_hint(data.source, data.task_id)
        reason = hint or "the task is unknown, asks no question, or has moved on from that one"
        raise HTTPException(f"Nothing was sent: {reason}.", status_code=409)
    return _sent_document(sent)


@post("/cancel", status_code=204, operation_id="cancel", responses=_problems(404, 502))
async def cancel(request: AdminRequest, data: JSONBody[CancelRequest]) -> None:
    """Ask the agent to cancel a task, or discard a queued send. It is safe to repeat."""
    task = await _task_or_send(request, data.task_id, data.key, data.source)
    await request.context.agents().cancel(task, source=data.source)


@post("/track", status_code=200, operation_id="track", responses=_problems(404, 502))
async def track(request: AdminRequest, data: JSONBody[TrackRequest]) -> SentDocument:
    """Adopt a task that was started elsewhere."""
    return _sent_document(await request.context.agents().track(**asdict(data)))


_NO_TASK_YET = ResponseSpec(SendRow, description="It has no task yet.", generate_examples=False)


@get("/task", operation_id="getTask", responses=_problems(404, 502) | {202: _NO_TASK_YET})
async def get_task(
    request: AdminRequest,
    task_id: FromQuery[str | None] = None,
    key: Annotated[str | None, QueryParameter(description="A send's, in place of task_id.")] = None,
    source: FromQuery[str | None] = None,
    wait: Annotated[float, QueryParameter(ge=0, le=MAX_WAIT, description="In seconds.")] = 0,
    handled: Annotated[
        bool, QueryParameter(description="Wait for the task's handlers too.")
    ] = False,
) -> Response[TaskDocument]:
    """Get a task. With `wait`, first wait until it has ended or asks an unanswered question.

    When the time is up, the answer is the task as it then is: look at `ended` and `question`.
    """
    results = request.context.results
    watched = await results.resolve(await _task_or_send(request, task_id, key, source), source)
    if wait:
        with suppress(TimeoutError):
            step = await results.outcome(watched, timeout=wait, handled=handled)
            return JsonResponse(step.document())
    if (step := await results.current(watched)).task:
        return JsonResponse(step.document())
    if task_id is None:
        return JsonResponse(await request.ledger.reports.sends.get(watched.key), status_code=202)
    hint = await results.other_source_hint(watched.source, task_id)
    raise NotFoundException(hint or f"the ledger has no task {task_id!r}")


@get("/sends", operation_id="listSends", responses=_problems())
async def list_sends(
    request: AdminRequest,
    search: Annotated[str | None, QueryParameter(description="Part of a key or a ref.")] = None,
    in_state: Annotated[SendState | None, QueryParameter(name="state")] = None,
    source: FromQuery[str | None] = None,
    before: Annotated[
        int, QueryParameter(ge=1, le=END, description="The `next` of the page before.")
    ] = END,
    limit: Annotated[int, QueryParameter(ge=1, le=1000)] = 50,
) -> Page[SendRow]:
    """List sends and replies, newest first."""
    return await request.ledger.reports.sends.page(
        request.context.settings.sources,
        search=search,
        state=in_state and in_state.value,
        source=source,
        before=str(before),
        limit=limit,
    )


@get("/send", operation_id="getSend", responses=_problems(404))
async def get_send(
    request: AdminRequest, key: FromQuery[str], source: FromQuery[str] = DEFAULT_SOURCE
) -> SendDocument:
    """Get a send or a reply, with its state, content and last error."""
    reports = request.ledger.reports.sends
    row = await reports.find(key, source)
    message = await reports.content(row)
    return SendDocument(**asdict(row), message=message.to_dict() if message else None)


@post("/resend", status_code=204, operation_id="resend", responses=_problems(404, 409))
async def resend(request: AdminRequest, data: JSONBody[ResendRequest]) -> None:
    """Queue a refused, unsure or discarded send again."""
    ledger = request.ledger
    row = await ledger.reports.sends.find(data.key, data.source)
    await ledger.reports.sends.change(row, partial(ledger.sends.resend, force=data.force))


@post("/discard", status_code=204, operation_id="discard", responses=_problems(404, 409))
async def discard(request: AdminRequest, data: JSONBody[DiscardRequest]) -> None:
    """Give up a queued, refused or unsure send."""
    ledger = request.ledger
    row = await ledger.reports.sends.find(data.key, data.source)
    await ledger.reports.sends.change(row, ledger.sends.discard)


@post("/batch", status_code=200, operation_id="sendBatch", responses=_problems(409))
async def post_batch(request: AdminRequest, data: JSONBody[BatchRequest]) -> BatchDocument:
    """Queue a send for each item: all of them or none, and once for each name."""
    context, options = request.context, asdict(data)
    name, items = options.pop("name"), options.pop("items")
    await send_batch(context.settings, context.ledger, name, items, **options)
    return await _batch_document(context.ledger, name)


@get("/batch", operation_id="getBatch", responses=_problems(404))
async def get_batch(request: AdminRequest, name: FromQuery[str]) -> BatchDocument:
    """Get a batch's progress."""
    return await _batch_document(request.ledger, name)


@get("/results", operation_id="getResults", responses=_problems(404))
async def get_results(
    request: AdminRequest, name: FromQuery[str], csv: FromQuery[bool] = False
) -> Stream:
    """Get a batch's results as they stand: a JSON line or a CSV row for each item."""
    return stream_results(request.ledger, await find_batch(request.ledger, name), csv)


@get("/openapi.json", include_in_schema=False, sync_to_thread=False)
def openapi() -> dict[str, Any]:
    return _openapi_document()


def create_router(max_body_bytes: int | None = None) -> Router:
    for_tasks = [send, reply, cancel, track, get_task]
    for_sends = [list_sends, get_send, resend, discard, post_batch, get_batch, get_results]
    return Router(
        "/api",
        route_handlers=[*for_tasks, *for_sends, openapi],
        request_max_body_size=max_body_bytes,
        response_class=JsonResponse,
    )


@cache
def _openapi_document() -> dict[str, Any]:
    """Made from an app of these routes alone, so that it leaves out the dashboard's."""
    token = SecurityScheme(type="http", scheme="bearer", description="The admin_token, if set.")
    config = OpenAPIConfig(
        title="a2a-receiver",
        version=version("a2a-receiver"),
        components=Components(security_schemes={"adminToken": token}),
        security=[{"adminToken": []}, {}],
        use_handler_docstrings=True,
    )
    app = Litestar(
        [create_router()], request_class=AdminRequest, openapi_config=config, logging_config=None
    )
    return app.openapi_schema.to_schema()


async def _task_or_send(
    request: AdminRequest, task_id: str | None, key: str | None, source: str | None
) -> Sent | str:
    if bool(task_id) == bool(key):
        raise ValidationException("Give either task_id or the key of a send.")
    if task_id:
        return task_id
    source = source or DEFAULT_SOURCE
    if await request.ledger.sends.get(send_key(source, key or "")) is None:
        raise NotFoundException(f"the source {source!r} has no send {key!r}")
    return Sent(None, None, source=source, key=key)


async def _batch_document(ledger: Ledger, name: str) -> BatchDocument:
    progress = await ledger.batches.progress(await find_batch(ledger, name))
    return BatchDocument(**asdict(progress.batch), open=progress.open)


def _sent_document(sent: Sent) -> SentDocument:
    message: Any = sent.message and sent.message.to_dict()
    return SentDocument(**asdict(sent) | {"message": message})
