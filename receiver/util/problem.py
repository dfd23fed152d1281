"""RFC 9457 problem documents, the body of every HTTP error."""

import json
from http import HTTPStatus

PROBLEM_TYPE = "application/problem+json"


def problem_document(status: int, detail: str, **members: object) -> bytes:
    """ASCII, so that any text in `detail` can be sent."""
    title = HTTPStatus(status).phrase
    document = {"type": "about:blank", "title": title, "status": status, "detail": detail}
    return json.dumps(document | members, separators=(",", ":")).encode()
