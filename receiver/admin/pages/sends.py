"""Sends: the list, each one's page, and resending and discarding."""

from functools import partial
from typing import Any

from litestar import Response, get, post
from litestar.exceptions import NotFoundException
from litestar.response import Redirect

from receiver.admin.requests import NUMBER, PAGE_SIZE, AdminRequest, Fields, JsonResponse
from receiver.ledger.reports.rows import SendRow
from receiver.ledger.sends.model import SendState

_LONGEST_IN_LIST = 20_000  # characters of a request that the list reads to show its start


@get("/sends")
async def sends(request: AdminRequest) -> Response[str]:
    context, query = request.context, request.query
    reports = context.ledger.reports.sends
    search, state = query.text("q"), query.text("state", "|".join(SendState))
    found = await reports.page(
        context.settings.sources,
        search=search,
        state=state,
        before=query.text("before", NUMBER),
        limit=PAGE_SIZE,
    )
    return await request.page(
        "sends.html",
        page=found,
        contents=await reports.contents(found.items, _LONGEST_IN_LIST),
        counts=(await context.ledger.reports.summary()).sends,
        search=search,
        state=state,
    )


@get(["/sends/{digest:str}", "/sends/{digest:str}/json"])
async def send(request: AdminRequest) -> Response[Any]:
    row = await _row(request, Fields(request.path_params))
    content = await request.ledger.reports.sends.content(row)
    if request.scope["path"].endswith("/json"):
        return JsonResponse(content.to_dict() if content else {})
    return await request.page("send.html", send=row, content=content)


@get("/sends/confirm")
async def confirm(request: AdminRequest) -> Response[str]:
    """Ask before sending again what the agent may have started."""
    query = request.query
    row, back = await _row(request, query), query.back("/sends")
    return await request.page("confirm_resend.html", send=row, back=back)


@post(["/sends/resend", "/sends/discard"])
async def resend_or_discard(request: AdminRequest) -> Redirect:
    ledger, form = request.ledger, await request.fields()
    row, back = await _row(request, form), form.back("/sends")
    is_resend = request.scope["path"] == "/sends/resend"
    if changed := form.text("version") == row.version:
        if is_resend and row.was_unsure and "confirmed" not in form:
            return request.redirect("/sends/confirm", digest=row.digest, back=back)
        change = partial(ledger.sends.resend, force=True) if is_resend else ledger.sends.discard
        await ledger.reports.sends.change(row, change)
    did = f"{'resend' if is_resend else 'drop'}.{changed:d}"
    return request.redirect(back, did=did, row=row.digest)


ROUTES = [sends, send, confirm, resend_or_discard]


async def _row(request: AdminRequest, values: Fields) -> SendRow:
    if row := await request.ledger.reports.sends.get(values.text("digest") or ""):
        return row
    raise NotFoundException("There is no such send. It may have been pruned.")
