"""Refused bodies: writing one as a file to be mended, and deleting those that are dealt with."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from receiver.ledger.reports.rows import RefusedRow
from receiver.ledger.store import Store


class Refused(Store):
    async def clear(self, numbers: Collection[int], source: str | None) -> set[int]:
        """Delete those with these numbers, or all if none is given. Returns the numbers deleted."""
        name = "clear_refused_by_number" if numbers else "clear_refused"
        return set(
            await self._db.write(lambda tx: tx.values(name, numbers=list(numbers), source=source))
        )


def file_name(row: RefusedRow) -> str:
    # With the time, since another ledger's files may be in the same folder.
    return f"{row.number}-{int(row.received_at * 1000)}.json"


def body_text(body: bytes) -> str:
    r"""Bytes that are no text become \xNN. That is not JSON, so they still have to be mended."""
    return body.decode(json.detect_encoding(body), "backslashreplace")


def recording_file(row: RefusedRow, body: bytes) -> tuple[str, bytes]:
    """A file's name and content. The sender key is left out: it would be refused again."""
    text = body_text(body)
    origin = {"source": row.source} | ({} if row.ref is None else {"ref": row.ref})
    recording = origin | {"reason": row.reason, "headers": {}, "body": text}
    content = json.dumps(recording, indent=2)
    # An object is easier to mend than its escaped text, but only the text is sure to be whole.
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text, object_pairs_hook=_without_repeats), dict):
            content = json.dumps(recording | {"body": parsed}, indent=2, allow_nan=False)
    return file_name(row), f"{content}\n".encode()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found
