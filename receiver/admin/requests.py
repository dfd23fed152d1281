"""What the routes share: reading a request, and answering with a page or a redirect.

Every link is relative, so the pages work under any path prefix without being told of it.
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
from receiver.errors import SetupError
from receiver.ledger.runs.model import RunId

PAGE_SIZE = 50
NUMBER = r"[0-9]{1,18}"
_ANY_TEXT = "(?s).*"
_OWN_PAGE = re.compile(
    r"/(runs|handlers|refused|tasks/[0-9]+)?(\?[\w=&%.+~-]*)?(#[\w-]+)?", re.ASCII
)
# The query parameters that say which part of a page is shown, and so outlast a change.
_VIEW_PARAMETERS = ("span", "state", "handler", "overdue", "before", "after")

AnyRequest = Request[Any, Any, State]


def context_of(request: AnyRequest) -> AdminContext:
    context: AdminContext | None = request.state.context
    if context is None:
        raise ServiceUnavailableException(
            "The receiver is not running. Hold app.running() in the host's lifespan."
        )
    return context


def field(values: Mapping[str, Any], name: str, pattern: str = _ANY_TEXT) -> str | None:
    """A query parameter or form field, or None if it is empty. A mismatch gives a 400."""
    value = str(values.get(name, "")).strip()
    if value and not re.fullmatch(pattern, value):
        raise ValidationException(f"The parameter {name} cannot be {value!r}.")
    return value or None


def time_field(values: Mapping[str, Any], name: str) -> float | None:
    text = field(values, name, rf"{NUMBER}(\.[0-9]+)?")
    return None if text is None else float(text)


def run_id_field(values: Mapping[str, Any], name: str) -> RunId | None:
    text = field(values, name)
    try:
        return None if text is None else RunId.parse(text)
    except SetupError as error:
        raise ValidationException(str(error)) from None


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


def page(request: AnyRequest, template: str, **values: Any) -> Response[str]:
    query, root = request.query_params, request.state.root
    context: AdminContext | None = request.state.context
    text = render(
        template,
        url=lambda path, **query: root + link(path, **query),
        now=context.ledger.clock.now() if context else None,
        here=link(request.scope["path"], **{name: query.get(name) for name in _VIEW_PARAMETERS}),
        paged="before" in query,
        size=PAGE_SIZE,
        **{"feedback": None} | values,
    )
    return Response(text, media_type=MediaType.HTML)
