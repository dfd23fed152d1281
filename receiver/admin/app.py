"""The ASGI apps: the sidecar's admin listener, and the dashboard that a program mounts."""

import math
from collections.abc import Callable, Sequence
from http import HTTPStatus
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec
from litestar import Litestar, MediaType, Response, get, post
from litestar.exceptions import HTTPException, NotFoundException, ValidationException
from litestar.types import ControllerRouterHandler

from receiver.admin import access, api, metrics, pages
from receiver.admin.context import AdminContext
from receiver.admin.requests import AnyRequest, context_of, render_page
from receiver.agents.push_config import push_config
from receiver.client.errors import TASK_NOT_FOUND
from receiver.errors import (
    AgentError,
    InvalidPayload,
    LedgerUnavailable,
    NotFound,
    ReceiverError,
    SetupError,
)
from receiver.logs import log
from receiver.util.problem import PROBLEM_TYPE, problem_document
from receiver.webhook.app import own_path
from receiver.webhook.responses import App, Receive, Scope, Send

_STATIC = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}


class _PushConfigRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str = "default"
    ref: str | None = None
    topic: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    deadline: Annotated[float, msgspec.Meta(ge=0)] | None = None  # seconds from now
    one_task: Literal[True] = True  # a source's own token is never handed out over HTTP


def create_app(context: AdminContext) -> App:
    """The admin listener: the dashboard, `/metrics`, and the routes for other programs."""
    router = api.create_router(context.settings.max_body_bytes)
    return _serve(lambda: context, [router, _push_configs], "listener")


def create_dashboard(get_context: Callable[[], AdminContext | None], *, guarded: bool) -> App:
    """The dashboard and `/metrics`, to mount under any prefix. Without a context, they give 503.

    A `guarded` one needs `admin_token`. Any other relies on the sign-in of its host.

    `/api` and `/push-configs` are left out. The host program has Python calls for both, and a
    person who may use the dashboard should not thereby be able to start work or issue tokens.
    """
    return _serve(get_context, [], "mounted" if guarded else "behind sign-in")


def _serve(
    get_context: Callable[[], AdminContext | None],
    more_routes: Sequence[ControllerRouterHandler],
    place: access.Place,
) -> App:
    async def check_access(request: AnyRequest) -> None:
        path = request.scope["path"]
        if path.startswith("/static/"):
            return  # the error pages need these files, which hold nothing from the ledger
        token = context_of(request).settings.admin_token
        access.check(request.method, path, request.headers, token, place)

    routes: App = Litestar(
        [*pages.ROUTES, _static, _metrics, *more_routes],
        before_request=check_access,
        exception_handlers={Exception: _answer_error},
        response_headers=access.HEADERS,
        request_max_body_size=64 * 1024,
        openapi_config=None,
        logging_config=None,  # the default would replace a host program's logging
        debug=False,
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await routes(scope, receive, send)
        # A copy, since Litestar writes to its scope, and the host may be Litestar too.
        own = scope | {"path": own_path(scope) or "/", "root_path": "", "path_params": {}}
        own["state"] = {"context": get_context(), "root": _relative_root(own)}
        await routes(own, receive, send)

    return app


def _relative_root(scope: Scope) -> str:
    """The dashboard's root as a URL relative to the request's: ".." for `/ops/tasks/7`."""
    requested = (scope.get("raw_path") or scope["path"].encode()).decode("latin-1")
    last_segment = requested.partition("?")[0].rpartition("/")[2]
    if scope["path"] == "/":
        # The browser resolves links on `/ops` against `/`, and on `/ops/` against `/ops/`.
        return f"./{last_segment}" if last_segment else "."
    depth = scope["path"].count("/") - bool(last_segment)
    return "/".join([".."] * depth) or "."


def _answer_error(request: AnyRequest, error: Exception) -> Response[Any]:
    """A page for a browser, else a problem document."""
    headers, detail, spool = dict(access.HEADERS), str(error), None
    is_for_programs = access.is_for_programs(request.scope["path"])
    match error:
        case HTTPException():
            status, detail = error.status_code, error.detail
            headers.update(error.headers or {})
            if isinstance(error.extra, list):  # the fields that failed validation
                detail = "; ".join(f"{each['key']}: {each['message']}" for each in error.extra)
        case NotFound():
            status = 404
        case InvalidPayload() | SetupError():
            status = 400
        case RecursionError() if is_for_programs:
            status, detail = 400, "The body is nested too deeply."
        case AgentError():
            status = 404 if error.code == TASK_NOT_FOUND else 502
            if error.retry_after:
                headers["Retry-After"] = str(math.ceil(error.retry_after))
        case LedgerUnavailable():
            status, headers["Retry-After"] = 503, "5"
            spool = context_of(request).intake.spool_status()
        case ReceiverError():  # such as a used key, or a send that cannot be sent again
            status = 409
        case _:
            log.error("admin.failed", cause=error)
            status, detail = 500, "The log has the traceback, under admin.failed."
    if is_for_programs or MediaType.HTML not in request.headers.get("accept", ""):
        problem = problem_document(status, detail)
        return Response(problem, status_code=status, headers=headers, media_type=PROBLEM_TYPE)
    values = {"status": status, "title": HTTPStatus(status).phrase, "detail": detail}
    text = render_page(request, "error.html", feedback=None, spool=spool, **values)
    return Response(text, status_code=status, headers=headers, media_type=MediaType.HTML)


@get("/static/{name:str}")
async def _static(request: AnyRequest) -> Response[bytes]:
    if (name := request.path_params["name"]) not in _STATIC:
        raise NotFoundException()
    return Response((files(__package__) / "static" / name).read_bytes(), media_type=_STATIC[name])


@get("/metrics", media_type="text/plain; version=0.0.4")
async def _metrics(request: AnyRequest) -> bytes:
    return await metrics.scrape(context_of(request))


@post("/push-configs")
async def _push_configs(request: AnyRequest) -> dict[str, str]:
    context = context_of(request)
    try:
        asked = msgspec.json.decode(await request.body() or b"{}", type=_PushConfigRequest)
        return await push_config(context.settings, context.ledger, **msgspec.structs.asdict(asked))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValidationException(
            f'Send JSON with any of "source", "ref", "topic" and "deadline", or no body: {error}'
        ) from None
    except SetupError as error:
        raise NotFoundException(str(error)) from None
