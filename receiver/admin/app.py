"""The admin listener's Litestar app: its routes, guard and error answers."""

from http import HTTPStatus
from importlib.resources import files
from typing import Literal

import msgspec
from litestar import Litestar, MediaType, Response, get, post
from litestar.datastructures import State
from litestar.exceptions import HTTPException, NotFoundException, ValidationException

from receiver.admin import api, guard, pages
from receiver.admin.context import AdminContext
from receiver.admin.metrics import Metrics
from receiver.admin.pages import AnyRequest, context_of
from receiver.admin.rendering import render
from receiver.agents.push_config import push_config
from receiver.errors import LedgerUnavailable, SetupError
from receiver.logs import log

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STATIC = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}


class _PushConfigRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str = "default"
    ref: str | None = None
    one_task: Literal[True] = True  # a source's own token is never handed out over HTTP


def create_app(context: AdminContext) -> Litestar:
    """The app for one open ledger. Its metrics count from this call on."""
    routers = []
    if context.results and context.agents:
        limit = context.settings.max_body_bytes
        routers.append(api.create_router(context.results, context.agents, limit))
    return Litestar(
        [*pages.ROUTES, _static, _metrics, _push_configs, *routers],
        state=State({"context": context, "metrics": Metrics(context)}),
        before_request=_guard,
        exception_handlers={Exception: _error},
        response_headers=_HEADERS,
        request_max_body_size=64 * 1024,
        openapi_config=None,
        logging_config=None,
    )


async def _guard(request: AnyRequest) -> None:
    admin_token = context_of(request).settings.admin_token
    guard.check(request.method, request.scope["path"], request.headers, admin_token)


@get("/static/{name:str}")
async def _static(request: AnyRequest) -> Response[bytes]:
    if (name := request.path_params["name"]) not in _STATIC:
        raise NotFoundException()
    return Response((files(__package__) / "static" / name).read_bytes(), media_type=_STATIC[name])


@get("/metrics", media_type="text/plain; version=0.0.4")
async def _metrics(request: AnyRequest) -> bytes:
    metrics: Metrics = request.app.state.metrics
    return await metrics.scrape()


@post("/push-configs")
async def _push_configs(request: AnyRequest) -> dict[str, str]:
    context = context_of(request)
    try:
        asked = msgspec.json.decode(await request.body() or b"{}", type=_PushConfigRequest)
        return await push_config(
            context.settings, context.ledger, source=asked.source, one_task=True, ref=asked.ref
        )
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValidationException(
            f'Send JSON with "ref" and "source", both optional, or no body: {error}'
        ) from None
    except SetupError as error:
        raise NotFoundException(str(error)) from None


def _error(request: AnyRequest, error: Exception) -> Response[object]:
    """A page for a browser, a problem document for anything else."""
    headers = dict(_HEADERS)
    if isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
        headers.update(error.headers or {})
    elif isinstance(error, LedgerUnavailable):
        status, detail = 503, str(error)
        headers["Retry-After"] = "5"
    else:
        log.error("admin.failed", cause=error)
        status, detail = 500, "The log has the traceback, under admin.failed."
    title = HTTPStatus(status).phrase
    wants_page = MediaType.HTML in request.headers.get("accept", "")
    if wants_page and not guard.is_for_programs(request.scope["path"]):
        page = render("error.html", title=title, detail=detail, notice=None)
        return Response(page, status_code=status, headers=headers, media_type=MediaType.HTML)
    problem = {"type": "about:blank", "title": title, "status": status, "detail": detail}
    return Response(
        problem, status_code=status, headers=headers, media_type="application/problem+json"
    )
