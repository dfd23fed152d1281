"""Reading a send and the agent's answer to it, and writing the calls and answers of a repeat."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

from msgspec import Struct

from receiver.client import errors, messages
from receiver.client.bindings import read_result
from receiver.client.model import Route
from receiver.errors import InvalidPayload
from receiver.guard.asgi import (
    UNCOMPRESSED,
    Answer,
    Scope,
    Send,
    header,
    respond,
    start_of,
    with_headers,
)
from receiver.guard.keys import Digests, Outcome
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.digest import digest
from receiver.protocol.events import Event, MessageEvent, Snapshot
from receiver.protocol.model import QUESTIONS, TERMINAL, Json, present

SEND_PATH = re.compile(r"/message:(send|stream)/?\Z")
# For each JSON-RPC method: whether it is of A2A 0.3, and whether it streams.
SEND_METHODS = {
    "SendMessage": (False, False),
    "SendStreamingMessage": (False, True),
    "message/send": (True, False),
    "message/stream": (True, True),
}
# Segments that tell the endpoints of one agent apart, as in /a2a/jsonrpc and /a2a/rest/v1.
_BINDING_SEGMENTS = ("", "v1", "rest", "http", "json", "rpc", "jsonrpc", "json-rpc")
_PROTOBUF_0_3 = Route(url="", binding="HTTP+JSON", version="0.3")


class Form(Struct, frozen=True, kw_only=True):
    """How a request wants to be answered."""

    is_rpc: bool = False
    rpc_id: Any = None
    is_0_3: bool = False
    streams: bool = False

    def encode(self, kind: str, value: Json) -> bytes:
        """A body or an event. `kind` is its name in A2A 1.0, such as "statusUpdate"."""
        result: Json = {kind: value}
        if self.is_rpc and self.is_0_3:
            result = value | {"kind": kind.replace("Update", "-update")}
        if self.is_rpc:
            result = {"jsonrpc": "2.0", "id": self.rpc_id, "result": result}
        text = jsontext.dumps(result)
        return (f"data: {text}\n\n" if self.streams else text).encode()

    def message(self, message: Json) -> Json:
        """An agent's message of A2A 1.0 in this version."""
        if not self.is_0_3:
            return message
        if self.is_rpc:
            return messages.in_0_3_jsonrpc(message) | {"role": "agent"}
        return messages.in_0_3_protobuf(message)

    def changes(self, old: Json, new: Json) -> Iterator[bytes]:
        """The events that lead from one snapshot of a task to the next."""
        ids = present(taskId=new["id"], contextId=new.get("contextId"))
        known = {each.get("artifactId"): each for each in old.get("artifacts") or ()}
        for artifact in new.get("artifacts") or ():
            before = known.get(artifact.get("artifactId"), {})
            if artifact != before:
                had, parts = before.get("parts") or [], artifact.get("parts") or []
                append = 0 < len(had) < len(parts) and parts[: len(had)] == had
                chunk = artifact | {"parts": parts[len(had) :]} if append else artifact
                yield self.encode("artifactUpdate", ids | {"artifact": chunk, "append": append})
        if new["status"] != old["status"]:
            final = {"final": is_at_rest(new)} if self.is_0_3 else {}
            yield self.encode("statusUpdate", ids | {"status": new["status"]} | final)


class SendRequest(Struct, frozen=True, kw_only=True):
    scope: Scope
    form: Form
    key: str
    message_id: str
    content: Json  # the message without its id
    text: str
    tenant: str | None
    blocks: bool
    history_length: int | None

    def digests(self, caller: Any, credentials: Any) -> Digests:
        """Each covers the key, which is not stored, so none can be tested against a guess."""
        path = SEND_PATH.sub("", self.scope["path"]).split("/")
        agent = [each for each in [*path, self.tenant or ""] if each not in _BINDING_SEGMENTS]
        return Digests(
            key=digest(self.key, caller, agent),
            content=digest(self.key, self.content),
            credentials=digest(self.key, credentials),
            message=digest(self.key, self.message_id),
        )

    def get(self, task_id: str, *, with_history: int | None = None) -> tuple[Scope, bytes]:
        """The request for a task, with this send's credentials."""
        length = present(historyLength=with_history or self.history_length)
        if self.form.is_rpc:
            method = "tasks/get" if self.form.is_0_3 else "GetTask"
            return self._rpc(self.scope, method, {"id": task_id} | length)
        return self._rest(self.scope, ["tasks", task_id], length)

    def list(self, params: Json) -> tuple[Scope, bytes]:
        """The request for a page of tasks. Only A2A 1.0 has it, but an agent may speak both."""
        scope = with_headers(self.scope, {b"a2a-version": b"1.0"})
        if self.form.is_rpc:
            return self._rpc(scope, "ListTasks", params)
        return self._rest(scope, ["tasks"], params, up=2 if self.form.is_0_3 else 1)

    def _rpc(self, scope: Scope, method: str, params: Json) -> tuple[Scope, bytes]:
        params = params | present(tenant=self.tenant)
        call = {"jsonrpc": "2.0", "id": self.form.rpc_id, "method": method, "params": params}
        body = jsontext.dumps(call).encode()
        headers = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
        return _derived(scope, headers), body

    def _rest(
        self, scope: Scope, segments: Sequence[str], params: Json, up: int = 1
    ) -> tuple[Scope, bytes]:
        raw_path = scope.get("raw_path") or quote(scope["path"]).encode()
        quoted = [quote(each, safe="", errors="replace").encode() for each in segments]
        query = [scope.get("query_string"), urlencode(params, errors="replace").encode()]
        return _derived(scope, {}) | {
            "method": "GET",
            "path": "/".join([*scope["path"].rstrip("/").split("/")[:-up], *segments]),
            "raw_path": b"/".join([*raw_path.rstrip(b"/").split(b"/")[:-up], *quoted]),
            "query_string": b"&".join(filter(None, query)),
        }, b""


def _derived(scope: Scope, headers: dict[bytes, bytes]) -> Scope:
    of_the_send = b"content-length content-encoding transfer-encoding expect idempotency-key"
    return with_headers(scope, headers | {b"accept": b"application/json"}, of_the_send.split())


def read_send(scope: Scope, document: Json) -> SendRequest | None:
    """None if it is no send, or has no key."""
    method, params = document.get("method"), document
    if isinstance(method, str) and method in SEND_METHODS:
        is_0_3, streams = SEND_METHODS[method]
        form = Form(is_rpc=True, rpc_id=document.get("id"), is_0_3=is_0_3, streams=streams)
        params = _object(document.get("params"))
    elif path := SEND_PATH.search(scope["path"]):
        is_0_3 = scope["path"][: path.start()].endswith("/v1")
        is_0_3 &= not header(scope, b"a2a-version").startswith("1")
        form = Form(is_0_3=is_0_3, streams=path[1] == "stream")
    else:
        return None
    # The protobuf of 0.3 also calls the message `request`.
    message = _object(params.get("message") or params.get("request"))
    message_id = message.get("messageId") or message.get("message_id") or ""
    key = header(scope, b"idempotency-key").strip(' "') or message_id
    if not (message and key and isinstance(message_id, str)):
        return None
    options = _object(params.get("configuration"))
    if form.is_0_3:  # in protobuf, a flag that is left out is false
        blocks = options.get("blocking", form.is_rpc or "configuration" not in params) is not False
    else:
        blocks = not options.get("returnImmediately", options.get("return_immediately"))
    length = options.get("historyLength", options.get("history_length"))
    tenant = params.get("tenant") if form.is_rpc else None
    # One spelling for all bindings and versions. What we cannot decode, the agent still may.
    event = _decode(form, {"message": message})
    decoded = event.message if isinstance(event, MessageEvent) else None
    content = decoded.to_dict() if decoded else message
    return SendRequest(
        scope=with_headers(scope, UNCOMPRESSED),
        form=form,
        key=key,
        message_id=message_id,
        content={name: content[name] for name in content.keys() - {"messageId", "message_id"}},
        text=decoded.text if decoded else "",
        tenant=tenant if isinstance(tenant, str) and tenant else None,
        blocks=blocks,
        history_length=length if type(length) is int else None,
    )


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _decode(form: Form, result: Any) -> Event | None:
    if form.is_0_3 and not form.is_rpc:
        result = read_result(_PROTOBUF_0_3, result)
    with suppress(InvalidPayload):
        return decode_value(result)
    return None


class Reply(Struct, frozen=True):
    """What an answer of the agent says."""

    status: int
    result: Any = None  # None after an error, and for what cannot be read
    code: int | None = None

    @property
    def is_unauthenticated(self) -> bool:
        return self.status == 401 or self.code == errors.UNAUTHENTICATED

    @property
    def is_forbidden(self) -> bool:
        """A redirect counts too, since it may lead to a page for signing in."""
        return self.status == 403 or self.code == errors.FORBIDDEN or 300 <= self.status < 400

    @property
    def is_outage(self) -> bool:
        return self.status in (408, 429, 502, 503, 504)


def read_reply(form: Form, answer: Answer) -> Reply:
    document = answer.document()
    fields = _object(document)
    # In a stream of HTTP+JSON, an error may come without a wrapper.
    is_error = "id" not in fields or form.is_rpc
    is_error = is_error and bool(fields.get("error") or ("code" in fields and not form.is_rpc))
    if answer.status >= 300 or is_error:
        code, _ = errors.read_error(document, answer.status)
        if code and 400 <= code < 600:  # a status inside a stream, whose own is 200
            return Reply(code, code=errors.read_error(document, code)[0])
        return Reply(answer.status, code=code)
    return Reply(answer.status, fields.get("result") if form.is_rpc else document)


def outcome_of(form: Form, answer: Answer) -> Outcome:
    """What the agent's answer to a send proves."""
    reply = read_reply(form, answer)
    if reply.result is not None:
        event = _decode(form, reply.result)
        if isinstance(event, MessageEvent):
            return Outcome("answered", answer=jsontext.dumps(event.message.to_dict()))
        if event is not None:
            return Outcome("answered", task_id=event.task_id)
        return Outcome("unknown")
    if not errors.may_have_started(reply.code, reply.status):
        return Outcome("refused")
    is_agents_own = reply.status == 500 or (reply.code is not None and reply.status < 500)
    return Outcome("failed" if is_agents_own else "unknown")


def snapshot(task: Any) -> Snapshot | None:
    event = _decode(Form(), {"task": task})
    return event if isinstance(event, Snapshot) else None


def is_at_rest(task: Json) -> bool:
    """Whether a blocking send, or a stream, ends in this state."""
    decoded = snapshot({"id": task["id"], "status": task["status"]})
    return decoded is not None and decoded.status.state in TERMINAL | QUESTIONS


async def refuse(send: Send, form: Form, status: int, words: str) -> None:
    """A2A has no codes for the guard's errors, so the code repeats the HTTP status."""
    document: Json = {"error": {"code": status, "message": words}}
    if form.is_rpc:
        document = {"jsonrpc": "2.0", "id": form.rpc_id} | document
    retry = {b"retry-after": b"1"} if status in (409, 503) else {}
    await respond(send, with_headers(start_of(status), retry), jsontext.dumps(document).encode())
