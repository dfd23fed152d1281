"""Turning an exception into an answer: a page for a browser, else a problem document."""

from http import HTTPStatus
from typing import Any

from litestar import MediaType, Response
from litestar.exceptions import HTTPException

from receiver.admin.access import HEADERS, is_for_programs
from receiver.admin.requests import AnyRequest, context_of, page
from receiver.errors import LedgerUnavailable
from receiver.logs import log


def answer_error(request: AnyRequest, error: Exception) -> Response[Any]:
    headers = dict(HEADERS)
    spool = None
    extra: dict[str, Any] = {}
    if isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
        headers.update(error.headers or {})
        if isinstance(error.extra, dict):
            extra = error.extra
        elif error.extra:  # Litestar's list of the fields that failed validation
            detail = "; ".join(f"{each['key']}: {each['message']}" for each in error.extra)
    elif isinstance(error, RecursionError) and is_for_programs(request.scope["path"]):
        status, detail = 400, "The body is nested too deeply."
    elif isinstance(error, LedgerUnavailable):
        status, detail = 503, str(error)
        headers["Retry-After"] = "5"
        spool = context_of(request).intake.spool_status()
    else:
        log.error("admin.failed", cause=error)
        status, detail = 500, "The log has the traceback, under admin.failed."
    title = HTTPStatus(status).phrase

    wants_page = MediaType.HTML in request.headers.get("accept", "")
    if wants_page and not is_for_programs(request.scope["path"]):
        shown = page(request, "error.html", status=status, title=title, detail=detail, spool=spool)
        return Response(
            shown.content, status_code=status, headers=headers, media_type=MediaType.HTML
        )
    problem = {"type": "about:blank", "title": title, "status": status, "detail": detail} | extra
    return Response(
        problem, status_code=status, headers=headers, media_type="application/problem+json"
    )
