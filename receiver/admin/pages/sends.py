"""Sends: the list, each one's page, and resending and discarding."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from litestar import Response, get, post
from litestar.exceptions import NotFoundException
from litestar.response import Redirect

from receiver.admin.requests import (
    NUMBER,
    PAGE_SIZE,
    AnyRequest,
    back_field,
    context_of,
    field,
    json_response,
    page,
    redirect,
)
from receiver.ledger.reports.rows import SendRow
from receiver.ledger.sends.model import SendState

_LONGEST_IN_LIST = 20_000  # characters of a request that the list reads to show its start


@get("/sends")
async def sends(request: AnyRequest) -> Response[str]:
    context, query = context_of(request), request.query_params
    reports = context.ledger.reports.sends
    search, state = field(query, "q"), field(query, "state", "|".join(SendState))
    found = await reports.page(
        context.settings.sources,
        search=search,
        state=state,
        before=field(query, "before", NUMBER),
        limit=PAGE_SIZE,
    )
    return await page(
        request,
        "sends.html",
        page=found,
        contents=await reports.contents(found.items, _LONGEST_IN_LIST),
        counts=(await context.ledger.reports.summary()).sends,
        search=search,
        state=state,
    )


@get(["/sends/{digest:str}", "/sends/{digest:str}/json"])
async def send(request: AnyRequest) -> Response[Any]:
    row = await _row(request, request.path_params)
    content = await context_of(request).ledger.reports.sends.content(row)
    if request.scope["path"].endswith("/json"):
        return json_response(content and content.to_dict())
    return await page(request, "send.html", send=row, content=content)


@get("/sends/confirm")
async def confirm(request: AnyRequest) -> Response[str]:
    """Ask before sending again what the agent may have started."""
    query = request.query_params
    row, back = await _row(request, query), back_field(query, "/sends")
    return await page(request, "confirm_resend.html", send=row, back=back)


@post(["/sends/resend", "/sends/discard"])
async def resend_or_discard(request: AnyRequest) -> Redirect:
    ledger, form = context_of(request).ledger, await request.form()
    row, back = await _row(request, form), back_field(form, "/sends")
    is_resend = request.scope["path"] == "/sends/resend"
    if changed := field(form, "version") == row.version:
        if is_resend and row.was_unsure and "confirmed" not in form:
            return redirect(request, "/sends/confirm", digest=row.digest, back=back)
        change = partial(ledger.sends.resend, force=True) if is_resend else ledger.sends.discard
        await ledger.reports.sends.change(row, change)
    did = f"{'resend' if is_resend else 'drop'}.{changed:d}"
    return redirect(request, back, did=did, row=row.digest)


ROUTES = [sends, send, confirm, resend_or_discard]


async def _row(request: AnyRequest, values: Mapping[str, Any]) -> SendRow:
    if row := await context_of(request).ledger.reports.sends.get(field(values, "digest") or ""):
        return row
    raise NotFoundException("There is no such send. It may have been pruned.")
