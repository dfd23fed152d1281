"""Answering a repeat from what the agent shows to that repeat's own credentials."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from receiver.client import errors, messages
from receiver.client.bindings import build_request
from receiver.client.model import PAGE_SIZE, SHORT_HISTORY, WHOLE_HISTORY, Call
from receiver.guard import asgi
from receiver.guard.asgi import Answer, App, Receive, Refused, Scope, Send
from receiver.guard.keys import Try
from receiver.guard.sends import SendRequest, decoded
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.digest import digest
from receiver.protocol.events import Snapshot
from receiver.protocol.model import QUESTIONS, TERMINAL, Json, present

_LONGEST_PAUSE = 1.0  # between two looks at a task whose caller waits
_CLOCK_SKEW = 60.0  # by which the agent's clock may be behind
_MAX_PAGES = 1000
_OF_THE_SEND = b"content-type content-encoding transfer-encoding expect idempotency-key".split()


class Reads:
    """The guard's own calls to the agent for one send. They start no work, and raise `Refused`."""

    def __init__(self, app: App, request: SendRequest) -> None:
        self._app = app
        self._request = request

    async def check_credentials(self, *, strictly: bool) -> None:
        """Raise unless the agent accepts them, which it shows when asked for a made-up task.

        Some agents answer 403 for any task that is not the caller's, so that counts only
        `strictly`.
        """
        await self._call(Call(verb="get", task_id=str(uuid.uuid4())), strictly=strictly)

    async def task(self, task_id: str) -> Json:
        options = present(historyLength=self._request.history_length)
        task = await self._call(Call(verb="get", task_id=task_id, options=options))
        if task.get("id") == task_id and task.get("status"):
            return task
        await self.check_credentials(strictly=True)  # whose error cannot name the task
        raise Refused(409, "This send has a task, which the agent does not give or has lost.")

    async def tasks_with_message(self, held: Try) -> AsyncGenerator[str, None]:
        """The ids of the tasks that have this try's message in their history."""
        key, text = self._request.key, self._request.text
        async with aclosing(self._candidates(held)) as tasks:
            async for task in tasks:
                if isinstance(found := decoded({"task": task}), Snapshot) and any(
                    each.id and digest(key, each.id) == held.message and text in each.text
                    for each in found.history
                ):
                    yield found.task_id

    async def _candidates(self, held: Try) -> AsyncGenerator[Any, None]:
        """Some agents give no history unless they are asked, and some refuse a long one."""
        whole, short = {"historyLength": WHOLE_HISTORY}, {"historyLength": SHORT_HISTORY}
        if isinstance(task_id := self._request.content.get("taskId"), str):
            for length in (whole, short):
                yield await self._call(Call(verb="get", task_id=task_id, options=length))
            return
        since = datetime.fromtimestamp(held.taken_at - _CLOCK_SKEW, UTC)
        narrowed = present(
            contextId=self._request.content.get("contextId"),
            statusTimestampAfter=f"{since:%Y-%m-%dT%H:%M:%SZ}",
            pageSize=PAGE_SIZE,
        )
        for options in (narrowed | whole, short):
            for _ in range(_MAX_PAGES):
                if not (page := await self._call(Call(verb="list", options=options))):
                    break
                for task in page.get("tasks") or ():
                    yield task
                if not page.get("nextPageToken"):
                    return
                options = options | {"pageToken": page["nextPageToken"]}

    async def _call(self, call: Call, *, strictly: bool = False) -> Json:
        """The result. It is empty if the agent does not know the task or the call."""
        answer = Answer()
        try:
            scope, body = self._as_asgi(call)
            await self._app(scope, asgi.receiving(body), answer.add)
        except Exception as error:  # its text may quote the request
            log.warning("guard.read_failed", error=type(error).__name__)
        try:
            return result if isinstance(result := self._request.result_of(answer), dict) else {}
        except errors.Refusal as error:
            status = error.status
            # A redirect counts too, since it may lead to a page for signing in.
            is_forbidden = error.is_about_credentials or 300 <= status < 400
            if status == 401 or error.code == errors.UNAUTHENTICATED or (strictly and is_forbidden):
                raise Refused(status, answer) from None
            if status in (408, 429, 502, 503, 504):
                raise Refused(503, f"The guard could not read from the agent: {status}.") from None
            return {}

    def _as_asgi(self, call: Call) -> tuple[Scope, bytes]:
        """The send's own scope, which has its credentials, with the call in place of the send."""
        scope, route = self._request.scope, self._request.route
        # Only A2A 1.0 lists, but an agent may speak both versions.
        version = "1.0" if call.verb == "list" else route.version
        built = build_request(replace(route, version=version), call, ())
        body = jsontext.dumps(built.body | self._request.envelope).encode() if built.body else b""
        headers = built.headers | {"content-length": str(len(body))}
        encoded = {name.encode(): value.encode() for name, value in headers.items()}
        scope = asgi.with_headers(scope, encoded, _OF_THE_SEND) | {"method": built.method}
        if route.binding == "HTTP+JSON":
            ending, _, query = built.url.raw_path.partition(b"?")
            dropped = 2 if route.version == "0.3" else 1  # "/v1/message:send" or "/message:send"
            raw_path = scope.get("raw_path") or scope["path"].encode()
            scope["raw_path"] = raw_path.rstrip(b"/").rsplit(b"/", dropped)[0] + ending
            scope["path"] = scope["path"].rstrip("/").rsplit("/", dropped)[0] + unquote(ending)
            scope["query_string"] = b"&".join(filter(None, [scope.get("query_string"), query]))
        return scope, body

    async def follow(self, task: Json, receive: Receive) -> AsyncIterator[Json]:
        """Poll, which every agent allows, until the task is at rest or the caller hangs up."""
        pause, hang_up = 0.05, asyncio.ensure_future(receive())
        try:
            while not _is_at_rest(task):
                await asyncio.wait([hang_up], timeout=pause)
                if hang_up.done():
                    return
                yield (task := await self.task(task["id"]))
                pause = min(pause * 1.5, _LONGEST_PAUSE)
        finally:
            hang_up.cancel()


async def answer_with_task(
    request: SendRequest, reads: Reads, task_id: str, receive: Receive, send: Send
) -> None:
    task = await reads.task(task_id)
    if not request.streams:
        if request.blocks:
            async for later in reads.follow(task, receive):
                task = later
        return await asgi.respond(send, asgi.start_of(200), _encode(request, "task", task))
    await send(asgi.start_of(200, streams=True))
    await send(asgi.piece(_encode(request, "task", task)))
    with suppress(Refused):  # the stream ends early, as any stream may
        async for later in reads.follow(task, receive):
            await send(asgi.piece(b"".join(_changes(request, task, later)) or b":\n"))
            task = later
    await send(asgi.piece(b"", more=False))


async def answer_with_message(request: SendRequest, kept: str, send: Send) -> None:
    message = jsontext.parse(kept)
    if request.route.version == "0.3" and request.envelope:
        message = messages.in_0_3_jsonrpc(message) | {"role": "agent"}
    elif request.route.version == "0.3":
        message = messages.in_0_3_protobuf(message)
    start = asgi.start_of(200, streams=request.streams)
    await asgi.respond(send, start, _encode(request, "message", message))


def _encode(request: SendRequest, kind: str, value: Json) -> bytes:
    """A body or an event. `kind` is its name in A2A 1.0, such as "statusUpdate"."""
    result: Json = {kind: value}
    if request.envelope and request.route.version == "0.3":
        result = value | {"kind": kind.replace("Update", "-update")}
    text = jsontext.dumps(request.envelope | {"result": result} if request.envelope else result)
    return (f"data: {text}\n\n" if request.streams else text).encode()


def _changes(request: SendRequest, old: Json, new: Json) -> Iterator[bytes]:
    """The events that lead from one snapshot of a task to the next."""
    ids = present(taskId=new["id"], contextId=new.get("contextId"))
    known = {each.get("artifactId"): each for each in old.get("artifacts") or ()}
    for artifact in new.get("artifacts") or ():
        before = known.get(artifact.get("artifactId"), {})
        if artifact != before:
            had, parts = before.get("parts") or [], artifact.get("parts") or []
            append = 0 < len(had) < len(parts) and parts[: len(had)] == had
            chunk = artifact | {"parts": parts[len(had) :]} if append else artifact
            yield _encode(request, "artifactUpdate", ids | {"artifact": chunk, "append": append})
    if new["status"] != old["status"]:
        final = {"final": _is_at_rest(new)} if request.route.version == "0.3" else {}
        yield _encode(request, "statusUpdate", ids | {"status": new["status"]} | final)


def _is_at_rest(task: Json) -> bool:
    """Whether a blocking send, or a stream, ends in this state."""
    found = decoded({"task": {"id": task["id"], "status": task["status"]}})
    return isinstance(found, Snapshot) and found.status.state in TERMINAL | QUESTIONS
