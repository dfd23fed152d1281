"""The A2A calls to one source's agent.

The SDK's client is not used: it drops `generation`, and calls whatever URL a card names.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Any

import httpx
from msgspec.structs import replace

from receiver.client import errors
from receiver.client.bindings import Request, build_request, read_result
from receiver.client.caller import caller_of
from receiver.client.connection import Connection, within
from receiver.client.discovery import Discovery, Memory
from receiver.client.errors import Refusal
from receiver.client.event_stream import is_event_stream
from receiver.client.model import Call, Page, Profile, Route
from receiver.errors import AgentError, InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.events import Event, Snapshot
from receiver.settings import Settings
from receiver.util import tracing
from receiver.util.clock import Clock
from receiver.util.masking import masked
from receiver.util.retry_after import seconds_to_wait

_MAX_WORDS = 500  # characters of an agent's explanation


class Answer:
    """An agent's answer: one result, or the first event of a stream that is still open."""

    def __init__(self, who: str, max_id_length: int) -> None:
        self.who = who  # the call and the source, for error messages
        self.is_stream = False
        self.result: Any = None
        self.later_results: AsyncIterator[Any]
        self._max_id_length = max_id_length

    @property
    def first(self) -> Event:
        return self.decode(self.result)

    async def next_event(self) -> Event | None:
        """None at the end of the stream. It waits without a limit."""
        async for result in self.later_results:
            return self.decode(result)
        return None

    def decode(self, result: Any) -> Event:
        try:
            return decode_value(result, max_id_length=self._max_id_length)
        except InvalidPayload as error:
            raise AgentError(f"{self.who} gave an invalid answer: {error}", lost=True) from None


class Client:
    def __init__(
        self,
        settings: Settings,
        source: str,
        clock: Clock,
        memory: Memory,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._settings = settings
        self._source = source
        self._clock = clock
        self._connection = Connection(settings, source, clock, transport)
        self._discovery = Discovery(settings, source, clock, memory, self._connection)

    @property
    def known(self) -> Profile | None:
        return self._discovery.known

    async def profile(self, account: str | None = None, fresh: bool = False) -> Profile:
        return await self._discovery.profile(fresh=fresh)

    async def learn(self, **facts: Any) -> None:
        await self._discovery.learn(**facts)

    async def identity(self, account: str | None) -> str:
        return caller_of(await self._connection.credentials.headers())

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def fetch_task(self, call: Call) -> Snapshot:
        """Make a get or a cancel, which are answered with the task."""
        async with self.open(call) as answer:
            task = answer.first
        if not isinstance(task, Snapshot) or task.task_id != call.task_id:
            raise AgentError(f"{answer.who} answered with something other than that task")
        return task

    async def list_tasks(
        self,
        *,
        account: str | None = None,
        page_token: str | None = None,
        context_id: str | None = None,
        since: float | None = None,
        with_artifacts: bool,
    ) -> Page:
        """One page of the agent's tasks, without those that are not valid."""
        call = Call(verb="list", page_token=page_token, lists_artifacts=with_artifacts)
        async with self.open(call) as answer:
            page = answer.result
        if not isinstance(page, dict) or not isinstance(page.get("tasks", []), list):
            raise AgentError(f"{answer.who} answered with something other than a list of tasks")
        tasks = []
        for task in page.get("tasks", []):
            with suppress(AgentError):
                tasks.append(answer.decode({"task": task}))
        token = page.get("nextPageToken")
        return Page(
            tasks=[task for task in tasks if isinstance(task, Snapshot)],
            next_token=token if token and isinstance(token, str) else None,
        )

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[Answer]:
        """Make a call. Where the route proves wrong, try the others and remember the right one."""
        profile = await self._discovery.profile()
        first_refusal: Refusal | None = None
        async with AsyncExitStack() as stack:
            for route in _routes_for(call, profile):
                try:
                    answer = await stack.enter_async_context(self._open_on(route, call, profile))
                except Refusal as refusal:
                    if _shows_wrong_route(refusal, call):
                        first_refusal = first_refusal or refusal
                        continue
                    if first_refusal and refusal.code is not None:
                        await self._discovery.prefer(route)
                    if refusal.status in (401, 403) and profile.card_url is None:
                        await self._discovery.expire_card()  # the right credential may show a card
                    raise
                if first_refusal:
                    await self._discovery.prefer(route)
                yield answer
                return
        assert first_refusal
        if first_refusal.is_wrong_route and call.verb not in ("list", "subscribe"):
            await self._discovery.expire_card()  # the agent may have moved
        raise first_refusal

    @asynccontextmanager
    async def _open_on(self, route: Route, call: Call, profile: Profile) -> AsyncIterator[Answer]:
        settings, request = self._settings, build_request(route, call)
        who = f"{request.name}: the agent of source {self._source!r}"
        limit = (settings.agent_timeout, "agent_timeout")
        if call.verb == "send":
            limit = (settings.send_timeout, "send_timeout")
        answer = Answer(who, settings.max_id_length)
        async with aclosing(self._results(route, request, call, profile, answer)) as results:
            answer.later_results = results
            with tracing.span(request.name, "CLIENT", source=self._source, task=call.task_id):
                async with within(*limit, who):
                    async for result in results:
                        answer.result = result
                        break
                    else:
                        raise AgentError(f"{who} ended its stream without an event", lost=True)
            yield answer

    async def _results(
        self, route: Route, request: Request, call: Call, profile: Profile, answer: Answer
    ) -> AsyncGenerator[Any, None]:
        """The result in the response, or in each of its events."""
        connection = self._connection
        async with (
            connection.open(answer.who, request) as response,
            aclosing(connection.bodies(response)) as bodies,
        ):
            answer.is_stream = is_event_stream(response)
            async for body in bodies:
                try:
                    document = self._parse(response, body)
                    if not response.is_success or _is_error(document):
                        raise self._refusal(answer.who, response, document, call, profile)
                    result = read_result(route, document)
                except InvalidPayload as error:
                    kind = "JSON-RPC" if route.binding == "JSONRPC" else "A2A"
                    message = f"{answer.who} gave no {kind} answer: {error}{_about_card(profile)}"
                    raise AgentError(message, lost=True) from None
                yield result

    def _parse(self, response: httpx.Response, body: bytes) -> Any:
        try:
            return jsontext.loads(body, max_depth=self._settings.max_depth)
        except InvalidPayload:
            if response.is_success:
                raise
        text = body[: 20 * _MAX_WORDS].decode(errors="replace").strip()
        return "" if text.startswith("<") else text  # a gateway's error page explains nothing

    def _refusal(
        self, who: str, response: httpx.Response, document: Any, call: Call, profile: Profile
    ) -> Refusal:
        status = response.status_code
        code, words = errors.read_error(document, status)
        tokens = [config["token"] for config in (call.push_config or {}).values()]
        words = masked(words, [*self._connection.credentials.secrets(), *tokens])
        for part in (call.message or {}).get("parts", ()):
            if len(part.get("text", "")) >= 16:  # errors are logged, and logs carry no payload
                words = words.replace(part["text"], "***")

        what = f"HTTP {status}" if code is None else f"error {code}"
        explanation = f": {words[:_MAX_WORDS]!r}" if words else ""
        advice = "" if code is not None else _advice(status)
        refusal = Refusal(
            f"{who} answered with {what}{explanation}{advice}{_about_card(profile)}",
            code=code,
            retry_after=seconds_to_wait(response.headers.get("Retry-After", ""), self._clock.now()),
            status=status,
            lost=errors.may_have_started(code, status),
        )
        refusal.words = words
        return refusal


def _routes_for(call: Call, profile: Profile) -> list[Route]:
    if call.verb == "send":
        return list(profile.routes)
    if call.verb in ("list", "subscribe"):  # optional methods, whose absence says nothing more
        return [profile.route]
    return list(dict.fromkeys(replace(route, streams_sends=False) for route in profile.routes))


def _shows_wrong_route(refusal: Refusal, call: Call) -> bool:
    if refusal.is_about_push:
        return False
    starts_task = call.message is not None and "taskId" not in call.message
    # This is how agents that take only streaming sends turn a plain one down.
    wants_stream = refusal.is_invalid_call and refusal.code in (None, errors.UNSUPPORTED)
    return refusal.is_wrong_route or (starts_task and wants_stream)


def _is_error(document: Any) -> bool:
    if not isinstance(document, dict) or "status" in document:
        return False
    # In a stream of HTTP+JSON, an error may come without a wrapper.
    return bool(document.get("error")) or ("code" in document and "result" not in document)


def _advice(status: int) -> str:
    if status in (401, 403):
        return ". Check agent_headers, agent_oauth and agent_cert"
    if status in (404, 405) or 300 <= status < 400:
        return ". `agent` must be its base URL, or the exact URL of its card or endpoint"
    return ""


def _about_card(profile: Profile) -> str:
    return f". Its {profile.card_problem}" if profile.card_problem else ""
