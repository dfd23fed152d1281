"""Finding out how to call one source's agent, and remembering it in the ledger."""

import asyncio
import time
from typing import Any, Protocol

import httpx
import msgspec
from msgspec.structs import replace

from receiver.client import card
from receiver.client.bindings import Request
from receiver.client.connection import Connection, within
from receiver.client.errors import AgentUnreachable
from receiver.client.model import Profile, Route
from receiver.errors import AgentError, InvalidPayload
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.digest import digest
from receiver.settings import Settings
from receiver.util import tracing
from receiver.util.clock import Clock
from receiver.util.masking import masked

# Seconds until the stored profile is loaded again, and until an unreadable card is tried again.
_RECHECK_AFTER = 30.0


class Memory(Protocol):
    """Where a profile is kept between processes. Its methods do not raise."""

    async def load(self) -> str | None: ...

    async def save(self, profile: Profile, encoded: str) -> None: ...


class Discovery:
    def __init__(
        self, settings: Settings, source: str, clock: Clock, memory: Memory, connection: Connection
    ) -> None:
        self._settings = settings
        self._name = source
        self._source = configured = settings.source(source)
        self._clock = clock
        self._memory = memory
        self._connection = connection
        self._agent_url = card.public_part(configured.agent or "")
        self._basis = digest(configured.agent, configured.agent_protocol, configured.agent_origins)
        self._finding = asyncio.Lock()
        self._reload_at = 0.0
        self._failure: tuple[float, AgentError] | None = None
        self.known: Profile | None = None  # the latest profile, for code that cannot await

    async def profile(self, *, fresh: bool = False) -> Profile:
        """With `fresh`, the card is read again however recent the stored profile is."""
        asked_at = time.monotonic()
        async with self._finding:
            if self.known and not fresh and time.monotonic() < self._reload_at:
                return self.known
            if self._failure and self._failure[0] > asked_at:
                raise self._failure[1]  # it failed while this caller waited for the lock
            profile = await self._load()
            now = self._clock.now()
            if fresh or profile is None or abs(now - profile.found_at) >= profile.valid_for:
                if profile and not fresh:  # the agent may accept the push URL by now
                    profile = replace(profile, refused_push_url=None)
                try:
                    profile = await self._find(earlier=profile)
                except AgentError as error:
                    if fresh or profile is None:
                        self._failure = (time.monotonic(), error)
                        raise
                    profile = replace(profile, valid_for=_RECHECK_AFTER)
                profile = replace(profile, basis=self._basis, found_at=now)
                await self._save(profile)
            self.known, self._reload_at = profile, time.monotonic() + _RECHECK_AFTER
            return profile

    async def learn(self, **facts: Any) -> None:
        """Change fields of the profile, because the agent has behaved otherwise than it said."""
        if self.known and (changed := replace(self.known, **facts)) != self.known:
            self.known = changed
            await self._save(changed)

    async def prefer(self, route: Route) -> None:
        if self.known:
            log.info(
                "agent.rerouted", source=self._name, binding=route.binding, version=route.version
            )
            await self.learn(routes=tuple(dict.fromkeys([route, *self.known.routes])))

    async def expire_card(self) -> None:
        """A call has failed in a way that the card may explain, so read it again soon."""
        await self.learn(valid_for=0)

    async def _load(self) -> Profile | None:
        try:
            stored = await self._memory.load()
            profile = msgspec.json.decode(stored or "null", type=Profile | None)
        except msgspec.DecodeError:
            return self.known
        return profile if profile and profile.basis == self._basis else None

    async def _save(self, profile: Profile) -> None:
        await self._memory.save(profile, jsontext.dumps(msgspec.to_builtins(profile)))

    async def _find(self, earlier: Profile | None) -> Profile:
        who = f"the agent of source {self._name!r}"
        problem, is_outage, is_forbidden = None, False, False
        for url in card.card_urls(self._agent_url):
            try:
                status, body = await self._get(who, url)
                if status == 200:
                    found = card.read_card(jsontext.loads(body, self._settings.max_depth))
                    if card.describes(found, url, self._agent_url):
                        return _merged(card.profile_from_card(found, url, self._source), earlier)
                elif card.is_card_url(self._agent_url):
                    problem = f"was answered with HTTP {status}"
                is_outage |= status in (408, 429, 500, 502, 503, 504)
                is_forbidden |= status in (401, 403)
            except card.NoUsableInterface as error:
                raise AgentError(f"{who} {error}") from None
            except InvalidPayload as error:
                if url != self._agent_url or card.is_card_url(url):  # else it is just a home page
                    problem = problem or f"is not valid: {error}"
            except AgentError as error:
                if not error.lost:
                    raise
                problem = f"cannot be read: {error}"
                if isinstance(error, AgentUnreachable):
                    is_outage = True
                    break
        if problem:
            problem = masked(f"card {problem}", self._connection.credentials.secrets())[:400]
            if card.is_card_url(self._agent_url):
                raise AgentError(f"{who} cannot be called, because its {problem}")
            log.warning("agent.card_ignored", source=self._name, error=f"its {problem}")
        if earlier and earlier.card_url and (is_outage or is_forbidden):
            return replace(earlier, valid_for=_RECHECK_AFTER)
        profile = replace(card.profile_without_card(self._source), card_problem=problem)
        return _merged(
            replace(profile, valid_for=_RECHECK_AFTER) if is_outage else profile, earlier
        )

    async def _get(self, who: str, url: httpx.URL) -> tuple[int, bytes]:
        request = Request(
            name="card", method="GET", url=url, headers={"Accept": "application/json"}
        )
        with tracing.span("GetAgentCard", "CLIENT", source=self._name):
            async with (
                within(self._settings.agent_timeout, "agent_timeout", who),
                self._connection.open(who, request) as response,
            ):
                body = await self._connection.read(response) if response.is_success else b""
                return response.status_code, body


def _merged(found: Profile, earlier: Profile | None) -> Profile:
    """A new profile, with what calls have taught about the same agent."""
    if earlier is None or set(found.routes) != set(earlier.routes):
        return found
    return replace(found, routes=earlier.routes, refused_push_url=earlier.refused_push_url)
