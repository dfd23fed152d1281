"""Refused bodies: their list, and downloading and dismissing them."""

from collections.abc import Mapping
from typing import Any

from litestar import Response, get, post
from litestar.exceptions import NotFoundException, ValidationException
from litestar.response import Redirect

from receiver.admin.requests import (
    NUMBER,
    PAGE_SIZE,
    AnyRequest,
    back_field,
    context_of,
    field,
    page,
    path_number,
    redirect,
    time_field,
)
from receiver.ledger.reports.rows import END, RefusedRow


@get("/refused")
async def refused(request: AnyRequest) -> Response[str]:
    before = field(request.query_params, "before", NUMBER)
    found = await context_of(request).ledger.reports.refused(before=before, limit=PAGE_SIZE)
    return await page(request, "refused.html", page=found)


@get("/refused/{number:str}")
async def download(request: AnyRequest) -> Response[bytes]:
    """The file that `receiver refused --out` writes, which keeps the body's source and ref."""
    file = await context_of(request).ledger.reports.refused_file(path_number(request))
    if file is None:
        raise NotFoundException("That body is no longer kept.")
    name, content = file
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, media_type="application/octet-stream", headers=headers)


@get("/refused/confirm")
async def confirm(request: AnyRequest) -> Response[str]:
    """Ask before dismissing the body `number`, or all of them, since there is no other copy."""
    query = request.query_params
    rows, back = await _select(request, query), back_field(query, "/refused")
    number = query.get("number")
    return await page(request, "confirm_refused.html", rows=rows, number=number, back=back)


@post("/refused/dismiss")
async def dismiss(request: AnyRequest) -> Redirect:
    """Delete the body `number`, or all of them, but none that was received after `as_of`.

    A new body can get the number of a deleted one, so the number alone is not enough.
    """
    form = await request.form()
    if (as_of := time_field(form, "as_of")) is None:
        raise ValidationException("Give as_of, the time of the newest body to dismiss.")
    numbers = [row.number for row in await _select(request, form) if row.received_at <= as_of]
    # Given no numbers, `clear` would delete every body.
    deleted = await context_of(request).ledger.refused.clear(numbers, None) if numbers else ()
    return redirect(request, back_field(form, "/refused"), did=f"dismiss.{len(deleted)}")


ROUTES = [refused, download, confirm, dismiss]


async def _select(request: AnyRequest, values: Mapping[str, Any]) -> list[RefusedRow]:
    """The body with the given `number` if it is still kept, or all bodies if none is given."""
    reports = context_of(request).ledger.reports
    if number := field(values, "number", NUMBER):
        found = await reports.refused(before=str(int(number) + 1), limit=1)
        return [row for row in found.items if row.number == int(number)]
    return (await reports.refused(limit=END - 1)).items  # few are kept
