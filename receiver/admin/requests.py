"""What the routes share: reading a request, and answering with a page or a redirect.

Every link is relative, so the pages work under any path prefix without being told of it.

A form names its row, and the version of it that the page showed. If the row has changed since,
nothing is done. Either way the form leads back to its page with `did=ACTION.COUNT` and `row=ID`.
That row is read again at each refresh, so the message about it never goes out of date.
"""

import re
from collections.abc import Mapping
from typing import Any

from litestar import MediaType, Request, Response
from litestar.datastructures import State
from litestar.exceptions import NotFoundException, ServiceUnavailableException, ValidationException
from litestar.response import Redirect

from receiver.admin.context import AdminContext
from receiver.admin.rendering import link, render
from receiver.ledger.runs.model import RunId
from receiver.protocol.jsontext import dumps

PAGE_SIZE = 50
NUMBER = r"[0-9]{1,18}"
_OWN_PAGE = re.compile(r"/([a-z]+(/[0-9]+)?)?(\?[\w=&%.+~-]*)?(#[\w-]+)?", re.ASCII)

AnyRequest = Request[Any, Any, State]


def context_of(request: AnyRequest) -> AdminContext:
    context: AdminContext | None = request.state.context
    if context is None:
        raise ServiceUnavailableException(
            "The receiver is not running. Hold app.running() in the host's lifespan."
        )
    return context


def field(values: Mapping[str, Any], name: str, pattern: str = "(?s).*") -> str | None:
    """A query parameter or form field, or None if it is empty. A mismatch gives a 400."""
    value = str(values.get(name, "")).strip()
    if value and not re.fullmatch(pattern, value):
        raise ValidationException(f"The parameter {name} cannot be {value!r}.")
    return value or None


def number_field(values: Mapping[str, Any], name: str) -> int | None:
    return int(text) if (text := field(values, name, NUMBER)) else None


def time_field(values: Mapping[str, Any], name: str) -> float | None:
    return float(text) if (text := field(values, name, rf"{NUMBER}(\.[0-9]+)?")) else None


def path_number(request: AnyRequest, name: str = "number") -> int:
    if not re.fullmatch(NUMBER, number := request.path_params[name]):
        raise NotFoundException()
    return int(number)


def back_field(values: Mapping[str, Any], default: str) -> str:
    """The page that a form came from. Anything but a page of the dashboard gives `default`."""
    back = field(values, "back") or ""
    return back if _OWN_PAGE.fullmatch(back) else default


def redirect(request: AnyRequest, page: str, **query: object) -> Redirect:
    """Go to `page`, a path within the dashboard that may have a query and a fragment."""
    return Redirect(
        request.state.root + link(page, **query),
        status_code=303 if request.method == "POST" else 302,
    )


def json_response(value: object) -> Response[bytes]:
    return Response(dumps(value).encode(), media_type=MediaType.JSON)


async def page(request: AnyRequest, template: str, **values: Any) -> Response[str]:
    text = render_page(request, template, feedback=await _feedback(request), **values)
    return Response(text, media_type=MediaType.HTML)


def render_page(request: AnyRequest, template: str, **values: Any) -> str:
    context: AdminContext | None = request.state.context
    path = request.scope["path"]
    view: dict[str, Any] = request.query_params.dict() | {"did": [], "row": []}
    return render(
        template,
        url=lambda path, **query: request.state.root + link(path, **query),
        now=context.ledger.clock.now() if context else None,
        here=link(path, **view),
        here_with=lambda **changes: link(path, **view | changes),
        # The cursor of this page of a list, then those of the newer pages that led to it.
        cursors=view.get("before", []),
        size=PAGE_SIZE,
        **values,
    )


async def _feedback(request: AnyRequest) -> dict[str, Any] | None:
    if not (did := field(request.query_params, "did", rf"[a-z]+\.{NUMBER}")):
        return None
    context, (action, changed) = context_of(request), did.split(".")
    row: object = None
    if name := field(request.query_params, "row"):
        if action in ("pause", "resume"):
            row = (await context.handler_statuses()).get(name)
        elif action in ("retry", "discard"):
            row = await context.ledger.reports.run(RunId.parse(name))
        else:
            row = await context.ledger.reports.sends.get(name)
    return {"action": action, "changed": int(changed), "row": row}
