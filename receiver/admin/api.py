"""The JSON routes under `/api`, for apps in other languages."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from litestar import Litestar, Response, Router, get, post
from litestar.di import NamedDependency, Provide
from litestar.exceptions import HTTPException, NotFoundException
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.spec import Components, SecurityScheme
from litestar.params import FromQuery, JSONBody, QueryParameter
from msgspec import Meta, Struct

from receiver.agents.agents import Agents
from receiver.agents.sent import Sent
from receiver.protocol.document import TaskDocument
from receiver.protocol.jsontext import dumps
from receiver.results import Results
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
    ref: str | None = None
    topic: str | None = None
    deadline: Annotated[float | None, Meta(description="Seconds until it is overdue.")] = None


class SendRequest(_Labelled, frozen=True, kw_only=True):
    content: Content
    key: Key
    context_id: str | None = None
    metadata: dict[str, Any] | None = None


class ReplyRequest(_Body, frozen=True, kw_only=True):
    task_id: Text
    content: Content
    key: Key
    question: Annotated[
        str | None, Meta(description="The task's `question`. Only that question is answered.")
    ] = None


class CancelRequest(_Body, frozen=True, kw_only=True):
    task_id: Text


class TrackRequest(_Labelled, frozen=True, kw_only=True):
    task_id: Text


class SentDocument(Struct, frozen=True, kw_only=True):
    task_id: Annotated[str | None, Meta(description="Null if the answer was a message alone.")]
    context_id: str | None
    source: str
    message: Annotated[dict[str, Any] | None, Meta(description="A2A 1.0 JSON.")]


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
        404: "There is no such task.",
        409: "The key was used with other content, or the question is not current.",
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
async def send(agents: NamedDependency[Agents], data: JSONBody[SendRequest]) -> SentDocument:
    """Start a task at the source's agent, once for each key."""
    sent = await agents.send(
        data.content,
        key=data.key,
        source=data.source,
        ref=data.ref,
        topic=data.topic,
        deadline=data.deadline,
        context_id=data.context_id,
        metadata=data.metadata,
    )
    return _sent_document(sent)


@post("/reply", status_code=200, operation_id="reply", responses=_problems(404, 409, 502))
async def reply(
    results: NamedDependency[Results], agents: NamedDependency[Agents], data: JSONBody[ReplyRequest]
) -> SentDocument:
    """Answer a task's question, once for each key."""
    sent = await agents.reply(
        data.task_id, data.content, key=data.key, source=data.source, question=data.question
    )
    if sent is None:
        hint = await results.other_source_hint(data.source, data.task_id)
        reason = hint or "the task is unknown, asks no question, or has moved on from that one"
        raise HTTPException(f"Nothing was sent: {reason}.", status_code=409)
    return _sent_document(sent)


@post("/cancel", status_code=204, operation_id="cancel", responses=_problems(502))
async def cancel(agents: NamedDependency[Agents], data: JSONBody[CancelRequest]) -> None:
    """Ask the agent to cancel a task. It is safe to repeat."""
    await agents.cancel(data.task_id, source=data.source)


@post("/track", status_code=200, operation_id="track", responses=_problems(404, 502))
async def track(agents: NamedDependency[Agents], data: JSONBody[TrackRequest]) -> SentDocument:
    """Adopt a task that was started elsewhere."""
    sent = await agents.track(
        data.task_id, source=data.source, ref=data.ref, topic=data.topic, deadline=data.deadline
    )
    return _sent_document(sent)


@get("/task", operation_id="getTask", responses=_problems(404))
async def get_task(
    results: NamedDependency[Results],
    task_id: Annotated[str, QueryParameter(min_length=1)],
    source: FromQuery[str | None] = None,
    wait: Annotated[float, QueryParameter(ge=0, le=MAX_WAIT, description="In seconds.")] = 0,
    handled: Annotated[
        bool, QueryParameter(description="Wait for the task's handlers too.")
    ] = False,
) -> TaskDocument:
    """Get a task. With `wait`, first wait until it has ended or asks an unanswered question.

    When the time is up, the answer is the task as it then is: look at `ended` and `question`.
    """
    watched = await results.resolve(task_id, source)
    if wait:
        with suppress(TimeoutError):
            return (await results.outcome(watched, timeout=wait, handled=handled)).document()
    step = await results.current(watched)
    if step.task is None:
        hint = await results.other_source_hint(watched.source, task_id)
        raise NotFoundException(hint or f"the ledger has no task {task_id!r}")
    return step.document()


def create_router(results: Results, agents: Callable[[], Agents], max_body_bytes: int) -> Router:
    """`agents` is called for each request, because a reload replaces them."""

    @get("/openapi.json", include_in_schema=False, sync_to_thread=False)
    def openapi() -> dict[str, Any]:
        return document()

    router = Router(
        "/api",
        route_handlers=[send, reply, cancel, track, get_task, openapi],
        dependencies={
            "results": Provide(lambda: results, sync_to_thread=False),
            "agents": Provide(lambda: agents(), sync_to_thread=False),
        },
        request_max_body_size=max_body_bytes,
        response_class=_JsonResponse,
    )
    document = cache(lambda: _openapi_document(router))
    return router


def _openapi_document(router: Router) -> dict[str, Any]:
    """Made from an app of these routes alone, so that it leaves out the dashboard's."""
    token = SecurityScheme(type="http", scheme="bearer", description="The admin_token, if set.")
    config = OpenAPIConfig(
        title="a2a-receiver",
        version=version("a2a-receiver"),
        components=Components(security_schemes={"adminToken": token}),
        security=[{"adminToken": []}, {}],
        use_handler_docstrings=True,
    )
    app = Litestar([router], openapi_config=config, logging_config=None)
    return app.openapi_schema.to_schema()


class _JsonResponse(Response[Any]):
    def render(self, content: Any, *_: Any, **__: Any) -> bytes:
        """An agent's text may hold lone surrogates, which Litestar's encoder refuses."""
        if isinstance(content, Struct):
            content = msgspec.structs.asdict(content)
        return b"" if content is None else dumps(content).encode()


def _sent_document(sent: Sent) -> SentDocument:
    return SentDocument(
        task_id=sent.task_id,
        context_id=sent.context_id,
        source=sent.source,
        message=sent.message.to_dict() if sent.message else None,
    )
