"""How a call to an agent fails, and what each failure proves."""

import html
import re
from typing import Any

from receiver.errors import AgentError
from receiver.protocol import jsontext

TASK_NOT_FOUND = -32001
TASK_NOT_CANCELABLE = -32002
PUSH_NOT_SUPPORTED = -32003
UNSUPPORTED = -32004
CONTENT_NOT_SUPPORTED = -32005
EXTENSION_REQUIRED = -32008
WRONG_VERSION = -32009
UNAUTHENTICATED = -31401  # the Go SDK's, which come with HTTP 200
FORBIDDEN = -31403
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

_NOT_NOW = (401, 403, 408, 429, 503)  # statuses after which the same call may work
_NOT_STARTED = (
    *(PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, TASK_NOT_FOUND),
    *(TASK_NOT_CANCELABLE, PUSH_NOT_SUPPORTED, UNSUPPORTED, CONTENT_NOT_SUPPORTED),
    *(EXTENSION_REQUIRED, WRONG_VERSION, UNAUTHENTICATED, FORBIDDEN),
)

# HTTP+JSON names the error in place of giving its code.
_CODE_BY_REASON = {
    "TASK_NOT_FOUND": TASK_NOT_FOUND,
    "TASK_NOT_CANCELABLE": TASK_NOT_CANCELABLE,
    "PUSH_NOTIFICATION_NOT_SUPPORTED": PUSH_NOT_SUPPORTED,
    "UNSUPPORTED_OPERATION": UNSUPPORTED,
    "CONTENT_TYPE_NOT_SUPPORTED": CONTENT_NOT_SUPPORTED,
    "VERSION_NOT_SUPPORTED": WRONG_VERSION,
    "INVALID_REQUEST": INVALID_REQUEST,
    "METHOD_NOT_FOUND": METHOD_NOT_FOUND,
    "INVALID_PARAMS": INVALID_PARAMS,
    "EXTENSION_SUPPORT_REQUIRED": EXTENSION_REQUIRED,
    "INTERNAL_ERROR": INTERNAL_ERROR,
}
_EXPLANATIONS = (
    *("message", "msg", "title", "detail", "reason"),
    *("error", "errors", "errorMessage", "error_description", "data"),
)
_ENVELOPE = ("code", "details", "id", "jsonrpc", "status")
_MARKUP = re.compile(r"<(script|style)\b.*?(</\1|$)[^<>]*>?|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_ABOUT_A_TASK = re.compile(r"\btask\b", re.IGNORECASE)
_ABOUT_PUSH = re.compile("push|webhook|notification|callback", re.IGNORECASE)


class AgentUnreachable(AgentError):
    """No connection or no credential could be had, or the connection broke."""


class AgentSilent(AgentUnreachable):
    """The agent took the call, and has not answered in time."""


class AnswerTooLarge(AgentError):
    """The answer, or one event of it, has more than `max_body_bytes`."""


class Refusal(AgentError):
    """The agent, or a gateway before it, answered with an error."""

    status: int

    def __init__(
        self,
        message: str,
        *,
        code: int | None = None,
        status: int = 200,
        retry_after: float | None = None,
        words: str = "",
    ) -> None:
        lost = may_have_started(code, status)
        super().__init__(message, code=code, status=status, retry_after=retry_after, lost=lost)
        self.words = words  # its explanation

    @property
    def is_wrong_route(self) -> bool:
        """Whether the URL, version or method was wrong, so that nothing was started."""
        if self.code is None:
            return self.status in (301, 302, 307, 308, 404, 405, 410, 415, 501)
        return self.code in (METHOD_NOT_FOUND, WRONG_VERSION) and not is_temporary(self)

    @property
    def is_unknown_call(self) -> bool:
        return self.is_wrong_route or self.code == UNSUPPORTED

    @property
    def is_about_credentials(self) -> bool:
        return self.status in (401, 403) or self.code in (UNAUTHENTICATED, FORBIDDEN)

    @property
    def is_invalid_call(self) -> bool:
        """Whether the request was turned down for its form or content, before any work."""
        if self.code is None:
            return self.status in (400, 422, 501)
        invalid = (PARSE_ERROR, INVALID_PARAMS, INVALID_REQUEST, UNSUPPORTED, PUSH_NOT_SUPPORTED)
        return self.code in invalid and not is_temporary(self)

    @property
    def is_about_push(self) -> bool:
        named = self.is_invalid_call and bool(_ABOUT_PUSH.search(self.words))
        return named or self.code == PUSH_NOT_SUPPORTED

    @property
    def rules_out_streams(self) -> bool:
        if self.code == UNSUPPORTED:  # which may also mean that the task has ended
            return "stream" in self.words.lower()
        return self.code == METHOD_NOT_FOUND or (self.code is None and self.status in (405, 501))


class CannotFetch(Refusal):
    """No route to the agent knows the call that gets a task."""


def may_have_started(code: int | None, status: int) -> bool:
    """Whether the agent may have acted on a call that was answered with this error."""
    if status in (*_NOT_NOW, 409) or code in _NOT_STARTED:
        return False
    # Some gateways report the agent's internal error with a 4xx.
    return code == INTERNAL_ERROR or not (300 <= status < 500 or status == 501)


def is_temporary(error: AgentError) -> bool:
    """Whether nothing was started, and the same call may work later."""
    if isinstance(error, Refusal):
        return error.status in _NOT_NOW or error.code in (UNAUTHENTICATED, FORBIDDEN)
    return not error.lost and error.status is None


def is_from_agent(error: AgentError) -> bool:
    """Whether there was an answer, other than those that a proxy gives while its agent is down."""
    return error.status is not None and error.status != 408 and error.status < 502


def is_error(document: Any) -> bool:
    """Whether a body that came with a status of success is an error."""
    if not isinstance(document, dict) or isinstance(document.get("status"), dict):
        return False
    # In a stream of HTTP+JSON, an error may come without a wrapper.
    return bool(document.get("error")) or ("code" in document and "result" not in document)


def advice(code: int | None, status: int) -> str:
    """A sentence that follows an agent's words, where a setting is the likely cause."""
    if status in (401, 403) or code in (UNAUTHENTICATED, FORBIDDEN):
        return ". Check agent_headers, agent_oauth, agent_credentials and agent_cert"
    if code == EXTENSION_REQUIRED:
        return ". `receiver agents` shows what agent_extensions needs"
    if code is None and status in (404, 405):
        return ". `agent` must be its base URL, or the exact URL of its card or endpoint"
    return ""


def read_error(document: Any, status: int) -> tuple[int | None, str]:
    """The A2A error code of an error body, if it has one, and its explanation."""
    if not isinstance(document, dict):
        return None, _plain(_as_text(document)) if status >= 300 or type(document) is str else ""
    error = document["error"] if isinstance(document.get("error"), dict) else document
    details = error.get("details")
    details = [each for each in details if isinstance(each, dict)] if type(details) is list else []

    found = [error.get(name) for name in _EXPLANATIONS]
    found += [each.get("fieldViolations") for each in details]
    words = ": ".join(dict.fromkeys(filter(None, map(_as_text, found))))

    if not words and (status >= 300 or error is not document):
        words = _as_text({name: each for name, each in error.items() if name not in _ENVELOPE})

    code = error.get("code")
    if isinstance(code, str) and re.fullmatch(r"-\d{5}", code):
        code = int(code)
    # Beside an HTTP error status, a positive code only repeats that status.
    if type(code) is int and (code < 0 or status < 300):
        return code, words
    for each in details:
        if named := _CODE_BY_REASON.get(str(each.get("reason"))):
            return named, words
    return (TASK_NOT_FOUND if status == 404 and _ABOUT_A_TASK.search(words) else None), words


def _plain(text: str) -> str:
    """Text, or what a reader would see of a page."""
    if text.lstrip().startswith("<"):
        text = " ".join(html.unescape(_MARKUP.sub(" ", text)).split())
    return text.strip()


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    kept = _without_echoes(value)
    return jsontext.dumps(kept) if kept else ""


def _without_echoes(value: Any) -> Any:
    """Drop the `input` in which a validator quotes the request, and mere type tags."""
    if isinstance(value, dict):
        if str(value.get("@type")).endswith("ErrorInfo"):
            return _without_echoes(value.get("metadata"))
        return {name: _without_echoes(item) for name, item in value.items() if name != "input"}
    if isinstance(value, list):
        return [kept for item in value if (kept := _without_echoes(item))]
    return value
