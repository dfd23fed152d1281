"""The public listener's ASGI app. Nothing here shows or changes what the ledger holds."""

import asyncio
from collections.abc import Callable
from typing import Any

from litestar import Litestar, Request, Response, get, route
from litestar.exceptions import HTTPException

from receiver.logs import log
from receiver.settings import DEFAULT_SOURCE
from receiver.webhook import policy
from receiver.webhook.push import NO_SUCH_SOURCE, PushRoute
from receiver.webhook.responses import (
    CANNOT_COMMIT,
    NOT_OPEN,
    App,
    HttpError,
    Receive,
    Scope,
    Send,
    problem,
)

_PROBE_TIMEOUT = 3.0

AnyRequest = Request[Any, Any, Any]


def create_app(get_route: Callable[[], PushRoute | None]) -> App:
    """Pushes go straight to their route, all else to Litestar. Without a route, it is 503."""
    pages: App = _create_pages(get_route)

    async def webhook(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await pages(scope, receive, send)
        path = own_path(scope)
        if scope["method"] != "POST" or not (path == "/push" or path.startswith("/push/")):
            return await pages(own_scope(scope), receive, send)

        if (pushes := get_route()) is None:
            answer = problem(503, NOT_OPEN)
        else:
            source = path[len("/push/") :] or DEFAULT_SOURCE
            answer = await pushes.answer(source, scope, receive)
        status, headers, body = answer
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return webhook


def own_scope(scope: Scope) -> Scope:
    """A copy for our Litestar app, which writes to its scope. The host may be Litestar too."""
    return scope | {"path": own_path(scope) or "/", "root_path": "", "state": {}, "path_params": {}}


def own_path(scope: Scope) -> str:
    """The path below the point where the app is mounted, without a slash at its end."""
    # Starlette leaves a mount's prefix on the path. Litestar removes it, and adds a slash.
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    if not path.startswith(f"{root}/"):  # a proxy has taken the host's own prefix off
        root = root.removeprefix(scope.get("app_root_path", "").rstrip("/"))
    if root and path.startswith(f"{root}/"):
        path = path[len(root) :]
    return path.rstrip("/")


def _create_pages(get_route: Callable[[], PushRoute | None]) -> Litestar:
    def open_route(source: str = DEFAULT_SOURCE) -> PushRoute:
        if (pushes := get_route()) is None:
            raise HttpError(503, NOT_OPEN)
        if source not in pushes.settings.sources:
            raise HttpError(404, NO_SUCH_SOURCE)
        return pushes

    @route("/healthz", http_method=["GET", "HEAD"])
    async def alive() -> dict[str, str]:
        return {"status": "ok"}

    @route("/readyz", http_method=["GET", "HEAD"])
    async def ready() -> dict[str, str]:
        if open_route().stopping:
            raise HttpError(503, "The receiver is stopping.")
        try:
            last_error = await asyncio.wait_for(open_route().health.probe(), _PROBE_TIMEOUT)
        except TimeoutError:
            last_error = f"no commit within {_PROBE_TIMEOUT:g} s"
        if last_error:
            log.warning("server.unready", reason=last_error)
            raise HttpError(503, CANNOT_COMMIT)
        return {"status": "ready"}

    @get("/idempotency")
    async def idempotency(request: AnyRequest) -> Response[str]:
        source = request.query_params.get("source", DEFAULT_SOURCE)
        return _plain(policy.describe(open_route(source).settings, source))

    @get(["/push", "/push/{source:str}"])
    async def validate(request: AnyRequest) -> Response[str]:
        open_route(request.path_params.get("source", DEFAULT_SOURCE))
        if (token := request.query_params.get("validationToken")) is None:
            raise HTTPException(status_code=405, detail="Send pushes with POST.")
        return _plain(token)

    return Litestar(
        [alive, ready, idempotency, validate],
        exception_handlers={HttpError: _as_problem, HTTPException: _as_problem},
        logging_config=None,  # the default would replace the host's logging
        openapi_config=None,
        debug=False,
    )


def _plain(text: str) -> Response[str]:
    return Response(text, media_type="text/plain", headers={"x-content-type-options": "nosniff"})


def _as_problem(request: AnyRequest, error: HttpError | HTTPException) -> Response[bytes]:
    if isinstance(error, HttpError):
        status, detail = error.status, error.detail
    else:
        status = error.status_code
        detail = "There is no such page. Pushes go to /push." if status == 404 else error.detail
    answer = problem(status, detail)
    headers = {name.decode(): value.decode() for name, value in answer.headers}
    if status == 405:
        headers["allow"] = "GET, POST" if request.scope["path"].startswith("/push") else "GET"
    media_type = headers.pop("content-type")
    return Response(answer.body, status_code=status, media_type=media_type, headers=headers)
