"""Answering a repeat from what the agent shows to that repeat's own credentials."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any

from receiver.guard.asgi import (
    Answer,
    App,
    Receive,
    Scope,
    Send,
    never,
    replaying,
    request_body,
    respond,
    start_of,
)
from receiver.guard.keys import Try
from receiver.guard.sends import Reply, SendRequest, is_at_rest, read_reply, snapshot
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.digest import digest
from receiver.protocol.model import Json, present

_LONGEST_PAUSE = 1.0  # between two looks at a task whose caller waits
_CLOCK_SKEW = 60.0  # by which the agent's clock may be behind
_WHOLE_HISTORY = 2**31 - 1
_MAX_PAGES = 1000


class Refused(Exception):
    """Ends a request with an error of the guard."""

    def __init__(self, status: int, words: str) -> None:
        self.status, self.words = status, words


class TurnedAway(Exception):
    """Ends a request with the error that the agent gave to its credentials."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class Reads:
    """The guard's own calls to the agent for one send. They start no work."""

    def __init__(self, app: App, request: SendRequest) -> None:
        self._app = app
        self._request = request

    async def check_credentials(self, *, strictly: bool) -> None:
        """Raise unless the agent accepts them, which it shows when asked for a made-up task.

        Some agents answer 403 for any task that is not the caller's, so that counts only
        `strictly`.
        """
        answer, reply = await self._call(*self._request.get(str(uuid.uuid4())))
        if strictly and reply.is_forbidden:
            raise TurnedAway(answer)

    async def task(self, task_id: str) -> Json:
        task = (await self._call(*self._request.get(task_id)))[1].result
        if isinstance(task, dict) and task.get("id") == task_id and task.get("status"):
            return task
        await self.check_credentials(strictly=True)  # whose error cannot name the task
        raise Refused(409, "This send has a task, which the agent does not give or has lost.")

    async def tasks_with_message(self, held: Try) -> AsyncGenerator[str, None]:
        """The ids of the tasks that have this try's message in their history."""
        key, text = self._request.key, self._request.text
        async with aclosing(self._candidates(held)) as tasks:
            async for task in tasks:
                if (found := snapshot(task)) and any(
                    each.id and digest(key, each.id) == held.message and text in each.text
                    for each in found.history
                ):
                    yield found.task_id

    async def _candidates(self, held: Try) -> AsyncGenerator[Any, None]:
        request = self._request
        task_id, context_id = request.content.get("taskId"), request.content.get("contextId")
        since = datetime.fromtimestamp(held.taken_at - _CLOCK_SKEW, UTC)
        narrowed = present(
            contextId=context_id,
            statusTimestampAfter=f"{since:%Y-%m-%dT%H:%M:%SZ}",
            historyLength=_WHOLE_HISTORY,
            pageSize=100,
        )
        # Some agents give no history unless they are asked, and some refuse a long one.
        if isinstance(task_id, str):
            for length in (_WHOLE_HISTORY, 10):
                yield (await self._call(*request.get(task_id, with_history=length)))[1].result
            return
        for params in (narrowed, {"historyLength": 10}):
            for _ in range(_MAX_PAGES):
                page = (await self._call(*request.list(params)))[1].result
                if not isinstance(page, dict):
                    break
                for task in page.get("tasks") or ():
                    yield task
                if not page.get("nextPageToken"):
                    return
                params = params | {"pageToken": page["nextPageToken"]}

    async def _call(self, scope: Scope, body: bytes) -> tuple[Answer, Reply]:
        answer = Answer()
        try:
            await self._app(scope, replaying(request_body(body), never), answer.add)
        except Exception as error:  # its text may quote the request
            log.warning("guard.read_failed", error=type(error).__name__)
        reply = read_reply(self._request.form, answer)
        if reply.is_unauthenticated:
            raise TurnedAway(answer)
        if reply.is_outage:
            raise Refused(503, f"The guard could not read from the agent: HTTP {reply.status}.")
        return answer, reply

    async def answer_with_task(self, task: Json, receive: Receive, send: Send) -> None:
        """A blocking or streamed repeat follows the task by polling, which every agent allows."""
        form = self._request.form
        if form.streams:
            await send(start_of(200, b"text/event-stream"))
            await _write(send, form.encode("task", task))
            with suppress(Refused, TurnedAway):  # the stream ends early, as any stream may
                async for later in self._later(task, receive):
                    await _write(send, b"".join(form.changes(task, later)) or b":\n")
                    task = later
            return await send({"type": "http.response.body", "body": b""})
        if self._request.blocks:
            async for later in self._later(task, receive):
                task = later
        await respond(send, start_of(200), form.encode("task", task))

    async def answer_with_message(self, kept: str, send: Send) -> None:
        form = self._request.form
        start = start_of(200, b"text/event-stream") if form.streams else start_of(200)
        await respond(send, start, form.encode("message", form.message(jsontext.parse(kept))))

    async def _later(self, task: Json, receive: Receive) -> AsyncIterator[Json]:
        """Snapshots until the task is at rest, or the caller has hung up."""
        pause, hang_up = 0.05, asyncio.ensure_future(receive())
        try:
            while not is_at_rest(task):
                await asyncio.wait([hang_up], timeout=pause)
                if hang_up.done():
                    return
                yield (task := await self.task(task["id"]))
                pause = min(pause * 1.5, _LONGEST_PAUSE)
        finally:
            hang_up.cancel()


async def _write(send: Send, piece: bytes) -> None:
    await send({"type": "http.response.body", "body": piece, "more_body": True})
