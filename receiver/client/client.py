"""The A2A calls to one source's agent.

The SDK's client is not used: it drops `generation`, and calls whatever URL a card names.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import httpx
from msgspec.structs import replace

from receiver.client import errors, messages
from receiver.client.bindings import Request, build_request, read_result
from receiver.client.caller import caller_of
from receiver.client.connection import Connection, Credential, within
from receiver.client.credentials import Credentials
from receiver.client.discovery import RECHECK_AFTER, Discovery, Memory
from receiver.client.errors import AnswerTooLarge, CannotFetch, Refusal
from receiver.client.event_stream import is_event_stream
from receiver.client.model import (
    PAGE_SIZE,
    SHORT_HISTORY,
    WHOLE_HISTORY,
    Call,
    Page,
    Profile,
    Route,
)
from receiver.client.routes import public_part, routes_after, routes_for
from receiver.errors import AgentError, InvalidPayload
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.digest import digest
from receiver.protocol.events import Event, Snapshot
from receiver.protocol.model import Json
from receiver.settings import Settings
from receiver.util import tracing
from receiver.util.clock import Clock
from receiver.util.masking import masked
from receiver.util.retry_after import seconds_to_wait

_MAX_WORDS = 500  # characters of an agent's explanation
# The parameters of ListTasks that an agent may refuse, in the order in which they are given up.
_OPTIONAL = ("historyLength", "statusTimestampAfter", "contextId", "pageSize", "includeArtifacts")
_SHRINK = 5  # the factor by which a page that is too large gets smaller


class Answer:
    """An agent's answer: one result, or the first event of a stream that is still open."""

    def __init__(self, who: str, max_id_length: int) -> None:
        self.who = who  # the call and the source, for error messages
        self.is_stream = False
        self.result: Any = None
        self.size = 0  # of the latest result, in bytes
        self.later_results: AsyncGenerator[Any, None]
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
            raise self.unusable(f"gave an invalid answer: {error}") from None

    def unusable(self, problem: str) -> AgentError:
        return AgentError(f"{self.who} {problem}", status=200, lost=True)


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
        self._extensions = settings.source(source).agent_extensions
        self._clock = clock
        self._connection = connection = Connection(settings, source, transport)
        self._credentials = credentials = Credentials(settings, source, clock, connection)
        self._discovery = Discovery(settings, source, clock, memory, connection, credentials)
        self._page_size = PAGE_SIZE
        self.profile = self._discovery.profile
        self.learn = self._discovery.learn

    async def aclose(self) -> None:
        await self._discovery.aclose()
        await self._credentials.aclose()
        await self._connection.aclose()

    @property
    def known(self) -> Profile | None:
        """The latest profile, for code that cannot await."""
        return self._discovery.known

    async def headers(self, account: str | None) -> dict[str, str]:
        """The credentials of an account's calls, by names in lower case."""
        return (await self._credentials.get(account)).headers

    async def identity(self, account: str | None) -> str:
        """A digest of the agent, and of who it takes this account for. Repeats keep to it."""
        return self._identity(await self._credentials.get(account))

    def _identity(self, credential: Credential) -> str:
        agent = public_part(self._settings.source(self._source).agent or "")
        return digest(str(agent), caller_of(credential.headers))

    async def fetch_task(self, call: Call) -> Snapshot:
        """Make a get or a cancel, which are answered with the task."""
        answer = await (self._get(call) if call.verb == "get" else self._call(call))
        task = answer.first
        if not isinstance(task, Snapshot) or task.task_id != call.task_id:
            raise answer.unusable("answered with something other than that task")
        return task

    async def _get(self, call: Call) -> Answer:
        profile = await self.profile(call.account)
        asks = "historyLength" not in profile.refused_options
        try:
            try:
                return await self._call(call, {"historyLength": WHOLE_HISTORY} if asks else {})
            except Refusal as refusal:
                is_current = profile.fetch_route and profile.fetch_route.version == "1.0"
                if is_current or not (asks and refusal.is_invalid_call):
                    raise
            answer = await self._call(call)
            await self.learn(refused_options=(*profile.refused_options, "historyLength"))
            return answer
        except AnswerTooLarge as error:
            # The Python SDK 0.3 takes 0 for "no limit".
            for length in (0, 1) if self._route.version == "0.3" else (0,):
                try:
                    return await self._call(call, {"historyLength": length})
                except AgentError as again:
                    is_refused = isinstance(again, Refusal) and again.is_invalid_call
                    if not (is_refused or isinstance(again, AnswerTooLarge)):
                        raise
            raise error

    async def list_tasks(
        self,
        *,
        account: str | None = None,
        page_token: str | None = None,
        context_id: str | None = None,
        since: float | None = None,
        with_artifacts: bool,
    ) -> Page:
        """One page of the agent's valid tasks, with their history.

        A filter that the agent refuses is left out, so the page may have other tasks too.
        """
        call = Call(verb="list", account=account)
        wanted: Json = {
            "pageToken": page_token,
            "contextId": context_id,
            "statusTimestampAfter": None if since is None else _timestamp(since),
            "includeArtifacts": with_artifacts,
            "historyLength": WHOLE_HISTORY,
        }
        answer, page = await self._list(call, wanted)
        refused = self.known.refused_options if self.known else ()
        if "historyLength" in refused and page.tasks and not any(t.history for t in page.tasks):
            with suppress(Refusal):  # it gives no history unless asked, and has a limit
                options = self._list_options(wanted, refused) | {"historyLength": SHORT_HISTORY}
                page = _read_page(await self._call(call, options))
        if answer.size * _SHRINK * 2 < self._settings.max_body_bytes:
            self._page_size = min(PAGE_SIZE, self._page_size * _SHRINK)
        return page

    async def _list(self, call: Call, wanted: Json) -> tuple[Answer, Page]:
        """Ask for less and less, until the agent gives a page that fits."""
        refused = (await self.profile(call.account)).refused_options
        while True:
            options = self._list_options(wanted, refused)
            try:
                answer = await self._call(call, options)
            except AnswerTooLarge:
                if options.get("pageSize", 1) > 1:
                    self._page_size = max(1, options["pageSize"] // _SHRINK)
                # One task is too large by itself, and must not hide those after it.
                elif options.get("includeArtifacts"):
                    wanted = wanted | {"includeArtifacts": False}
                elif options.get("historyLength") != 0:
                    wanted = wanted | {"historyLength": 0}
                else:
                    raise
            except Refusal as refusal:
                is_unknown = refusal.is_unknown_call
                # Over JSON-RPC, a bare 404 is about the URL, as from a proxy without its agent.
                is_about_url = refusal.code is None and self._route.binding == "JSONRPC"
                if is_unknown and not (is_about_url and refusal.status == 404):
                    await self.learn(lists=False)
                left = [name for name in _OPTIONAL if name in options]
                # A later page belongs to the filters of the first.
                if is_unknown or not (refusal.is_invalid_call and left) or wanted["pageToken"]:
                    raise
                words = refusal.words.lower().replace("_", "").replace(" ", "")
                refused += (next((name for name in left if name.lower() in words), left[0]),)
            else:
                await self.learn(refused_options=refused, lists=True)
                return answer, _read_page(answer)

    def _list_options(self, wanted: Json, refused: tuple[str, ...]) -> Json:
        options = wanted | {"pageSize": self._page_size}
        # A history of 0 is below any limit.
        return {
            name: value
            for name, value in options.items()
            if value is not None and (name not in refused or (name, value) == ("historyLength", 0))
        }

    @property
    def _route(self) -> Route:
        assert self.known
        return self.known.route

    async def _call(self, call: Call, options: Json | None = None) -> Answer:
        async with self.open(replace(call, options=options or {})) as answer:
            return answer

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[Answer]:
        """Make a call. Where the route proves wrong, try the others and remember the right one."""
        route, answer = await self._find_answer(call)
        async with aclosing(answer.later_results):
            await self._note_route(route, call, is_accepted=True)
            yield answer

    async def _find_answer(self, call: Call) -> tuple[Route, Answer]:
        profile = await self.profile(call.account)
        untried = routes_for(call, profile)[: 1 if call.first_route_only else None]
        proven = untried[0] if _has_worked(call, profile) else None
        refusals: dict[Route, Refusal] = {}
        while untried:
            route = untried.pop(0)
            if refusals and not _can_carry(route, call):
                continue
            try:
                return route, await self._ask(route, call)
            except Refusal as refusal:
                refusals[route] = refusal
                left = partial(routes_after, refusal, call, route, has_worked=route == proven)
                if route == proven and left(untried):
                    with suppress(AgentError):  # the agent may have moved, and say where to
                        profile = await self.profile(call.account, fresh=True)
                        untried = [each for each in routes_for(call, profile) if each != route]
                untried = left(untried)
        raise await self._conclude(call, profile, refusals)

    async def _conclude(
        self, call: Call, profile: Profile, refusals: dict[Route, Refusal]
    ) -> Refusal:
        """Learn from the refusals of a call, and choose the one that says most."""
        route, refusal = next(reversed(refusals.items()))
        if refusal.is_wrong_route or refusal.is_invalid_call:
            refusal = max(
                refusals.values(),
                key=lambda each: (not each.is_wrong_route, bool(each.code), each.status != 404),
            )
        if call.task_id and refusal.code in (errors.TASK_NOT_FOUND, errors.TASK_NOT_CANCELABLE):
            await self._note_route(route, call, is_accepted=False)
        elif refusal.is_about_credentials and profile.card_denied:
            await self.learn(valid_for=0)  # the right credential may show a card
        elif refusal.is_wrong_route and call.verb == "send":
            await self.learn(valid_for=0, route_works=False)
        elif refusal.is_wrong_route and call.verb == "get" and refusal.code is None:
            await self.learn(valid_for=RECHECK_AFTER)
        if call.verb != "get":
            return refusal
        if await self._forwards_only_sends(call, profile, refusal):
            await self.learn(fetches=False, fetch_route=None)
            if refusal.status != 403:  # other credentials may yet get this task
                return CannotFetch(
                    str(refusal), code=refusal.code, status=refusal.status, words=refusal.words
                )
        return refusal

    async def _forwards_only_sends(self, call: Call, profile: Profile, refusal: Refusal) -> bool:
        """Whether the refusal of a get holds for every task."""
        if refusal.is_unknown_call and refusal.code:
            return True
        # A bare status may also be about the task, or come from a proxy without its agent. So it
        # counts only if sends work, no get ever has, and the card is still there.
        if not profile.route_works or profile.fetch_route:
            return False
        if refusal.status == 404 and profile.card_url and profile.fetches:
            return not (await self.profile(call.account, fresh=True)).card_problem
        if refusal.is_invalid_call and refusal.code in (None, errors.INVALID_REQUEST):
            return not call.options  # which may be all that it refuses
        return refusal.is_wrong_route or (refusal.status == 403 and call.account is None)

    async def _note_route(self, route: Route, call: Call, *, is_accepted: bool) -> None:
        """The agent has understood a call on this route."""
        if (profile := self.known) is None or call.verb not in ("send", "get", "cancel"):
            return
        facts: Json = {}
        is_first = route in (profile.route, replace(profile.route, streams_sends=False))
        if not is_first and (call.verb == "send" or not profile.route_works):
            log.info(
                "agent.rerouted", source=self._source, binding=route.binding, version=route.version
            )
            routes = tuple(dict.fromkeys([route, *profile.routes]))
            facts = {"routes": routes, "lists": route.version == "1.0"}
            facts |= {"route_works": False, "fetch_route": None}
        if call.verb == "get" and is_accepted:
            facts |= {"fetch_route": route, "fetches": True, "has_fetched": True}
        elif call.verb == "get" and (facts or route != profile.fetch_route):
            facts |= {"fetch_route": route, "fetches": True}
        elif call.verb == "send":
            facts["route_works"] = True
        await self.learn(**facts)

    async def _ask(self, route: Route, call: Call) -> Answer:
        """Call on one route. A credential that is refused is renewed, and tried once more."""
        request, is_renewed = build_request(route, call, self._extensions), False
        while True:
            credential = await self._credentials.get(call.account)
            if call.identity and call.identity != self._identity(credential):
                raise AgentError("its credentials have changed since its first try")
            try:
                return await self._first_result(route, call, request, credential)
            except Refusal as refusal:
                if not (refusal.is_about_credentials and self._credentials.discard(credential)):
                    raise
                if is_renewed or refusal.status == 403 or refusal.code == errors.FORBIDDEN:
                    raise
                is_renewed = True

    async def _first_result(
        self, route: Route, call: Call, request: Request, credential: Credential
    ) -> Answer:
        who = f"{request.name}: the agent of source {self._source!r}"
        setting = "send_timeout" if call.verb == "send" else "agent_timeout"
        answer = Answer(who, self._settings.max_id_length)
        answer.later_results = self._results(route, call, request, credential, answer)
        with tracing.span(request.name, "CLIENT", source=self._source, task=call.task_id):
            async with within(getattr(self._settings, setting), setting, who):
                async for result in answer.later_results:
                    answer.result = result
                    return answer
            raise answer.unusable("ended its stream without an event")

    async def _results(
        self, route: Route, call: Call, request: Request, credential: Credential, answer: Answer
    ) -> AsyncGenerator[Any, None]:
        """The result in the response, or in each of its events."""
        async with (
            self._connection.open(answer.who, request, credential) as response,
            aclosing(self._connection.bodies(response)) as bodies,
        ):
            answer.is_stream = is_event_stream(response)
            async for body in bodies:
                answer.size, problem = len(body), None
                try:
                    document = jsontext.loads(body, max_depth=self._settings.max_depth)
                except InvalidPayload as error:
                    document = _as_text(body[: 100 * _MAX_WORDS], response)
                    problem = str(error)
                if not response.is_success or errors.is_error(document):
                    raise self._refusal(answer.who, response, document, call, credential)
                try:
                    result = read_result(route, document)
                except InvalidPayload as error:
                    kind = "JSON-RPC" if route.binding == "JSONRPC" else "A2A"
                    # JSON that is cut off may be a payload, which no log may have.
                    is_cut_off = problem and body.lstrip().startswith((b"{", b"["))
                    words = "" if is_cut_off else errors.read_error(document, 200)[1]
                    said = f". It said {_quoted(words, call, credential)!r}" if words else ""
                    problem = f"gave no {kind} answer: {problem or error}{said}{self._about_card}"
                    raise answer.unusable(problem) from None
                yield result

    def _refusal(
        self, who: str, response: httpx.Response, document: Any, call: Call, credential: Credential
    ) -> Refusal:
        status = response.status_code
        code, words = errors.read_error(document, status)
        words = _quoted(words, call, credential)
        what = f"HTTP {status}" if code is None else f"error {code}"
        if redirect := self._connection.about_redirect(response):
            what += masked(redirect, credential.secrets)
        else:
            what += (f": {words!r}" if words else "") + errors.advice(code, status)
        return Refusal(
            f"{who} answered with {what}{self._about_card}",
            code=code,
            status=status,
            words=words,
            retry_after=seconds_to_wait(response.headers.get("Retry-After", ""), self._clock.now()),
        )

    @property
    def _about_card(self) -> str:
        return f". Its {self.known.card_problem}" if self.known and self.known.card_problem else ""


def _has_worked(call: Call, profile: Profile) -> bool:
    return profile.route_works if call.verb == "send" else profile.fetch_route is not None


def _can_carry(route: Route, call: Call) -> bool:
    try:
        messages.check_spelling(call.message or {"parts": []}, route.version)
    except InvalidPayload:
        return False
    return True


def _read_page(answer: Answer) -> Page:
    page = answer.result
    if not isinstance(page, dict) or not isinstance(page.get("tasks") or [], list):
        raise answer.unusable("answered with something other than a list of tasks")
    tasks = []
    for task in page.get("tasks") or []:
        with suppress(AgentError):
            tasks.append(answer.decode({"task": task}))
    token = page.get("nextPageToken")
    return Page(
        tasks=[task for task in tasks if isinstance(task, Snapshot)],
        next_token=token if token and isinstance(token, str) else None,
    )


def _timestamp(seconds: float) -> str:
    """A second early, since some servers compare times as text, where "Z" follows any fraction."""
    return datetime.fromtimestamp(max(0, seconds - 1), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _as_text(body: bytes, response: httpx.Response) -> str:
    try:
        return body.decode(response.charset_encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        return body.decode(errors="replace")


def _quoted(words: str, call: Call, credential: Credential) -> str:
    """An agent's words without what it repeats of the call, since errors are logged."""
    tokens = [each["token"] for each in (call.push_config or {}).values() if "token" in each]
    for part in (call.message or {}).get("parts", ()):
        if len(text := part.get("text", "")) >= 16:
            words = words.replace(text, "***")
    return masked(words, [*credential.secrets, *tokens])[:_MAX_WORDS]
