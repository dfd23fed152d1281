"""The handlers with their limits, pausing and resuming them, and the workers that run them."""

from litestar import Response, get, post
from litestar.exceptions import NotFoundException
from litestar.response import Redirect

from receiver.admin.requests import AnyRequest, back_field, context_of, field, page, redirect


@get("/handlers")
async def handlers(request: AnyRequest) -> Response[str]:
    context = context_of(request)
    return page(
        request,
        "handlers.html",
        handlers=await context.ledger.runs.handlers(),
        counts=(await context.ledger.reports.summary()).handlers,
        workers=context.workers and context.workers(),
    )


@post(["/handlers/pause", "/handlers/resume"])
async def pause_or_resume(request: AnyRequest) -> Redirect:
    ledger, form = context_of(request).ledger, await request.form()
    name = field(form, "handler") or ""
    if name not in {handler.name for handler in await ledger.runs.handlers()}:
        raise NotFoundException(f"There is no handler {name!r}.")
    if request.scope["path"] == "/handlers/pause":
        await ledger.manual.pause(name)
    else:
        await ledger.manual.resume(name)
    return redirect(request, back_field(form, "/handlers"))


ROUTES = [handlers, pause_or_resume]
