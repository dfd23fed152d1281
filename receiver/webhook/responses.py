"""The webhook's answers, as plain ASGI messages."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from receiver.errors import ReceiverError
from receiver.util.problem import PROBLEM_TYPE, problem_document

# Frameworks disagree on ASGI's types, and the webhook is mounted in any of them.
Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]

Headers = dict[bytes, bytes]  # with lower-case names

JSON = [(b"content-type", b"application/json")]
_PROBLEM = [(b"content-type", PROBLEM_TYPE.encode())]
_RETRY = [(b"retry-after", b"1")]
_FURTHER_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    408: [(b"connection", b"close")],
    409: _RETRY,
    415: [(b"accept-encoding", b"gzip")],
    429: _RETRY,
    503: _RETRY,
}

NOT_OPEN = "The receiver is not running."
CANNOT_COMMIT = "The ledger cannot commit."
# Our own server adds this key to the scope once the whole body has arrived.
BODY_ARRIVED = "receiver.body_arrived"


class HttpResponse(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class HttpError(ReceiverError):
    """Ends a request with a problem document. The sender reads `detail`; `cause` is only logged."""

    def __init__(self, status: int, detail: str, *, cause: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.cause = cause


def problem(status: int, detail: str) -> HttpResponse:
    headers = _PROBLEM + _FURTHER_HEADERS.get(status, [])
    return HttpResponse(status, headers, problem_document(status, detail))
