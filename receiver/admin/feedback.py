"""The line that tells an operator what came of a button.

A change redirects to the page that it came from, with `did=ACTION.COUNT`, and with `run=ID` if it
was meant for one run. That run is read again at each refresh, so the line never goes out of date.
"""

import re

from msgspec import Struct

from receiver.admin.requests import NUMBER, AnyRequest, context_of, run_id_field
from receiver.ledger.reports.rows import RunRow

_DID = re.compile(rf"(retry|discard|dismiss)\.({NUMBER})")


class Feedback(Struct, frozen=True, kw_only=True):
    action: str
    changed: int
    run: RunRow | None


async def read_feedback(request: AnyRequest) -> Feedback | None:
    did = _DID.fullmatch(request.query_params.get("did", ""))
    if did is None:
        return None
    run_id = run_id_field(request.query_params, "run")
    run = await context_of(request).ledger.reports.run(run_id) if run_id else None
    return Feedback(action=did[1], changed=int(did[2]), run=run)
