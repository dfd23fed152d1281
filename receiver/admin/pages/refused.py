"""Refused bodies: their list, and downloading and dismissing them."""

from litestar import Response, get, post
from litestar.exceptions import NotFoundException, ValidationException
from litestar.response import Redirect

from receiver.admin.requests import NUMBER, PAGE_SIZE, AdminRequest, Fields
from receiver.ledger.reports.rows import END, RefusedRow


@get("/refused")
async def refused(request: AdminRequest) -> Response[str]:
    before = request.query.text("before", NUMBER)
    found = await request.ledger.reports.refused(before=before, limit=PAGE_SIZE)
    return await request.page("refused.html", page=found)


@get("/refused/{number:str}")
async def download(request: AdminRequest) -> Response[bytes]:
    """The file that `receiver refused --out` writes, which keeps the body's source and ref."""
    file = await request.ledger.reports.refused_file(request.path_number())
    if file is None:
        raise NotFoundException("That body is no longer kept.")
    name, content = file
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, media_type="application/octet-stream", headers=headers)


@get("/refused/confirm")
async def confirm(request: AdminRequest) -> Response[str]:
    """Ask before dismissing the body `number`, or all of them, since there is no other copy."""
    query = request.query
    rows, back = await _select(request, query), query.back("/refused")
    number = query.get("number")
    return await request.page("confirm_refused.html", rows=rows, number=number, back=back)


@post("/refused/dismiss")
async def dismiss(request: AdminRequest) -> Redirect:
    """Delete the body `number`, or all of them, but none that was received after `as_of`.

    A new body can get the number of a deleted one, so the number alone is not enough.
    """
    form = await request.fields()
    if (as_of := form.time("as_of")) is None:
        raise ValidationException("Give as_of, the time of the newest body to dismiss.")
    numbers = [row.number for row in await _select(request, form) if row.received_at <= as_of]
    # Given no numbers, `clear` would delete every body.
    deleted = await request.ledger.refused.clear(numbers, None) if numbers else ()
    return request.redirect(form.back("/refused"), did=f"dismiss.{len(deleted)}")


ROUTES = [refused, download, confirm, dismiss]


async def _select(request: AdminRequest, values: Fields) -> list[RefusedRow]:
    """The body with the given `number` if it is still kept, or all bodies, which are few."""
    found = await request.ledger.reports.refused(number=values.number("number"), limit=END - 1)
    return found.items
