"""The public listener's ASGI app. Nothing here shows or changes what the ledger holds."""

import asyncio
from collections.abc import Callable
from urllib.parse import parse_qsl

from receiver.logs import log
from receiver.settings import DEFAULT_SOURCE
from receiver.webhook import policy
from receiver.webhook.push import NO_SUCH_SOURCE, PushRoute
from receiver.webhook.responses import (
    CANNOT_COMMIT,
    JSON,
    NOT_OPEN,
    App,
    HttpResponse,
    Receive,
    Scope,
    Send,
    problem,
)

_PROBE_TIMEOUT = 3.0
_TEXT = [(b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff")]


def create_app(get_route: Callable[[], PushRoute | None]) -> App:
    """While there is no route, all but /healthz gets 503."""

    async def webhook(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # a server takes this for "no lifespan" or "no WebSocket"
            return
        status, headers, body = await _answer(get_route(), scope, receive)
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return webhook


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


async def _answer(pushes: PushRoute | None, scope: Scope, receive: Receive) -> HttpResponse:
    path, method = own_path(scope), scope["method"]
    is_push = path == "/push" or path.startswith("/push/")
    source = path[len("/push/") :] or DEFAULT_SOURCE
    if is_push and method == "POST":
        return await pushes.answer(source, scope, receive) if pushes else problem(503, NOT_OPEN)

    if not is_push and path not in ("/healthz", "/readyz", "/idempotency"):
        return problem(404, "There is no such page. Pushes go to /push.")
    if method not in ("GET", "HEAD"):
        return _wrong_method(is_push)
    if path == "/healthz":
        return HttpResponse(200, JSON, b'{"status":"ok"}')
    if pushes is None:
        return problem(503, NOT_OPEN)
    if path == "/readyz":
        return await _readiness(pushes)

    query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
    if not is_push:
        source = query.get("source", DEFAULT_SOURCE)
    if source not in pushes.settings.sources:
        return problem(404, NO_SUCH_SOURCE)
    text = query.get("validationToken") if is_push else policy.describe(pushes.settings, source)
    return _wrong_method(is_push) if text is None else HttpResponse(200, _TEXT, text.encode())


async def _readiness(pushes: PushRoute) -> HttpResponse:
    if pushes.stopping:
        return problem(503, "The receiver is stopping.")
    try:
        last_error = await asyncio.wait_for(pushes.health.probe(), _PROBE_TIMEOUT)
    except TimeoutError:
        last_error = f"no commit within {_PROBE_TIMEOUT:g} s"
    if last_error:
        log.warning("server.unready", reason=last_error)
        return problem(503, CANNOT_COMMIT)
    return HttpResponse(200, JSON, b'{"status":"ready"}')


def _wrong_method(is_push: bool) -> HttpResponse:
    status, headers, body = problem(405, "Send pushes with POST." if is_push else "Use GET.")
    return HttpResponse(status, [*headers, (b"allow", b"GET, POST" if is_push else b"GET")], body)
