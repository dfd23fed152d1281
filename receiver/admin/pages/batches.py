"""Batches: their progress, their failed items, and a download of their results."""

from collections.abc import AsyncIterator

from litestar import Response, get
from litestar.exceptions import NotFoundException
from litestar.response import Stream

from receiver.admin.requests import PAGE_SIZE, AdminRequest
from receiver.batches import as_csv, read_results, results_of
from receiver.ledger.ledger import Ledger
from receiver.ledger.reports.rows import END, numbered_page
from receiver.ledger.sends.batches import BatchRow
from receiver.protocol.jsontext import dumps

_MOST_COUNTED = 100_000  # items of finished batches that the list counts by state


@get("/batches")
async def batches(request: AdminRequest) -> Response[str]:
    stored, before = request.ledger.batches, request.query.number("before")
    found = numbered_page(await stored.newest(before=before or END, limit=PAGE_SIZE + 1), PAGE_SIZE)
    progress, counted = {}, 0
    for row in found.items:
        counted += row.size if row.done_at else 0
        if not row.done_at or counted <= _MOST_COUNTED:
            progress[row.number] = await stored.progress(row)
    return await request.page("batches.html", page=found, progress=progress)


@get("/batches/{number:str}")
async def batch(request: AdminRequest) -> Response[str]:
    ledger, row = request.ledger, await _row(request)
    after = request.query.number("after") or 0
    failed = await ledger.batches.items(row, after=after, limit=PAGE_SIZE + 1, only_failed=True)
    return await request.page(
        "batch.html",
        progress=await ledger.batches.progress(row),
        failed=failed,
        results=await results_of(ledger, failed),
        after=after,
    )


@get(["/batches/{number:str}/csv", "/batches/{number:str}/jsonl"])
async def download(request: AdminRequest) -> Stream:
    wants_csv = request.scope["path"].endswith("/csv")
    return stream_results(request.ledger, await _row(request), wants_csv)


ROUTES = [batches, batch, download]


def stream_results(ledger: Ledger, row: BatchRow, wants_csv: bool) -> Stream:
    """What `receiver results` prints."""

    async def lines() -> AsyncIterator[str]:
        if wants_csv:
            yield "\ufeff"  # without which Excel does not read UTF-8
            async for line in as_csv(read_results(ledger, row)):
                yield line
        else:
            async for result in read_results(ledger, row):
                yield f"{dumps(result)}\n"

    name = f"batch-{row.number}.{'csv' if wants_csv else 'jsonl'}"
    return Stream(
        lines(),
        media_type="text/csv" if wants_csv else "application/jsonl",
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


async def _row(request: AdminRequest) -> BatchRow:
    number = request.path_number()
    found = await request.ledger.batches.newest(before=number + 1, limit=1)
    if not found or found[0].number != number:
        raise NotFoundException("There is no such batch. It may have been pruned.")
    return found[0]
