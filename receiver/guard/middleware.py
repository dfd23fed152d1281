"""The guard itself: which requests it looks at, and what each state of a key leads to."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from contextlib import aclosing
from datetime import timedelta
from typing import Any, ClassVar

from receiver.client.caller import caller_of, credentials_of
from receiver.errors import LedgerUnavailable, SetupError
from receiver.guard import asgi, card
from receiver.guard.asgi import Answer, App, Event, Receive, Refused, Scope, Send, replaying
from receiver.guard.keys import Digests, Keys, Outcome, State, Try
from receiver.guard.repeats import Reads, answer_with_message, answer_with_task
from receiver.guard.sends import SendRequest, read_send
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.digest import digest
from receiver.settings import values
from receiver.util.background import cancel_and_wait
from receiver.util.bounded_read import TooLarge

SHORT_WAIT = 3.0  # seconds that a repeat waits for the first try's task
_MAX_ACCEPTED = 10_000
# Saves parsing most calls: part of a method's name, an escape that could hide it, or gzip's mark.
_MAY_MATTER = re.compile(rb"essage|Card|\\u|\x1f")

_OTHER_CONTENT = "This key was used before, with other content. Use a new key."
_NO_STORE = "The guard cannot reach its keys."
_NOT_YET = "The first try with this key has no task yet. Repeat the send later."
_UNKNOWN = (
    "The answer to the first try with this key was lost, and the agent lists no task for it. Its "
    "work may be going on, so it is not started again. To start it regardless, use a new key."
)
_OTHER_CREDENTIALS = (
    "This key was answered with a message, which is given only to the credentials that sent it."
)


class Guard:
    """ASGI middleware that makes an A2A agent recognise a repeated send.

    Args:
        app: The agent's ASGI app.
        ledger: Where the keys are kept: a SQLite file, or a `postgresql://` URL for replicas.
        keep: How long a key is kept, in seconds or as a period such as "12h".
        caller: Takes a request's ASGI scope, and returns a text that names its caller. By default
            that is the issuer and subject of a bearer JWT, or else the request's credentials.
    """

    _IF_LOST: ClassVar[State] = "failed"  # without an answer, since the agent dies with us

    def __init__(
        self,
        app: App,
        *,
        ledger: str | os.PathLike[str] = "guard.db",
        keep: str | float | timedelta = "7d",
        caller: Callable[[Any], str | bytes | None] | None = None,
    ) -> None:
        self.app = app
        seconds = keep.total_seconds() if isinstance(keep, timedelta) else keep
        self._keep: float = _read("keep", values.positive_period, seconds)
        self._keys = Keys(_read("ledger", values.ledger, ledger), self._keep)
        self._caller = caller
        self._accepted: set[str] = set()  # digests of credentials that the agent has accepted
        self._tries: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "http" and scope["method"] == "POST":
            await self._post(scope, receive, send)
        elif scope.get("method") == "GET" and scope["path"].endswith(card.PATHS):
            await self._card(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def closing(event: Event) -> None:
            if event["type"] != "lifespan.startup.complete":
                await self._close()
            await send(event)

        try:
            await self._open()
        except SetupError as error:
            await receive()
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        await self.app(scope, receive, closing)

    async def _open(self) -> None:
        """Raises `SetupError`. An outage is no reason not to start."""
        try:
            await self._keys.open()
        except LedgerUnavailable as error:
            log.warning("guard.store_unavailable", error=str(error))

    async def _close(self) -> None:
        await cancel_and_wait(*self._tries)
        await self._keys.close()

    def _public_url(self, scope: Scope, url: str) -> str:
        return url

    async def _card(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, conditions = Answer(), (b"if-none-match", b"if-modified-since", b"range")
        events: list[Event] = []

        async def hold(event: Event) -> None:
            events.append(event)
            await answer.add(event)

        # A file's path in place of its content would hide the card.
        inner: Scope = asgi.with_headers(scope, asgi.UNCOMPRESSED, conditions) | {"extensions": {}}
        await self.app(inner, receive, hold)
        document = answer.document()
        is_rpc = scope["method"] == "POST" and isinstance(document, dict)
        found = document.get("result") if is_rpc else document
        if changed := card.guarded(found, self._keep, lambda url: self._public_url(scope, url)):
            body = jsontext.dumps(document | {"result": changed} if is_rpc else changed).encode()
            return await asgi.respond(send, asgi.with_headers(answer.start, {}, [b"etag"]), body)
        for event in events:
            await send(event)

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read a body that may be a send. Any other, such as an upload, is not held back."""
        events = [first := await receive()]
        is_whole = not first.get("more_body") and "message:" not in scope["path"]
        if is_whole and not _MAY_MATTER.search(first.get("body", b"")):
            return await self.app(scope, replaying(events, receive), send)
        try:
            document = await asgi.read_json(scope, receive, events)
        except TooLarge as error:
            return await Refused(413, f"The guard refuses this request: {error}.").respond(send)
        if document and (request := read_send(scope, document)):
            await self._guard(request, events, receive, send)
        elif document and document.get("method") in card.METHODS:
            await self._card(scope, replaying(events, receive), send)
        else:
            await self.app(scope, replaying(events, receive), send)

    async def _guard(
        self, request: SendRequest, body: list[Event], receive: Receive, send: Send
    ) -> None:
        try:
            mine = await self._take_or_answer(request, receive, send)
        except Refused as refused:
            return await refused.respond(send, request.envelope)
        except (LedgerUnavailable, SetupError) as error:
            log.warning("guard.store_unavailable", error=str(error))
            return await Refused(503, _NO_STORE).respond(send, request.envelope)
        if mine:
            first = _FirstTry(self._keys, mine, request, receive, send)
            task = asyncio.create_task(first.run(self.app, body, self._IF_LOST))
            self._tries.add(task)
            task.add_done_callback(self._tries.discard)
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:  # as some servers do when the caller hangs up
                first.is_abandoned = True
                if first.is_settled.is_set():
                    task.cancel()
                raise

    async def _take_or_answer(
        self, request: SendRequest, receive: Receive, send: Send
    ) -> Try | None:
        """Take the key if the agent is to be called. Otherwise answer, or raise the answer."""
        reads = Reads(self.app, request)
        digests = await self._identify(request, reads)
        while True:
            held = await self._wait_for_first_try(digests, reads)
            if held and held.answer:
                if held.credentials != digests.credentials:
                    raise Refused(409, _OTHER_CREDENTIALS)
                await answer_with_message(request, held.answer, send)
                return None
            if held and (task_id := held.task_id or await self._find_task(held, request, reads)):
                await answer_with_task(request, reads, task_id, receive, send)
                return None
            if held and held.state == "unknown":
                log.warning("guard.outcome_unknown", key=held.key)
                raise Refused(409, _UNKNOWN)
            if mine := await self._keys.take(digests, replaces=held):
                return mine

    async def _find_task(self, held: Try, request: SendRequest, reads: Reads) -> str | None:
        """The task of a try that got no answer. Another key's may have the same message."""
        async with aclosing(reads.tasks_with_message(held)) as found:
            async for task_id in found:
                if "taskId" in request.content or not await self._keys.is_claimed(task_id, held):
                    await self._keys.settle(held, Outcome("answered", task_id))
                    return task_id
        return None

    async def _wait_for_first_try(self, digests: Digests, reads: Reads) -> Try | None:
        """The try that holds the key, once it has ended. Raises for other content, or if late."""
        give_up_at, pause, is_checked = time.monotonic() + SHORT_WAIT, 0.005, False
        while held := await self._keys.find(digests.key, self._IF_LOST):
            is_own, has_ended = held.credentials == digests.credentials, held.state != "calling"
            if held.task_id and held.content == digests.content:
                break  # the fetch of the task checks the credentials
            if not is_checked:
                await reads.check_credentials(strictly=not is_own)
                is_checked = True
            # Until it has ended, the agent may yet turn away a try with other credentials.
            if held.content != digests.content and (has_ended or is_own):
                raise Refused(422, _OTHER_CONTENT)
            if has_ended:
                break
            if time.monotonic() >= give_up_at:
                raise Refused(409, _NOT_YET)
            await asyncio.sleep(pause := min(2 * pause, 0.2))
        return held

    async def _identify(self, request: SendRequest, reads: Reads) -> Digests:
        """Anyone can write a JWT with any subject. It may touch keys once the agent accepts it."""
        scope = request.scope
        named = asgi.headers_and_query(scope)
        credentials = credentials_of(named)
        caller = self._caller(scope) if self._caller else caller_of(named)
        caller = caller.decode("latin-1") if isinstance(caller, bytes) else caller
        if caller != credentials and (seen := digest(caller, credentials)) not in self._accepted:
            await reads.check_credentials(strictly=False)
            if len(self._accepted) >= _MAX_ACCEPTED:
                self._accepted.clear()
            self._accepted.add(seen)
        return request.digests(caller, credentials)


class _FirstTry:
    """Calls the agent, and records the outcome before the caller sees it."""

    def __init__(
        self, keys: Keys, mine: Try, request: SendRequest, receive: Receive, send: Send
    ) -> None:
        self.is_abandoned = False  # whether the server has cancelled the request
        self.is_settled = asyncio.Event()
        self._keys, self._mine, self._request = keys, mine, request
        self._receive, self._send = receive, send
        self._answer = Answer()
        self._unsent: list[Event] = []

    async def run(self, app: App, body: list[Event], if_lost: State) -> None:
        try:
            await app(self._request.scope, replaying(body, self._hang_up), self._pass_on)
        finally:
            if not self._answer.is_complete:
                await self._keys.settle(self._mine, Outcome(if_lost))

    async def _hang_up(self) -> Event:
        """The agent learns of a hang-up only once it has named the task."""
        await self.is_settled.wait()
        return {"type": "http.disconnect"} if self.is_abandoned else await self._receive()

    async def _pass_on(self, event: Event) -> None:
        self._unsent.append(event)
        if not self._answer.is_complete:
            await self._answer.add(event)
            if self._answer.is_complete:
                await self._keys.settle(self._mine, self._request.outcome_of(self._answer))
                self._answer.body.clear()
                self.is_settled.set()
            elif not self._answer.is_stream:
                return
        while self._unsent:
            event = self._unsent.pop(0)
            try:
                if not self.is_abandoned:
                    await self._send(event)
            except OSError:  # how newer servers report a hang-up
                if self._answer.is_complete:
                    raise


def _read(name: str, reader: values.Reader, value: object) -> Any:
    try:
        return reader(value)
    except ValueError as error:
        raise SetupError(f"{name} must be {error}") from None
