"""The ASGI apps: the sidecar's admin listener, and the dashboard that a program mounts."""

import math
from collections.abc import Callable
from functools import cache
from http import HTTPStatus
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec
from litestar import Litestar, MediaType, Response, get, post
from litestar.exceptions import HTTPException, NotFoundException, ValidationException
from litestar.types import ControllerRouterHandler

from receiver.admin import access, api, metrics, pages
from receiver.admin.context import AdminContext
from receiver.admin.requests import AdminRequest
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
    return _serve(lambda: context, _routes("listener", context.settings.max_body_bytes))


def create_dashboard(get_context: Callable[[], AdminContext | None], *, guarded: bool) -> App:
    """The dashboard and `/metrics`, to mount under any prefix. Without a context, they give 503.

    A `guarded` one needs `admin_token`. Any other relies on the sign-in of its host.

    `/api` and `/push-configs` are left out. The host program has Python calls for both, and a
    person who may use the dashboard should not thereby be able to start work or issue tokens.
    """
    return _serve(get_context, _routes("mounted" if guarded else "behind sign-in"))


@cache
def _routes(place: access.Place, max_body_bytes: int | None = None) -> App:
    """They are slow to build, and hold no state: each request brings its receiver's context."""

    async def check_access(request: Any) -> None:
        path = request.scope["path"]
        if path.startswith("/static/"):
            return  # the error pages need these files, which hold nothing from the ledger
        token = request.context.settings.admin_token
        access.check(request.method, path, request.headers, token, place)

    handlers: list[ControllerRouterHandler] = [*pages.ROUTES, _static, _metrics]
    if place == "listener":
        handlers += [api.create_router(max_body_bytes), _push_configs]
    routes: App = Litestar(
        handlers,
        request_class=AdminRequest,
        before_request=check_access,
        exception_handlers={Exception: _answer_error},
        response_headers=access.HEADERS,
        request_max_body_size=64 * 1024,
        openapi_config=None,
        logging_config=None,  # the default would replace a host program's logging
        debug=False,
    )
    return routes


def _serve(get_context: Callable[[], AdminContext | None], routes: App) -> App:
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


def _answer_error(request: Any, error: Exception) -> Response[Any]:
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
            spool = request.context.intake.spool_status()
        case ReceiverError():  # such as a used key, or a send that cannot be sent again
            status = 409
        case _:
            log.error("admin.failed", cause=error)
            status, detail = 500, "The log has the traceback, under admin.failed."
    if is_for_programs or MediaType.HTML not in request.headers.get("accept", ""):
        problem = problem_document(status, detail)
        return Response(problem, status_code=status, headers=headers, media_type=PROBLEM_TYPE)
    values = {"status": status, "title": HTTPStatus(status).phrase, "detail": detail}
    text = request.render("error.html", feedback=None, spool=spool, **values)
    return Response(text, status_code=status, headers=headers, media_type=MediaType.HTML)


@get("/static/{name:str}")
async def _static(request: AdminRequest) -> Response[bytes]:
    if (name := request.path_params["name"]) not in _STATIC:
        raise NotFoundException()
    return Response((files(__package__) / "static" / name).read_bytes(), media_type=_STATIC[name])


@get("/metrics", media_type="text/plain; version=0.0.4")
async def _metrics(request: AdminRequest) -> bytes:
    return await metrics.scrape(request.context)


@post("/push-configs")
async def _push_configs(request: AdminRequest) -> dict[str, str]:
    context = request.context
    try:
        asked = msgspec.json.decode(await request.body() or b"{}", type=_PushConfigRequest)
        return await push_config(context.settings, context.ledger, **msgspec.structs.asdict(asked))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValidationException(
            f'Send JSON with any of "source", "ref", "topic" and "deadline", or no body: {error}'
        ) from None
    except SetupError as error:
        raise NotFoundException(str(error)) from None
